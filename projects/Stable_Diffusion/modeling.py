"""The model, under the module name that LiBai's configs import it from."""

from latentloom import StableDiffusion

__all__ = ["StableDiffusion"]
