"""Draw pictures with diffusers' own pipeline."""

from typing import Any

import torch
from diffusers import StableDiffusionPipeline

from latentloom.engines.pytorch.engine import DTYPES
from latentloom.engines.pytorch.hardware import probe
from latentloom.model.encoders import embedding
from latentloom.model.parts import load_parts
from latentloom.pretrained.base_model import BaseModel
from latentloom.weights.files import Array
from latentloom.weights.lora_files import Lora


class Sampler:
    def __init__(
        self, base: BaseModel, lora: Lora | None, precision: str | None, safety_checker: bool
    ) -> None:
        device = probe().device
        self._dtype = DTYPES[precision or ("fp32" if device == "cpu" else "fp16")]
        options: dict[str, Any] = load_parts(base, lora)
        if not safety_checker:
            options |= {"safety_checker": None, "feature_extractor": None}
        elif ".fp16." in base.weight_file("safety_checker").name:
            options["variant"] = "fp16"
        pipeline: Any = StableDiffusionPipeline
        self._pipeline = pipeline.from_pretrained(base.folder, **options).to(device, self._dtype)
        self._pipeline.set_progress_bar_config(disable=True)

    def __call__(self, tokens: Array, latents: Array, seeds: list[int], **options: Any) -> Any:
        ids = torch.tensor(tokens, device=self._pipeline.device)
        with torch.no_grad():
            negative, positive = embedding(self._pipeline.text_encoder, ids).flatten(1, 2).chunk(2)
        return self._pipeline(
            prompt_embeds=positive,
            negative_prompt_embeds=negative,
            latents=torch.from_numpy(latents).to(self._dtype),
            generator=[torch.Generator().manual_seed(seed) for seed in seeds],
            num_images_per_prompt=len(latents),
            return_dict=False,
            **options,
        )
