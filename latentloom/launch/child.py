"""The entry point of a process that `processes.run_together` starts."""

import os
import pickle
import signal
import sys
import threading
import traceback
from pathlib import Path

from latentloom import console
from latentloom.atomic import write_text
from latentloom.errors import UserError


def main(folder: str) -> None:
    mailbox = Path(folder)
    watch = threading.Thread(target=_end_with_parent, daemon=True)
    watch.start()
    console.take_screen()
    try:
        pickle.loads((mailbox / "task").read_bytes())()
    except UserError as error:
        write_text(mailbox / f"mistake-{os.getpid()}", str(error))
    except Exception:
        traceback.print_exc()
        os._exit(1)  # An orderly exit would wait for the other OneFlow ranks, for ever.
    else:
        (mailbox / f"done-{os.getpid()}").touch()
    # The parent ends all ranks together, so that none mistakes another's exit for a crash.
    sys.stdout.flush()
    watch.join()


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)
