"""BOFT's multiplicative dropout. Its random draws depend only on the seed and the step."""

from dataclasses import dataclass

import numpy as np

from latentloom.system.randomness import Stream, generator
from latentloom.weights.files import Array


@dataclass(frozen=True)
class BlockDropout:
    """As in PEFT, each layer replaces a fraction `share` of one factor's blocks by the identity."""

    blocks: tuple[int, ...]  # the number of blocks in each layer
    factors: int
    share: float
    seed: int

    def kept(self, step: int) -> Array:
        """A mask of shape [factors, blocks of all layers], with 0 for each dropped block."""
        rng, layers = generator(self.seed, Stream.DROPOUT, step), []
        for blocks in self.blocks:
            layers.append(kept := np.ones((self.factors, blocks), np.float32))
            factor = rng.integers(self.factors)
            dropped = rng.permutation(blocks)[: int(self.share * blocks)]
            kept[factor, dropped] = 0
        return np.concatenate(layers, axis=1)
