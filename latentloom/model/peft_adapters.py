"""LoHa, LoKr, OFT and DoRA, which are PEFT's own layers."""

from collections.abc import Collection
from typing import Any

import torch

from latentloom.adapters.writing import peft_config
from latentloom.config.model import StableDiffusion
from latentloom.families.stable_diffusion.names import published_name


def inject(
    module: Any, component: str, layers: Collection[str], method: StableDiffusion, seed: int
) -> None:
    import peft  # Optional, and it does not run under the mock.

    paths = [
        p
        for p, _ in module.named_modules()
        if f"{component}.{published_name(component, p)}" in layers
    ]
    config = peft.get_peft_config(peft_config(method) | {"target_modules": paths})
    with torch.random.fork_rng(devices=[]):  # Every rank must draw the same first weights.
        torch.default_generator.manual_seed(seed)
        peft.inject_adapter_in_model(config, module)
