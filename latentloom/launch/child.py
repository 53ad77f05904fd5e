"""The entry point of a process that `processes.run_together` starts."""

import faulthandler
import gc
import json
import pickle
import time
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

from latentloom.launch.failures import ChildFailed, as_record
from latentloom.system import console, host
from latentloom.system.errors import FastPathFailed, UserError, explain_full_disk
from latentloom.system.open_files import move
from latentloom.system.stopping import StopRequest


def main(folder: str, name: str) -> None:
    mailbox = Path(folder)
    report = partial(_report, mailbox, name)
    host.become_child()
    console.take_screen()
    faulthandler.enable(all_threads=False)
    # Importing a framework creates a million long-lived objects, and each garbage collection would
    # visit them.
    gc.set_threshold(100_000)
    try:
        with explain_full_disk():
            pickle.loads((mailbox / "task").read_bytes())(StopRequest(mailbox))
    except UserError as error:
        report("user-error", str(error))
    except ChildFailed as failure:  # One of the task's own workers failed.
        report("failure", json.dumps(as_record(failure)))
    except FastPathFailed as failure:
        with suppress(OSError):
            traceback.print_exc()  # The launcher prints one line, and the log keeps the rest.
        report("failure", json.dumps(as_record(failure)))
    except Exception:
        report("crash", traceback.format_exc())
        with suppress(OSError):
            traceback.print_exc()
    else:
        report("done", "")
    # The parent ends all ranks together, so that none mistakes another's exit for a crash.
    while True:
        time.sleep(60)


def _report(mailbox: Path, name: str, outcome: str, text: str) -> None:
    """Write a report file. Its name has the time, so the parent can find the first failure."""
    draft = mailbox / f"draft-{name}"
    with suppress(OSError):  # If the disk is full, the file's name still tells what happened.
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
    move(draft, mailbox / f"{time.time_ns()}-{name}.{outcome}")
