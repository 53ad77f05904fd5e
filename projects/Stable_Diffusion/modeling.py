"""LiBai's location of the model."""

from latentloom import StableDiffusion

__all__ = ["StableDiffusion"]
