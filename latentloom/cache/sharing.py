"""Which ranks use one cache, and so can divide the work of filling it."""

import os
import secrets
from collections.abc import Sequence
from contextlib import suppress

from latentloom.cache.store import root

VARIABLE = "LATENTLOOM_CACHE_RANKS"  # from a launcher to its ranks


def cache_id() -> str:
    """Equal wherever the folder is the same. A copy passes for it, and then fills later."""
    mark, fresh = root() / "id", secrets.token_hex(8)
    with suppress(OSError):
        mark.parent.mkdir(parents=True, exist_ok=True)
        mark.symlink_to(fresh)  # It appears with its content, and only the first succeeds.
    with suppress(OSError):
        return os.readlink(mark)
    return fresh


def ranks_with(own: str, ids_by_rank: Sequence[str]) -> str:
    return ",".join(str(rank) for rank, other in enumerate(ids_by_rank) if other == own)


def sharers(rank: int) -> list[int]:
    return [int(word) for word in os.environ.get(VARIABLE, str(rank)).split(",")]
