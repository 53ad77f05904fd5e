"""Processes, files and the shell on Linux and macOS."""

import sys

assert sys.platform != "win32"

import os
import resource
import shlex
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

STOP_SIGNALS: tuple[int, ...] = signal.SIGTERM, signal.SIGINT
# The exit codes of a process that the system killed for lack of memory, and of one that aborted.
KILLED: tuple[int, ...] = (-signal.SIGKILL,)
ABORTED: tuple[int, ...] = (-signal.SIGABRT,)
# Options of `Popen` for a process that outlives this one and its terminal.
DETACHED: dict[str, Any] = {"start_new_session": True}

quoted = quoted_program = shlex.quote


@contextmanager
def child_process(
    command: Sequence[str], environment: Mapping[str, str], log: BinaryIO
) -> "Iterator[subprocess.Popen[bytes]]":
    """Start a process that Ctrl-C does not reach. It must call `become_child`.

    It and its own children end with this block, or with this process if that is killed.
    """
    child = subprocess.Popen(
        command, env=environment, stdin=subprocess.PIPE, stderr=log, start_new_session=True
    )
    try:
        yield child
    finally:
        # Kill the whole group even if the child has exited, since compiler workers outlive it.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(child.pid, signal.SIGKILL)
        child.communicate()


def become_child() -> None:
    def end_with_parent() -> None:
        os.read(sys.stdin.fileno(), 1)  # The pipe closes however the parent ends.
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=end_with_parent, daemon=True).start()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    with suppress(ValueError):
        return f"was ended by {signal.Signals(-code).name}"
    return f"was ended by signal {-code}"


def peak_memory() -> int:
    """The most RAM that this process has used, in bytes."""
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak * (1 if sys.platform == "darwin" else 1024)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    """Read from any thread."""
    return os.pread(file.fileno(), size, offset)


def change_time_ns(path: Path | str, status: os.stat_result) -> int:
    """When the file last changed. Unlike the modification time, a copy does not inherit this."""
    return status.st_ctime_ns
