"""The one seeded generation function, on whichever stack is installed."""

import logging
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from latentloom import engines
from latentloom.data.tokenizer import ClipTokenizer, tiled
from latentloom.errors import UserError
from latentloom.pretrained.base_model import BaseModel
from latentloom.randomness import Stream, generator
from latentloom.weights.lora_files import Lora

log = logging.getLogger(__name__)


def generate(
    model: str | os.PathLike[str],
    prompt: str,
    *,
    adapter: str | os.PathLike[str] | None = None,
    scale: float = 1.0,
    num: int = 1,
    seed: int = 0,
    steps: int = 50,
    size: int | None = None,
    guidance: float = 7.5,
    negative_prompt: str = "",
    batch_size: int = 4,
    precision: Literal["fp32", "fp16", "bf16"] | None = None,
    revision: str | None = None,
    safety_checker: bool = True,
) -> Iterator[Image.Image]:
    """Yield `num` pictures. The i-th starts from the noise of `seed + i`, on any stack or batch."""
    least = {"num": 1, "steps": 1, "batch_size": 1, "seed": 0, "guidance": 1, "size": 8}
    given = (num, steps, batch_size, seed, guidance, 8 if size is None else size)
    for (name, limit), value in zip(least.items(), given, strict=True):
        if not limit <= value < math.inf:
            raise UserError(f"{name} must be at least {limit}, not {value}.")
    if adapter is None and scale != 1:
        raise UserError("scale is the adapter's strength, and there is no adapter.")
    engine = engines.choose()
    lora = None if adapter is None else Lora.read(Path(adapter), scale)
    base = BaseModel.find(os.fspath(model), revision)
    size = size or base.native_size
    shape = base.latent_shape(size)
    if steps >= (timesteps := base.config("scheduler").get("num_train_timesteps", 1000)):
        raise UserError(f"steps must be below the model's {timesteps} timesteps, not {steps}.")
    texts = list(
        map(ClipTokenizer(base.folder / "tokenizer", base.token_limit), (negative_prompt, prompt))
    )
    tokens = np.stack([tiled(text, max(map(len, texts))) for text in texts])

    checked = safety_checker and base.has("safety_checker")
    sampler = engines.sampler_class(engine)(base, lora, precision, checked)
    for first in range(seed, seed + num, batch_size):
        seeds = list(range(first, min(first + batch_size, seed + num)))
        noise = [generator(s, Stream.GENERATION).standard_normal(shape, np.float32) for s in seeds]
        pictures, blanked = sampler(
            tokens,
            np.stack(noise),
            seeds,
            height=size,
            width=size,
            num_inference_steps=steps,
            guidance_scale=guidance,
        )
        for flagged_seed in np.compress(blanked or [], seeds):
            log.warning("The safety checker blanked the picture of seed %d.", flagged_seed)
        yield from pictures
