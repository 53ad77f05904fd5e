"""Processes, files and the shell on Windows. `posix` documents each name."""

import sys

assert sys.platform == "win32"

import os
import signal
import subprocess
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import psutil

from latentloom.system.host import powershell, win32_api

STOP_SIGNALS: tuple[int, ...] = signal.SIGTERM, signal.SIGINT, signal.SIGBREAK
KILLED: tuple[int, ...] = ()  # When memory runs out, Windows fails the allocation instead.
ABORTED: tuple[int, ...] = 3, 0xC0000409
_CRASHES = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a corrupt heap",
    0xC0000409: "an abort",
}
DETACHED: dict[str, Any] = {"creationflags": subprocess.CREATE_NO_WINDOW}
_CREATE_SUSPENDED = 4
_seeking = threading.Lock()

quoted, quoted_program = powershell.quoted, powershell.quoted_program
win32_api.allow_long_paths()


@contextmanager
def child_process(
    command: Sequence[str], environment: Mapping[str, str], log: BinaryIO
) -> "Iterator[subprocess.Popen[bytes]]":
    # The child cannot watch a pipe as it does elsewhere: while one thread waits on standard input,
    # importing NumPy hangs. It starts suspended, so that its own children cannot miss the job.
    with subprocess.Popen(
        command,
        env={**environment, "PYTHONUTF8": "1"},
        stdin=subprocess.DEVNULL,
        stderr=log,
        creationflags=_CREATE_SUSPENDED | subprocess.CREATE_NEW_PROCESS_GROUP,
    ) as child:
        try:
            with win32_api.job_around(child.pid):
                psutil.Process(child.pid).resume()
                yield child
        finally:
            child.kill()


def become_child() -> None:
    signal.signal(signal.SIGBREAK, signal.SIG_IGN)  # Unlike Ctrl-C, this reaches every group.


def describe_exit(code: int) -> str:
    if code < 0xC0000000:
        return f"exited with status {code}"
    return f"was ended by {_CRASHES.get(code, 'an exception')} (0x{code:08X})"


def peak_memory() -> int:
    return int(psutil.Process().memory_info().peak_wset)


def sync(path: Path) -> None:
    # Windows flushes only a file that is open for writing. NTFS journals the names in a folder.
    if not path.is_dir():
        with path.open("r+b") as file:
            os.fsync(file.fileno())


def read_at(file: BinaryIO, offset: int, size: int) -> bytes:
    with _seeking:
        file.seek(offset)
        return file.read(size)


def change_time_ns(path: Path | str, status: os.stat_result) -> int:
    return win32_api.change_time_ns(os.fspath(path))  # Here, `st_ctime` is the creation time.
