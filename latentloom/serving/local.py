"""Serve from this process, with uvicorn."""

import logging
import socket

import uvicorn

from latentloom import console
from latentloom.launch.stopping import Stopped, on_signal
from latentloom.serving.app import create_app
from latentloom.serving.offer import Offer

log = logging.getLogger(__name__)


def serve(offer: Offer, listener: socket.socket, ready: str) -> None:
    """After SIGTERM or Ctrl-C, it answers the requests that it has accepted."""
    with console.silenced():
        app = create_app(offer)
    server, received = uvicorn.Server(uvicorn.Config(app, log_level="warning")), []

    def stop(number: int) -> None:
        """For a signal that comes before uvicorn listens, or that it raises again afterwards."""
        received.append(number)
        server.should_exit = True

    with on_signal(stop):
        log.info("%s", ready)
        server.run([listener])
    if received:
        raise Stopped(received[0])
