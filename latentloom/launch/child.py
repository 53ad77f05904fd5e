"""The entry point of a process that `processes.run_together` starts."""

import faulthandler
import gc
import json
import os
import pickle
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from latentloom.launch.failures import ChildFailed, as_record
from latentloom.system import console
from latentloom.system.errors import FastPathFailed, UserError, explain_full_disk
from latentloom.system.stopping import StopRequest


def main(folder: str) -> None:
    mailbox = Path(folder)
    watch = threading.Thread(target=_end_with_parent, daemon=True)
    watch.start()
    console.take_screen()
    faulthandler.enable(all_threads=False)
    # Importing a framework creates a million long-lived objects, and each garbage collection would
    # visit them.
    gc.set_threshold(100_000)
    try:
        with explain_full_disk():
            pickle.loads((mailbox / "task").read_bytes())(StopRequest(mailbox))
    except UserError as error:
        _report(mailbox, "user-error", str(error))
    except ChildFailed as failure:  # One of the task's own workers failed.
        _report(mailbox, "failure", json.dumps(as_record(failure)))
    except FastPathFailed as failure:
        with suppress(OSError):
            traceback.print_exc()  # The launcher prints one line, and the log keeps the rest.
        _report(mailbox, "failure", json.dumps(as_record(failure)))
    except Exception:
        _report(mailbox, "crash", traceback.format_exc())
        with suppress(OSError):
            traceback.print_exc()
    else:
        _report(mailbox, "done", "")
    # The parent ends all ranks together, so that none mistakes another's exit for a crash.
    watch.join()


def _report(mailbox: Path, outcome: str, text: str) -> None:
    """Write a report file. Its name has the time, so the parent can find the first failure."""
    draft = mailbox / f"draft-{os.getpid()}"
    with suppress(OSError):  # If the disk is full, the file's name still tells what happened.
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
    draft.rename(mailbox / f"{time.time_ns()}-{os.getpid()}.{outcome}")


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)
