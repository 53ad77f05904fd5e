"""Tasks for child processes that need no model. As a program, it is a launcher."""

import faulthandler
import os
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

from latentloom.launch.processes import run_together
from latentloom.system.errors import UserError
from latentloom.system.stopping import Stopped


def launch(task, folder):
    run_together(partial(task, folder), {"rank0": {}}, lambda name: folder / f"{name}.txt")


def start_a_helper(folder, _stop):
    """As the compiler does with its workers."""
    helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    (folder / "draft").write_text(f"{os.getpid()} {helper.pid}")
    (folder / "draft").rename(folder / "pids")


def work_until_stopped(folder, stop):
    stop.announce_progress()
    start_a_helper(folder, stop)
    while not stop.number:
        time.sleep(0.02)
    (folder / "saved").write_text(str(stop.number))


def refuse(_folder, _stop):
    raise UserError("写真.png is broken.")


def raise_an_error(_folder, _stop):
    raise ValueError("é写")


def exit_early(_folder, _stop):
    print("last words é写", flush=True)
    os._exit(7)


def crash(_folder, _stop):
    faulthandler._sigsegv() if os.name == "posix" else faulthandler._raise_exception(0xC0000005)


def run_out_of_memory(_folder, _stop):
    bytearray(1 << 60)


if __name__ == "__main__":
    import child_tasks  # A child cannot unpickle a function of `__main__`.

    with suppress(Stopped):
        launch(child_tasks.work_until_stopped, Path(sys.argv[1]))
