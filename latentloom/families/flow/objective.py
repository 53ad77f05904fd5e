"""Flow matching (Lipman et al., 2023), with the noise levels of Esser et al. (2024)."""

import math
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from latentloom.families.objective import Distribution, NoiseLevel

TIMESTEPS = 1000  # A level from 0 to 1 is given as a timestep, as in diffusers' schedulers.


@dataclass(frozen=True)
class ResolutionShift:
    """A shift whose logarithm is linear in the number of image tokens."""

    tokens: tuple[int, int]
    logarithms: tuple[float, float]
    latents_per_token: int

    def logarithm(self, latent_size: tuple[int, int]) -> float:
        (few, many), (low, high) = self.tokens, self.logarithms
        tokens = math.prod(latent_size) / self.latents_per_token
        return low + (high - low) * (tokens - few) / (many - few)


@dataclass(frozen=True)
class FlowMatching:
    """A shift above 1 favors noisy samples."""

    distribution: Distribution
    shift: float | ResolutionShift
    logit_mean: float = 0.0
    logit_std: float = 1.0

    def draw(self, rng: np.random.Generator, latent_size: tuple[int, int]) -> NoiseLevel:
        return self.at_quantile(rng.random(), latent_size)

    def at_quantile(self, quantile: float, latent_size: tuple[int, int]) -> NoiseLevel:
        level, shift = quantile, self.shift
        if self.distribution == "logit_normal" and quantile > 0:
            logit = NormalDist(self.logit_mean, self.logit_std).inv_cdf(quantile)
            level = (1 + math.tanh(logit / 2)) / 2
        if isinstance(shift, ResolutionShift):
            shift = math.exp(shift.logarithm(latent_size))
        level = shift * level / (1 + (shift - 1) * level)
        return NoiseLevel(TIMESTEPS * level, alpha=1 - level, sigma=level, c_z=-1.0, c_noise=1.0)
