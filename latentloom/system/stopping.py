"""SIGTERM and Ctrl-C: end at once if there is nothing to save, and otherwise after saving."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from latentloom.system.host import STOP_SIGNALS


class Stopped(Exception):
    def __init__(self, number: int, message: str = "Stopped.") -> None:
        super().__init__(message)
        self.number = number


class StopRequest:
    """A request to stop, which a launcher shares with its child processes.

    The request is a file, so it reaches a child that has not installed a signal handler yet.
    """

    def __init__(self, folder: Path) -> None:
        self._asked, self._worth_saving = folder / "stop", folder / "worth-saving"

    def ask(self, number: int) -> None:
        self._asked.with_suffix(f".{number}").touch()

    @property
    def number(self) -> int:
        """The number of the signal that requested the stop, or 0 if none has."""
        return next((n for n in STOP_SIGNALS if self._asked.with_suffix(f".{n}").exists()), 0)

    def announce_progress(self) -> None:
        self._worth_saving.touch()

    @property
    def is_worth_waiting(self) -> bool:
        return self._worth_saving.exists()


@contextmanager
def on_signal(handle: Callable[[int], None]) -> Iterator[None]:
    """Call `handle` on SIGTERM or Ctrl-C. In Python, only the main thread can receive signals."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = {n: signal.signal(n, lambda number, _: handle(number)) for n in STOP_SIGNALS}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
