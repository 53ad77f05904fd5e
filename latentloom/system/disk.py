"""The room that is left on a disk."""

import shutil
from pathlib import Path


def free_bytes(folder: Path) -> int:
    """Where `folder` is, or will be once it has been made."""
    return shutil.disk_usage(next(x for x in (folder, *folder.parents) if x.exists())).free
