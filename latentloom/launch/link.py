"""A connection between two launchers. It carries JSON and files, and never a pickle."""

import json
import selectors
import socket
import struct
from contextlib import suppress
from typing import Any, BinaryIO

import psutil

from latentloom.system.errors import UserError

_LENGTH = struct.Struct("!I")
_LONGEST, _BLOCK = 1 << 26, 1 << 20
# A machine that is switched off sends nothing. These settings detect that within two minutes.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}


class Lost(Exception):
    """The other end has disconnected, or is not a launcher."""


class Link:
    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in _KEEP_ALIVE.items():
            if hasattr(socket, name):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, message: Any) -> None:
        content = json.dumps(message).encode()
        with suppress(OSError):
            # The next `receive` reports the failure. The other end may have sent a reason first.
            self.socket.sendall(_LENGTH.pack(len(content)) + content)

    def receive(self) -> Any:
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        with suppress(ValueError):
            if length <= _LONGEST:
                return json.loads(self._read(length))
        raise Lost

    @property
    def has_news(self) -> bool:
        with selectors.DefaultSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            return bool(selector.select(0))

    def send_file(self, file: BinaryIO, size: int) -> None:
        with suppress(ConnectionError, TimeoutError):
            if size and self.socket.sendfile(file, count=size) < size:
                raise UserError(f"{file.name} changed while it was sent to another machine.")

    def receive_file(self, file: BinaryIO, size: int) -> None:
        for start in range(0, size, _BLOCK):
            file.write(self._read(min(_BLOCK, size - start)))

    @property
    def interface(self) -> str | None:
        """The name of the network interface at this end, unless that is the loopback."""
        own = self.socket.getsockname()[0].removeprefix("::ffff:")
        for name, addresses in psutil.net_if_addrs().items():
            if any(x.family == socket.AF_INET and x.address == own for x in addresses):
                return None if own.startswith("127.") else str(name)
        return None

    def _read(self, size: int) -> bytes:
        content = bytearray()
        while len(content) < size:
            try:
                piece = self.socket.recv(size - len(content))
            except OSError:
                piece = b""
            if not piece:
                raise Lost
            content += piece
        return bytes(content)
