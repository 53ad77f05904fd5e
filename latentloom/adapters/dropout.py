"""BOFT's multiplicative dropout, drawn from the step's number like every other choice."""

from dataclasses import dataclass

import numpy as np

from latentloom.system.randomness import Stream, generator
from latentloom.weights.files import Array


@dataclass(frozen=True)
class BlockDropout:
    """As in PEFT: in each layer, `share` of one factor's blocks become the identity."""

    blocks: tuple[int, ...]  # of each layer
    factors: int
    share: float
    seed: int

    def kept(self, step: int) -> Array:
        """[factors, all layers' blocks], with 0 for a dropped block."""
        rng, layers = generator(self.seed, Stream.DROPOUT, step), []
        for blocks in self.blocks:
            layers.append(kept := np.ones((self.factors, blocks), np.float32))
            kept[
                rng.integers(self.factors), rng.permutation(blocks)[: int(self.share * blocks)]
            ] = 0
        return np.concatenate(layers, axis=1)
