"""LoHa, LoKr, OFT and DoRA, which are PEFT's own layers."""

from collections.abc import Collection
from typing import Any

import torch

from latentloom.adapters.writing import peft_config
from latentloom.config.model import StableDiffusion
from latentloom.families.pretrained import PretrainedModel
from latentloom.model.components import paths_of


def inject(
    base: PretrainedModel,
    component: str,
    module: Any,
    layers: Collection[str],
    method: StableDiffusion,
    seed: int,
) -> None:
    import peft  # Optional, and it does not run under the mock.

    paths = [path for name, path in paths_of(base, component, module).items() if name in layers]
    config = peft.get_peft_config(peft_config(method) | {"target_modules": paths})
    with torch.random.fork_rng(devices=[]):  # Every rank must draw the same first weights.
        torch.default_generator.manual_seed(seed)
        peft.inject_adapter_in_model(config, module)
