"""Serve from this process, with uvicorn."""

import logging
import socket

import uvicorn

from latentloom import console
from latentloom.serving.app import create_app
from latentloom.serving.offer import Offer

log = logging.getLogger(__name__)


def serve(offer: Offer, listener: socket.socket, ready: str) -> None:
    """After SIGTERM or Ctrl-C, it answers the requests that it has accepted."""
    with console.silenced():
        app = create_app(offer)
    log.info("%s", ready)
    uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
