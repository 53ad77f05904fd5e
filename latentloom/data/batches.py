"""Everything that an update needs, random draws included, as NumPy arrays."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from latentloom.data.datasets import Dataset, Row, TrainLoader
from latentloom.data.images import CENTRE, crop, decode
from latentloom.data.noise import NoiseSchedule
from latentloom.data.order import sample_at
from latentloom.data.tokenizer import ClipTokenizer
from latentloom.randomness import Stream, generator


class Batch(NamedTuple):
    """Arrays in the core, tensors in an engine. Rows come first; a sample's rows are adjacent."""

    pixels: Any  # [rows, 3, size, size], from -1 to 1
    tokens: Any  # [rows, length]
    timestep: Any  # [rows]
    noise: Any  # [rows, *latent shape]
    posterior_noise: Any  # likewise
    a: Any  # This and the rest are [rows, 1, 1, 1]. See `Coefficients`.
    s: Any
    c_z: Any
    c_noise: Any
    weight: Any

    def split(self, pieces: int) -> list["Batch"]:
        rows = len(self.tokens) // pieces
        return [Batch(*(x[i * rows : (i + 1) * rows] for x in self)) for i in range(pieces)]


@dataclass(frozen=True)
class Batches:
    loader: TrainLoader
    tokenizer: ClipTokenizer
    schedule: NoiseSchedule
    latent_shape: tuple[int, int, int]
    seed: int

    def at(self, positions: Iterable[int]) -> Batch:
        rows = [row for position in positions for row in self._sample(position)]
        return Batch(*map(np.stack, zip(*rows, strict=True)))

    def prefetched(self, updates: Iterable[Iterable[int]]) -> Iterator[Batch]:
        """`at` for each update, worked out ahead. Threads suffice: decoding releases the GIL."""
        workers = self.loader.num_workers
        if not workers:
            yield from map(self.at, updates)
            return
        pending: deque[Future[Batch]] = deque()
        with ThreadPoolExecutor(workers) as pool:
            for positions in updates:
                pending.append(pool.submit(self.at, positions))
                if len(pending) > workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()

    def _sample(self, position: int) -> list[Batch]:
        epoch, index = sample_at(position, len(self.loader), self.seed)
        for dataset in self.loader.dataset:
            if index < len(dataset):
                break
            index -= len(dataset)
        return [
            self._row(dataset, row, generator(self.seed, Stream.ROW, position, number))
            for number, row in enumerate(dataset.rows(epoch * len(dataset) + index))
        ]

    def _row(self, dataset: Dataset, row: Row, rng: np.random.Generator) -> Batch:
        # Stored runs resume on this order of draws: add new ones at the end.
        position = rng.random(), rng.random()
        timestep = int(rng.integers(len(self.schedule)))
        noise, posterior_noise = rng.standard_normal((2, *self.latent_shape), np.float32)
        return Batch(
            crop(decode(row.image), dataset.size, CENTRE if dataset.center_crop else position),
            self.tokenizer(row.caption),
            np.float32(timestep),
            noise,
            posterior_noise,
            *(np.full((1, 1, 1), x, np.float32) for x in (*self.schedule.at(timestep), row.weight)),
        )
