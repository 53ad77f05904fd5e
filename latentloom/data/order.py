"""One shuffled order that wraps across epochs, of which each rank takes a stride."""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from latentloom.randomness import Stream, generator


def positions(update: int, global_batch: int, rank: int, ranks: int) -> range:
    """The places in the run's order that `rank` takes in `update`."""
    return range(update * global_batch + rank, (update + 1) * global_batch, ranks)


def sample_at(position: int, samples: int, seed: int) -> tuple[int, int]:
    """The epoch, and the index of the sample, at `position`."""
    epoch, offset = divmod(position, samples)
    return epoch, int(_shuffle(samples, seed, epoch)[offset])


@lru_cache(maxsize=4)
def _shuffle(samples: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return generator(seed, Stream.ORDER, epoch).permutation(samples)
