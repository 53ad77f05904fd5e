"""Which sample is used at each position of a run. docs/architecture.md explains the scheme."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from latentloom.system.randomness import Stream, generator

Indices = range | NDArray[np.int64]
ROUND = 4096  # samples in a round of interleaving; streams drift no further apart than this


def positions(step: int, global_batch: int, rank: int, ranks: int) -> range:
    """The positions in the run's order that `rank` takes in `step`."""
    return range(step * global_batch + rank, (step + 1) * global_batch, ranks)


class Shuffle:
    """An endless order that has every index once per epoch and uses `window` shards at a time."""

    def __init__(self, shards: Sequence[Indices], window: int, seed: int, *key: int) -> None:
        self._shards, self._width = shards, window
        self._sizes = np.array([len(shard) for shard in shards], np.int64)
        self._length = int(self._sizes.sum())
        self._rng = functools.partial(generator, seed, Stream.ORDER, *key)
        self._epoch = functools.lru_cache(4)(self._plan_epoch)
        self._window = functools.lru_cache(4)(self._shuffle_window)

    def __len__(self) -> int:
        return self._length

    def at(self, ordinal: int) -> int:
        epoch, offset = divmod(ordinal, self._length)
        starts = self._epoch(epoch)[1]
        window = bisect.bisect_right(starts, offset) - 1
        return int(self._window(epoch, window)[offset - starts[window]])

    def _plan_epoch(self, epoch: int) -> tuple[NDArray[np.int64], list[int]]:
        order = self._rng(epoch).permutation(len(self._shards))
        return order, [0, *np.cumsum(self._sizes[order]).tolist()][: -1 : self._width]

    def _shuffle_window(self, epoch: int, window: int) -> NDArray[np.int64]:
        shards = self._epoch(epoch)[0][window * self._width :][: self._width]
        members = [np.asarray(self._shards[shard], np.int64) for shard in shards]
        return self._rng(epoch, window).permutation(np.concatenate(members))


class Interleave:
    """Merges streams at random. After r rounds, stream s has given ceil(r x rates[s]) items."""

    def __init__(
        self, rates: Sequence[Fraction], rng: Callable[[int], np.random.Generator]
    ) -> None:
        self._rates = [rate.as_integer_ratio() for rate in rates]
        self._pace, self._rng = sum(rates), rng
        self._round = functools.lru_cache(4)(self._shuffle_round)

    def at(self, place: int) -> tuple[int, int]:
        """The stream at `place`, and how many of its items came before."""
        if len(self._rates) == 1:
            return 0, place
        first, last = max(0, (place - len(self._rates)) // self._pace), place // self._pace
        rounds = range(first, last + 1)
        number = rounds[bisect.bisect_right(rounds, place, key=lambda r: sum(self._given(r))) - 1]
        return self._round(number)[place - sum(self._given(number))]

    def _given(self, rounds: int) -> list[int]:
        return [-(-rounds * numerator // denominator) for numerator, denominator in self._rates]

    def _shuffle_round(self, number: int) -> list[tuple[int, int]]:
        given = self._given(number)
        counts = [end - start for start, end in zip(given, self._given(number + 1), strict=True)]
        items = []
        for stream in self._rng(number).permutation(np.repeat(range(len(counts)), counts)).tolist():
            items.append((stream, given[stream]))
            given[stream] += 1
        return items


class Order:
    """A run's sample order. Each step picks a bucket, and each of its samples picks a dataset.

    `shuffles[bucket][dataset]` orders the samples of one dataset in one bucket. `shares[dataset]`
    is the number of samples that an epoch takes from that dataset.
    """

    def __init__(
        self,
        shuffles: Sequence[Sequence[Shuffle]],
        shares: Sequence[Fraction],
        global_batch: int,
        seed: int,
    ) -> None:
        self._shuffles, self._batch = shuffles, global_batch
        rounds = math.ceil(sum(shares) / ROUND)
        totals = [sum(map(len, column)) for column in zip(*shuffles, strict=True)]
        rates = [
            [share * len(s) / total / rounds for s, share, total in zip(row, shares, totals)]  # noqa: B905
            for row in shuffles
        ]
        self._buckets = Interleave(
            [sum(row, Fraction()) / global_batch for row in rates],
            functools.partial(generator, seed, Stream.BUCKETS),
        )
        self._datasets = [
            Interleave(row, functools.partial(generator, seed, Stream.MIX, bucket))
            for bucket, row in enumerate(rates)
        ]

    def at(self, position: int) -> tuple[int, int, int]:
        """The bucket, the dataset, and the sample's index in that dataset."""
        step, offset = divmod(position, self._batch)
        bucket, batches = self._buckets.at(step)
        dataset, ordinal = self._datasets[bucket].at(batches * self._batch + offset)
        return bucket, dataset, self._shuffles[bucket][dataset].at(ordinal)
