"""Low-rank adapters on attention projections (Hu et al., 2021)."""

import zlib
from typing import Any

import numpy as np
import torch
from torch import nn

from latentloom.method import LORA_PROJECTIONS
from latentloom.randomness import Stream, generator
from latentloom.weights.names import published_name


class LoraLinear(nn.Module):
    def __init__(self, base: nn.Linear, rank: int, alpha: float, rng: np.random.Generator) -> None:
        super().__init__()
        self.base = base
        self.scale = alpha / rank
        self.lora_A = _linear(rng.standard_normal((rank, base.in_features), np.float32) / rank)
        self.lora_B = _linear(np.zeros((base.out_features, rank)))

    def forward(self, x: torch.Tensor) -> Any:
        return self.base(x) + self.lora_B(self.lora_A(x) * self.scale)


def add_lora(module: nn.Module, part: str, rank: int, alpha: float, seed: int) -> None:
    layers: dict[str, Any] = dict(module.named_modules())
    for name, layer in layers.items():
        if name.endswith(LORA_PROJECTIONS[part]):
            # Seeded by name, because the two stacks list their modules in different orders.
            key = zlib.crc32(f"{part}.{published_name(part, name)}".encode())
            adapted = LoraLinear(layer, rank, alpha, generator(seed, Stream.ADAPTER, key))
            parent, _, child = name.rpartition(".")
            setattr(layers[parent], child, adapted)


def _linear(weight: np.ndarray) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight = nn.Parameter(torch.tensor(weight, dtype=torch.float32))
    return layer
