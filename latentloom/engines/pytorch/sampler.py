"""Draw pictures with diffusers' own pipeline."""

from typing import Any

import diffusers
import torch

from latentloom.engines.pytorch.hardware import DTYPES, probe
from latentloom.model.encoders import conditions, embedding
from latentloom.model.parts import load_parts
from latentloom.pretrained.base_model import BaseModel
from latentloom.weights.files import Array
from latentloom.weights.parts import Overlay


class Sampler:
    def __init__(
        self,
        base: BaseModel,
        overlay: Overlay,
        precision: str | None,
        safety_checker: bool,
        beside_training: bool,
    ) -> None:
        device = probe().device
        self._base, self._dtype = base, DTYPES[precision or ("fp32" if device == "cpu" else "fp16")]
        options: dict[str, Any] = load_parts(base, overlay)
        self._encoders = [options[part] for part in base.text_parts]
        scheduler = getattr(diffusers, base.index["scheduler"][1])
        options["scheduler"] = scheduler.from_config(base.config("scheduler"))
        pipeline: Any = diffusers.StableDiffusionPipeline
        if base.is_xl:
            pipeline, options["add_watermarker"] = diffusers.StableDiffusionXLPipeline, False
        elif not safety_checker:
            options |= {"safety_checker": None, "feature_extractor": None}
        elif ".fp16." in base.weight_file("safety_checker").name:
            options["variant"] = "fp16"
        self._pipeline = pipeline.from_pretrained(base.folder, **options).to(device, self._dtype)
        self._pipeline.set_progress_bar_config(disable=True)

    def __call__(
        self, tokens: Array, latents: Array, seeds: list[int], has_negative: bool, **options: Any
    ) -> Any:
        with torch.no_grad():
            text = embedding(self._encoders, torch.tensor(tokens, device=self._pipeline.device))
        is_xl = self._base.is_xl
        if is_xl and not has_negative and self._pipeline.config.force_zeros_for_empty_prompt:
            text[0] = 0
        context, pooled = conditions(text, self._base.pooled_width)
        if is_xl:
            options |= {
                "negative_pooled_prompt_embeds": pooled[:1],
                "pooled_prompt_embeds": pooled[1:],
            }
        drawn = self._pipeline(
            negative_prompt_embeds=context[:1],
            prompt_embeds=context[1:],
            latents=torch.from_numpy(latents).to(self._dtype),
            generator=[torch.Generator().manual_seed(seed) for seed in seeds],
            num_images_per_prompt=len(latents),
            **options,
        )
        return drawn.images, getattr(drawn, "nsfw_content_detected", None)
