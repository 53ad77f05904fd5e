"""A loaded model that draws seeded pictures, on whichever stack is installed."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from latentloom import engines, support
from latentloom.data.tokenizer import Tokenizers, tiled
from latentloom.errors import UserError
from latentloom.pretrained.base_model import BaseModel
from latentloom.randomness import Stream, generator
from latentloom.weights.parts import Overlay

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampling:
    steps: int = 50
    size: int | None = None  # None for the model's own
    guidance: float = 7.5
    negative_prompt: str = ""
    batch_size: int = 4

    def __post_init__(self) -> None:
        for name, least in {"steps": 1, "size": 8, "guidance": 1, "batch_size": 1}.items():
            require_at_least(name, getattr(self, name), least)

    def check(self, base: BaseModel) -> None:
        base.latent_shape(self.size or base.native_size)
        if self.steps >= (timesteps := base.config("scheduler").get("num_train_timesteps", 1000)):
            raise UserError(
                f"steps must be below the model's {timesteps} timesteps, not {self.steps}."
            )


def require_at_least(name: str, value: float | None, least: int) -> None:
    if value is not None and not least <= value < math.inf:
        raise UserError(f"{name} must be at least {least}, not {value}.")


class Painter:
    def __init__(
        self,
        base: BaseModel,
        overlay: Overlay,
        precision: str | None = None,
        safety_checker: bool = True,
        beside_training: bool = False,
    ) -> None:
        support.enforce_model(base, engine := engines.choose())
        vectors = {token: len(rows["text_encoder"]) for token, rows in overlay.tokens.items()}
        self._base, self._tokenizers = base, Tokenizers(base, vectors)
        checked = safety_checker and base.has("safety_checker")
        sampler = engines.sampler_class(engine)
        self._sampler = sampler(base, overlay, precision, checked, beside_training)

    def draw(self, prompt: str, seeds: Sequence[int], how: Sampling) -> Iterator[Image.Image]:
        """Each picture starts from its seed's noise, on any stack and in any batch."""
        size = how.size or self._base.native_size
        shape = self._base.latent_shape(size)
        texts = list(map(self._tokenizers, (how.negative_prompt, prompt)))
        tokens = np.stack([tiled(text, max(map(len, texts))) for text in texts])
        for first in range(0, len(seeds), how.batch_size):
            some = list(seeds[first : first + how.batch_size])
            noise = [
                generator(s, Stream.GENERATION).standard_normal(shape, np.float32) for s in some
            ]
            pictures, blanked = self._sampler(
                tokens,
                np.stack(noise),
                some,
                has_negative=bool(how.negative_prompt),
                height=size,
                width=size,
                num_inference_steps=how.steps,
                guidance_scale=how.guidance,
            )
            for flagged_seed in np.compress(blanked or [], some):
                log.warning("The safety checker blanked the picture of seed %d.", flagged_seed)
            yield from pictures
