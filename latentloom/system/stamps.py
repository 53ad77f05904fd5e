"""Tell whether a file has changed, without reading it."""

import os
import time
from pathlib import Path

# A file can change again within its clock's tick, which FAT makes two seconds long.
_SETTLED_SECONDS = 2


def stamp_of(file: Path | str) -> str | None:
    """Text that changes if the file does, or None while that cannot be promised."""
    status = os.stat(file)
    if time.time() - status.st_ctime < _SETTLED_SECONDS:
        return None
    # The time of the last change catches a copy that kept its modification time.
    return f"{file} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
