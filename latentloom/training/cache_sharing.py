"""Which ranks use one cache, and so can divide the work of filling it."""

import os
import secrets
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from latentloom.system import console
from latentloom.system.cache_store import root

T = TypeVar("T")
VARIABLE = "LATENTLOOM_CACHE_RANKS"  # A launcher sets this for its ranks.


def cache_id() -> str:
    """An ID that is the same for all processes that use the same cache folder.

    A copy of the folder has the same ID. The entries that it then lacks are filled in later.
    """
    mark, fresh = root() / "id.txt", secrets.token_hex(8)
    with suppress(OSError):
        mark.parent.mkdir(parents=True, exist_ok=True)
        with mark.open("ab") as file:
            if not file.tell():  # If several processes get here at once, the first line counts.
                file.write(f"{fresh}\n".encode())
    with suppress(OSError, ValueError):
        return mark.read_text("ascii").partition("\n")[0] or fresh
    return fresh


def ranks_with(own: str, ids_by_rank: Sequence[str]) -> str:
    return ",".join(str(rank) for rank, other in enumerate(ids_by_rank) if other == own)


@dataclass(frozen=True)
class CacheGroup:
    """The ranks that share a cache. Together they fill it with the entries that they will read."""

    rank: int
    members: Sequence[int]
    of_ranks: int

    @classmethod
    def of(cls, rank: int, ranks: int) -> "CacheGroup":
        members = os.environ.get(VARIABLE, str(rank)).split(",") if ranks > 1 else ["0"]
        return cls(rank, list(map(int, members)), ranks)

    def has_turn(self, key: str) -> bool:
        return self.members[int(key, 16) % len(self.members)] == self.rank

    def counted(self, items: Iterable[T], total: int, doing: str) -> Iterable[T]:
        """Only the first member shows its progress."""
        return console.counted(items, total, doing) if self.rank == self.members[0] else items
