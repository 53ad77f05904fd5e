"""A loaded model that draws seeded pictures, on whichever stack is installed."""

import importlib.util
import itertools
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from PIL import Image

from latentloom import engines
from latentloom.adapters.patch import Overlay
from latentloom.engines.interface import Prompt
from latentloom.families import layout
from latentloom.families.clip_tokenizer import Tokenizers, tiled
from latentloom.families.pretrained import BaseModel
from latentloom.runs import capabilities
from latentloom.system import limits
from latentloom.system.errors import UserError, blaming
from latentloom.system.randomness import Stream, generator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sampling:
    steps: int = 50
    size: int | None = None  # None for the model's own
    guidance: float = 7.5
    negative_prompt: str = ""
    batch_size: int = 4
    height: int | None = None  # None for a square

    def __post_init__(self) -> None:
        for name, least in {"steps": 1, "size": 8, "guidance": 1, "batch_size": 1}.items():
            require_at_least(name, getattr(self, name), least)

    def sides(self, base: BaseModel) -> tuple[int, int]:
        """The width and the height."""
        return (width := self.size or base.native_size), self.height or width

    def check(self, base: BaseModel) -> None:
        check_scheduler(base)
        for side in self.sides(base):
            if side > limits.IMAGE_SIDE:
                raise UserError(f"size can be {limits.IMAGE_SIDE} at most, not {side}.")
            base.latent_shape(side)
        if self.steps >= (timesteps := base.config("scheduler").get("num_train_timesteps", 1000)):
            raise UserError(
                f"steps must be below the model's {timesteps} timesteps, not {self.steps}."
            )


def check_scheduler(base: BaseModel) -> None:
    """diffusers has these only beside another package."""
    with blaming(base.folder / layout.INDEX):
        name = str(base.index["scheduler"][1])
    package = {"LMSDiscreteScheduler": "scipy", "DPMSolverSDEScheduler": "torchsde"}.get(name)
    package = package or ("scipy" if base.config("scheduler").get("use_beta_sigmas") else None)
    if package and not importlib.util.find_spec(package):
        raise UserError(f"{base.name} generates with {name}, which needs `pip install {package}`.")


def require_at_least(name: str, value: float | None, least: int) -> None:
    if value is not None and not least <= value < math.inf:
        raise UserError(f"{name} must be at least {least}, not {value}.")


class Subject(NamedTuple):
    """One picture to draw."""

    prompt: str
    negative_prompt: str
    seed: int


class Painter:
    def __init__(
        self,
        base: BaseModel,
        overlay: Overlay,
        precision: str | None = None,
        safety_checker: bool = True,
        eager: bool = False,
        device: str = "auto",
    ) -> None:
        capabilities.enforce_model(base, engine := engines.choose())
        check_scheduler(base)
        self._base, self._tokenizers = base, tokenizers_for(base, overlay)
        checked = safety_checker and base.has("safety_checker")
        # A kind that is named has been checked, for the GPU that this rank uses.
        kind = engines.device_for_inference(device) if device == "auto" else device
        sampler = engines.sampler_class(engine)
        self._sampler = sampler(base, overlay, precision, checked, eager, kind)

    def draw(self, prompt: str, seeds: Sequence[int], how: Sampling) -> Iterator[Image.Image]:
        """Each picture starts from its seed's noise, on any stack and in any batch."""
        for first in range(0, len(seeds), how.batch_size):
            some = seeds[first : first + how.batch_size]
            batch = [Subject(prompt, how.negative_prompt, seed) for seed in some]
            yield from (picture for picture, _ in self.draw_batch(batch, how))

    def draw_batch(self, batch: Sequence[Subject], how: Sampling) -> list[tuple[Image.Image, bool]]:
        """Each picture, and whether the safety checker blanked it."""
        width, height = how.sides(self._base)
        channels, rows, _ = self._base.latent_shape(height)
        shape, seeds = (channels, rows, width // self._base.vae_factor), [s.seed for s in batch]
        noise = [generator(s, Stream.GENERATION).standard_normal(shape, np.float32) for s in seeds]
        pictures, blanked = self._sampler(
            self._prompts(batch),
            np.stack(noise),
            seeds,
            height=height,
            width=width,
            num_inference_steps=how.steps,
            guidance_scale=how.guidance,
        )
        for flagged_seed in np.compress(blanked or [], seeds):
            log.warning("The safety checker blanked the picture of seed %d.", flagged_seed)
        return list(zip(pictures, map(bool, blanked or [False] * len(batch)), strict=True))

    def _prompts(self, batch: Sequence[Subject]) -> list[Prompt]:
        runs = itertools.groupby(batch, lambda subject: (subject.negative_prompt, subject.prompt))
        found = [(texts, [*map(self._tokenizers, texts)], len([*run])) for texts, run in runs]
        chunks = max(len(tokens) for _, pair, _ in found for tokens in pair)
        return [
            Prompt(np.stack([tiled(tokens, chunks) for tokens in pair]), bool(texts[0]), count)
            for texts, pair, count in found
        ]


class ChangingPainter(Painter):
    """One loaded model that wears any of several overlays."""

    def __init__(
        self,
        base: BaseModel,
        overlays: Mapping[str, Overlay],
        precision: str | None,
        device: str = "auto",
    ) -> None:
        self._by_name = {name: tokenizers_for(base, x) for name, x in overlays.items()}
        super().__init__(base, Overlay(), precision, eager=len(overlays) > 1, device=device)
        self._wear = self._sampler.wardrobe(overlays)

    def wear(self, name: str) -> None:
        self._wear(name)
        self._tokenizers = self._by_name[name]


def tokenizers_for(base: BaseModel, overlay: Overlay) -> Tokenizers:
    return Tokenizers(base, {x: len(rows["text_encoder"]) for x, rows in overlay.tokens.items()})
