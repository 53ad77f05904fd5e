"""What a denoiser is trained to predict, as numbers that one loss can use for every family."""

from typing import NamedTuple, Protocol

import numpy as np


class NoiseLevel(NamedTuple):
    """The denoiser sees `alpha z + sigma noise`, and must predict `c_z z + c_noise noise`.

    Flow matching at time t has alpha = 1 - t, sigma = t, c_z = -1 and c_noise = 1.
    """

    timestep: float
    alpha: float
    sigma: float
    c_z: float
    c_noise: float
    weight: float = 1.0  # multiplies this sample's loss


class Objective(Protocol):
    """`latent_size` is (height, width), for objectives whose noise depends on the resolution."""

    def draw(self, rng: np.random.Generator, latent_size: tuple[int, int]) -> NoiseLevel:
        """A noise level for training. All of its randomness must come from `rng`."""

    def at_quantile(self, quantile: float, latent_size: tuple[int, int]) -> NoiseLevel:
        """The noise level at `quantile`, in [0, 1), of the distribution that `draw` follows."""
