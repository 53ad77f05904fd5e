"""Generate images with the pipeline of the model's family."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from latentloom.adapters.patch import WeightPatch
from latentloom.engines.interface import Switcher
from latentloom.engines.pytorch.hardware import DTYPES
from latentloom.engines.pytorch.runtime import keep_to_vram
from latentloom.families.pretrained import PretrainedModel
from latentloom.families.tokenizer import Prompt
from latentloom.model.adapter_switcher import AdapterSwitcher
from latentloom.model.components import load_components
from latentloom.model.families.interface import family_model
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
        family = family_model(base)
        self._pipeline = family.pipeline(self._components, safety_checker, device, self._dtype)

    @torch.no_grad()
    def __call__(
        self, prompts: Sequence[Prompt], latents: Array, seeds: list[int], **options: Any
    ) -> Any:
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        noise = torch.from_numpy(latents).to(self._dtype)
        return self._pipeline(prompts, noise, generators, **options)

    def adapter_switcher(self, patches: Mapping[str, WeightPatch]) -> Switcher:
        return AdapterSwitcher(self._components, self._base, patches)
