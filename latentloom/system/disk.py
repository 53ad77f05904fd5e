"""Free disk space."""

import shutil
from pathlib import Path


def free_bytes(folder: Path) -> int:
    """The free space on the disk that holds `folder`, which need not exist yet."""
    return shutil.disk_usage(next(x for x in (folder, *folder.parents) if x.exists())).free
