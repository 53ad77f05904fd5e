"""The entry point of a process that `processes.run_together` starts."""

import os
import pickle
import signal
import sys
import threading
from pathlib import Path

from latentloom import console
from latentloom.atomic import write_text
from latentloom.errors import UserError


def main(mailbox: Path) -> None:
    threading.Thread(target=_end_with_parent, daemon=True).start()
    console.take_screen()
    try:
        pickle.loads((mailbox / "task").read_bytes())()
    except UserError as error:
        write_text(mailbox / f"mistake-{os.getpid()}", str(error))
        # A normal exit would wait for the other ranks.
        os._exit(2)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
