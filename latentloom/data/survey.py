"""Check every image of a source once, and cache the result until the image changes."""

import hashlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentloom.data.images import DIGEST_BYTES, Facts, Size, facts_of
from latentloom.data.sources.interface import Source
from latentloom.system.cache_store import indexes, key_of
from latentloom.system.console import counted
from latentloom.system.errors import BadSample

_CHUNK = 512
_THREADS = 4  # A large photo takes hundreds of megabytes to decode.


@dataclass(frozen=True)
class Survey:
    digests: NDArray[np.uint8]  # [samples, DIGEST_BYTES]
    sizes: NDArray[np.int32]  # [samples, 2]; 1 by 1 where there is a problem
    problems: dict[int, str]

    def facts(self, index: int) -> Facts:
        return Facts(self.digests[index].tobytes(), Size(*self.sizes[index].tolist()))

    def only(self, indices: list[int]) -> "Survey":
        return Survey(self.digests[indices], self.sizes[indices], {})


def survey(source: Source, thorough: bool, limit: int | None = None) -> Survey:
    """Find each image's size and digest. `thorough` decodes the image, not just its header."""
    count = min(len(source), limit or len(source))
    place = source.name(0).replace(os.sep, "/").rpartition("/")[0] if count else ""
    store, key = indexes(), key_of("survey", place, thorough, limit)
    earlier = store.load(key) or {"stamps": np.zeros(0)}
    rows = {stamp.tobytes(): row for row, stamp in enumerate(earlier["stamps"]) if stamp.any()}
    stamps, digests = (np.zeros((count, DIGEST_BYTES), np.uint8) for _ in range(2))
    found = Survey(digests, np.ones((count, 2), np.int32), {})

    unknown = []
    for index in counted(range(count), count, "Looking for changed images"):
        if stamp := source.stamp(index):
            stamps[index] = _array(hashlib.sha256(stamp.encode(errors="replace")).digest())
        if (row := rows.get(stamps[index].tobytes())) is None:
            unknown.append(index)
        else:
            digests[index], found.sizes[index] = earlier["digests"][row], earlier["sizes"][row]

    looks = _look_at(source, unknown, thorough)
    for index, facts in counted(looks, len(unknown), "Checking images"):
        if isinstance(facts, Facts):
            digests[index], found.sizes[index] = _array(facts.digest), facts.size
        else:
            found.problems[index], stamps[index] = f"{source.name(index)} {facts}", 0
    if stamps[unknown].any():
        store.save(key, {"stamps": stamps, "digests": digests, "sizes": found.sizes})
    return found


def _look_at(
    source: Source, indices: list[int], thorough: bool
) -> Iterator[tuple[int, Facts | str]]:
    def look(index: int) -> tuple[int, Facts | str]:
        try:
            return index, facts_of(source.read(index).image, thorough)
        except BadSample as error:
            return index, str(error)

    with ThreadPoolExecutor(_THREADS) as pool:
        for start in range(0, len(indices), _CHUNK):
            yield from pool.map(look, indices[start : start + _CHUNK])


def _array(digest: bytes) -> NDArray[Any]:
    return np.frombuffer(digest[:DIGEST_BYTES], np.uint8)
