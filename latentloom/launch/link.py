"""A connection between two launchers. It carries JSON and files, and never a pickle."""

import fcntl
import json
import select
import socket
import struct
import sys
from contextlib import suppress
from typing import Any, BinaryIO

from latentloom.system.errors import UserError

_LENGTH = struct.Struct("!I")
_LONGEST, _BLOCK = 1 << 26, 1 << 20
# A machine that is switched off sends nothing. These settings detect that within two minutes.
_KEEP_ALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 10, "TCP_KEEPCNT": 6}
_SIOCGIFADDR = 0x8915  # from Linux's sockios.h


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
        poll = select.poll()
        poll.register(self.socket, select.POLLIN)
        return bool(poll.poll(0))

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
        if sys.platform == "linux" and not own.startswith("127."):
            with socket.socket() as probe:
                for _, name in socket.if_nameindex():
                    with suppress(OSError):  # This interface may have no address.
                        answer = fcntl.ioctl(probe, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
                        if socket.inet_ntoa(answer[20:24]) == own:
                            return name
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
