"""Console output. Standard output is reserved for latentloom's own messages.

Frameworks also print from C++, so their output is redirected by file descriptor.
"""

import io
import logging
import os
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import TextIO, TypeVar

from tqdm import tqdm

from latentloom.system import host

T = TypeVar("T")
FIRST_LINE_SECONDS, PLAIN_LINE_SECONDS = 3, 30

log = logging.getLogger("latentloom")
_STDOUT, _STDERR = 1, 2


class _Plain(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        return prefix + record.getMessage()


def use_utf8() -> None:
    """Write UTF-8 to a pipe or file on Windows, whose legacy code pages lack most characters."""
    for stream in (sys.stdout, sys.stderr):
        if host.IS_WINDOWS and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="backslashreplace")


def show_log(stream: TextIO) -> None:
    if isinstance(stream, io.TextIOWrapper):  # The locale may be unable to encode a file name.
        stream.reconfigure(errors="backslashreplace")
    handler = logging.StreamHandler(stream)
    handler.setFormatter(_Plain())
    log.handlers[:] = [handler]
    log.setLevel(logging.INFO)
    log.propagate = False


@contextmanager
def showing_log(stream: TextIO) -> Iterator[None]:
    """Show the log for a while, unless the program has given it a handler of its own."""
    if log.handlers:
        yield
        return
    level, propagates = log.level, log.propagate
    show_log(stream)
    try:
        yield
    finally:
        log.handlers.clear()
        log.setLevel(level)
        log.propagate = propagates


def screen() -> TextIO:
    """The stream to which `show_log` sends the log."""
    handler = next(iter(log.handlers), None)
    return handler.stream if isinstance(handler, logging.StreamHandler) else sys.stdout


def take_screen() -> None:
    """Keep standard output for the log, and send all other printing to standard error."""
    show_log(os.fdopen(os.dup(_STDOUT), "w"))
    os.dup2(_STDERR, _STDOUT)
    sys.stdout = sys.stderr


def short_path(path: Path) -> str:
    """`path` relative to the working folder if it is inside that folder, and otherwise as is."""
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def counted(items: Iterable[T], total: int, doing: str) -> Iterator[T]:
    """Yield `items`, and show progress if the loop takes more than a few seconds."""
    if screen().isatty():
        yield from tqdm(items, doing, total, leave=False, file=screen(), delay=2)
        return
    due = time.monotonic() + FIRST_LINE_SECONDS
    for done, item in enumerate(items):
        if time.monotonic() > due:
            log.info("%s: %d of %d", doing, done, total)
            due = time.monotonic() + PLAIN_LINE_SECONDS
        yield item


@contextmanager
def silenced() -> Iterator[None]:
    saved = {descriptor: os.dup(descriptor) for descriptor in (_STDOUT, _STDERR)}
    _flush()
    try:
        with open(os.devnull, "w") as void:
            for descriptor in saved:
                os.dup2(void.fileno(), descriptor)
        with ExitStack() as stack:
            if host.IS_WINDOWS:
                _replace_console_streams(stack)
            yield
    finally:
        _flush()
        for descriptor, original in saved.items():
            os.dup2(original, descriptor)
            os.close(original)


def _replace_console_streams(stack: ExitStack) -> None:
    """Python's streams for a Windows console fail once their descriptors lead elsewhere.

    The replacements are never closed, because a library may keep one for its log.
    """
    out, err = (
        os.fdopen(descriptor, "w", 1, "utf-8", "backslashreplace", closefd=False)
        for descriptor in (_STDOUT, _STDERR)
    )
    for handler in log.handlers:
        if isinstance(handler, logging.StreamHandler) and handler.stream is sys.stdout:
            stack.callback(handler.setStream, handler.setStream(out))
    for stream, redirect in ((out, redirect_stdout), (err, redirect_stderr)):
        stack.enter_context(redirect(stream))
        stack.callback(stream.flush)


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
