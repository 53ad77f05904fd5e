"""LoHa, LoKr, OFT and DoRA, which are PEFT's own layers."""

from typing import Any

import torch

from latentloom.adapters.methods.interface import AdapterMethod
from latentloom.families.pretrained import PretrainedModel
from latentloom.model.components import paths_of


def inject(
    method: AdapterMethod, base: PretrainedModel, component: str, module: Any, seed: int
) -> None:
    import peft  # PEFT is optional, and does not run under OneFlow's mock of torch.

    layers = method.layers(base)
    paths = [path for name, path in paths_of(base, component, module).items() if name in layers]
    config = peft.get_peft_config(method.peft_config() | {"target_modules": paths})
    with torch.random.fork_rng(devices=[]):  # Every rank must draw the same initial weights.
        torch.default_generator.manual_seed(seed)
        peft.inject_adapter_in_model(config, module)
