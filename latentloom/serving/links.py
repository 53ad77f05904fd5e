"""Keep generated images in memory for a while, under names that nobody can guess."""

import secrets
import time
from collections import OrderedDict

from latentloom.serving.errors import APIError

FOLDER = "/images/"
SECONDS, MOST_BYTES = 3600, 256 * 2**20


class LinkedImages:
    """Only the event loop's thread may use this."""

    def __init__(self) -> None:
        self._kept, self._size = OrderedDict[str, tuple[float, bytes]](), 0

    def add(self, content: bytes, kind: str) -> str:
        name = f"{secrets.token_urlsafe(24)}.{kind}"
        self._kept[name] = time.monotonic(), content
        self._size += len(content)
        self._expire()
        return name

    def get(self, name: str) -> bytes:
        self._expire()
        if name not in self._kept:
            message = "There is no such image. A link lasts for an hour at most."
            raise APIError(404, "image_not_found", message)
        return self._kept[name][1]

    def _expire(self) -> None:
        while self._kept:
            added, content = next(iter(self._kept.values()))
            if self._size <= MOST_BYTES and time.monotonic() - added < SECONDS:
                return
            self._kept.popitem(last=False)
            self._size -= len(content)
