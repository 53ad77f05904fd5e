"""Files and folders that appear whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def written_aside(target: Path) -> Iterator[Path]:
    """Yield a path at which to create a file or folder, and move it to `target` on success."""
    target.parent.mkdir(parents=True, exist_ok=True)
    # Hidden, so that listings of pictures and checkpoints pass over what a kill leaves behind.
    workspace = Path(tempfile.mkdtemp(prefix=".partial-", dir=target.parent))
    try:
        draft = workspace / target.name
        yield draft
        for path in (draft, *draft.rglob("*")):
            _sync(path)
        if draft.is_dir() and target.is_dir():
            target.rename(workspace / f"{target.name}.old")
        draft.replace(target)
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def write_text(target: Path, text: str) -> None:
    with written_aside(target) as draft:
        draft.write_text(text, encoding="utf-8")


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
