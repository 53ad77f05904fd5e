"""Draw images with diffusers' own pipeline."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import diffusers
import torch

from latentloom.adapters.patch import WeightPatch
from latentloom.engines.interface import Prompt
from latentloom.engines.pytorch.hardware import DTYPES
from latentloom.engines.pytorch.runtime import keep_to_vram
from latentloom.families.pretrained import PretrainedModel
from latentloom.model.adapter_switcher import AdapterSwitcher
from latentloom.model.components import load_components, scheduler_class
from latentloom.model.encoders import conditions, embedding
from latentloom.weights.files import Array


class Pipeline:
    def __init__(
        self,
        base: PretrainedModel,
        patch: WeightPatch,
        precision: str | None,
        safety_checker: bool,
        eager: bool,
        device: str,
    ) -> None:
        if device == "cuda":
            keep_to_vram()
        usual = {"cpu": "fp32", "hpu": "bf16"}.get(device, "fp16")
        self._base, self._dtype = base, DTYPES[precision or usual]
        self._components = load_components(base, patch)
        options = dict(self._components)
        options["scheduler"] = scheduler_class(base).from_config(base.config("scheduler"))
        pipeline: Any = diffusers.StableDiffusionPipeline
        if base.is_xl:
            pipeline, options["add_watermarker"] = diffusers.StableDiffusionXLPipeline, False
        elif not safety_checker:
            options |= {"safety_checker": None, "feature_extractor": None}
        elif ".fp16." in base.weight_file("safety_checker").name:
            options["variant"] = "fp16"
        self._pipeline = pipeline.from_pretrained(base.folder, **options).to(device, self._dtype)
        self._pipeline.vae.enable_slicing()  # Decoding takes 3 GiB for each image of SDXL's.
        self._pipeline.set_progress_bar_config(disable=True)

    def __call__(
        self, prompts: Sequence[Prompt], latents: Array, seeds: list[int], **options: Any
    ) -> Any:
        texts = [text for p in prompts for text in [self._embedded(p)] * p.images]
        for prefix, text in zip(("negative_", ""), torch.stack(texts, dim=1), strict=True):
            context, pooled = conditions(text, self._base.pooled_width)
            options[f"{prefix}prompt_embeds"] = context
            if pooled is not None:
                options[f"{prefix}pooled_prompt_embeds"] = pooled
        drawn = self._pipeline(
            latents=torch.from_numpy(latents).to(self._dtype),
            generator=[torch.Generator().manual_seed(seed) for seed in seeds],
            **options,
        )
        return drawn.images, getattr(drawn, "nsfw_content_detected", None)

    def adapter_switcher(self, patches: Mapping[str, WeightPatch]) -> Callable[[str], None]:
        return AdapterSwitcher(self._components, self._base, patches).set_adapter

    @torch.no_grad()
    def _embedded(self, prompt: Prompt) -> Any:
        encoders = [self._components[component] for component in self._base.text_encoders]
        text = embedding(encoders, torch.tensor(prompt.tokens, device=self._pipeline.device))
        is_empty = self._base.is_xl and not prompt.has_negative
        if is_empty and self._pipeline.config.force_zeros_for_empty_prompt:
            text[0] = 0
        return text
