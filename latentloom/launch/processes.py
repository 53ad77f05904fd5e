"""Run a task in child processes, each with its own log for whatever a framework prints."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

from latentloom.errors import UserError

Task = Callable[[], None]
TAIL_LINES = 40
# With our own import path: `-m` would put the current folder first, whatever is in it.
_START = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from latentloom.launch.child import main; main(sys.argv[1])"
)


class ChildFailed(Exception):
    """A crash, as opposed to a user's mistake. The message ends with the child's last output."""


def run_alone(task: Task) -> None:
    """Run `task` in one child, and keep its log only as part of a failure's message."""
    with tempfile.TemporaryDirectory() as folder:
        run_together(task, {"the worker": {}}, lambda _: Path(folder, "log.txt"))


def run_together(
    task: Task, environments: Mapping[str, Mapping[str, str]], log_of: Callable[[str], Path]
) -> None:
    """Run the picklable `task` once for each named environment. The first failure ends them all."""
    with ExitStack() as stack:
        mailbox = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (mailbox / "task").write_bytes(pickle.dumps(task))
        children = {}
        for name, environment in environments.items():
            log_of(name).parent.mkdir(parents=True, exist_ok=True)
            children[name] = subprocess.Popen(
                [sys.executable, "-c", _START, mailbox, *sys.path],
                env={**os.environ, **environment},
                stdin=subprocess.PIPE,  # A child ends when this closes, even if we are killed.
                stderr=stack.enter_context(log_of(name).open("w")),
                start_new_session=True,
            )
            stack.callback(_end, children[name])

        while len(list(mailbox.glob("done-*"))) < len(children):
            failed = [name for name, child in children.items() if child.poll() is not None]
            if mistakes := sorted(mailbox.glob("mistake-*")):
                raise UserError(mistakes[0].read_text(encoding="utf-8"))
            if failed:
                # A rank that a signal killed is the cause; the others only lost their peer.
                name = min(failed, key=lambda name: children[name].returncode)
                raise ChildFailed(_describe(name, children[name].returncode, log_of(name)))
            time.sleep(0.05)


def _end(child: "subprocess.Popen[bytes]") -> None:
    if child.poll() is None:
        os.killpg(child.pid, signal.SIGKILL)
    child.communicate()


def _describe(name: str, code: int, log: Path) -> str:
    how = (
        f"failed with status {code}" if code >= 0 else f"was ended by {signal.Signals(-code).name}"
    )
    if code == -signal.SIGKILL:
        how += ", which usually means that memory ran out"
    tail = log.read_text(errors="replace").splitlines()[-TAIL_LINES:]
    return "\n".join([f"{name} {how}. Its last output:", *tail])
