"""Write files and folders atomically, so that they appear complete or not at all."""

import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from latentloom.system import host
from latentloom.system.open_files import FileInUse, move, patiently

# Drafts are hidden, so that listings of images and checkpoints skip those of a killed process.
PARTIAL = ".partial-"
_DRAFT = re.compile(rf"{re.escape(PARTIAL)}([a-z0-9_]{{8}}|checkpoint|model_(\d+|final))")


@contextmanager
def written_aside(target: Path) -> Iterator[Path]:
    """Yield a path at which to create a file or folder, and move it to `target` on success.

    If `target` could be one of the user's own files, use `ownership.Output.replacing` instead.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    workspace = Path(tempfile.mkdtemp(prefix=PARTIAL, dir=target.parent))
    try:
        draft = workspace / target.name
        yield draft
        sync(draft, *draft.rglob("*"))
        if draft.is_dir() and target.is_dir():
            _swap(draft, target, workspace / f"{target.name}.old")
        else:
            move(draft, target)
    finally:
        discard(workspace)


def _swap(draft: Path, target: Path, aside: Path) -> None:
    move(target, aside)
    try:
        move(draft, target)
    except BaseException:
        move(aside, target)
        raise


def discard(workspace: Path) -> None:
    """Delete a hidden draft, or else leave it for `remove_abandoned`."""
    with suppress(OSError, FileInUse):
        patiently(partial(shutil.rmtree, workspace), is_needed=False)
    shutil.rmtree(workspace, ignore_errors=True)


def write_text(target: Path, text: str) -> None:
    with written_aside(target) as draft:
        draft.write_bytes(text.encode())
    sync(target.parent)


def remove_abandoned(folder: Path, older_than: float = 0) -> None:
    """Delete the drafts that killed processes left in `folder`. `older_than` is in seconds."""
    for workspace in (x for x in folder.glob(f"{PARTIAL}*") if _DRAFT.fullmatch(x.name)):
        with suppress(FileNotFoundError):
            if not older_than or time.time() - workspace.stat().st_mtime > older_than:
                discard(workspace)


def sync(*paths: Path) -> None:
    """Wait until these files, or the names in these folders, would survive a power cut."""
    for path in paths:
        patiently(partial(host.sync, path))
