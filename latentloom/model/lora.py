"""Low-rank adapters (Hu et al., 2021) on linear layers and convolutions."""

from typing import Any

import torch
from torch import nn

from latentloom.weights.files import Array


class LoraLayer(nn.Module):
    def __init__(self, base: Any, down: Array, up: Array, scale: float) -> None:
        super().__init__()
        self.base, self.scale = base, scale
        rank, inputs = down.shape[:2]
        self.lora_A: Any
        self.lora_B: Any
        if isinstance(base, nn.Conv2d):
            geometry: tuple[Any, Any, Any] = base.kernel_size, base.stride, base.padding
            self.lora_A = nn.Conv2d(inputs, rank, *geometry, bias=False)
            self.lora_B = nn.Conv2d(rank, len(up), 1, bias=False)
        else:
            self.lora_A = nn.Linear(inputs, rank, bias=False)
            self.lora_B = nn.Linear(rank, len(up), bias=False)
        self.lora_A.weight = nn.Parameter(torch.tensor(down, dtype=torch.float32))
        self.lora_B.weight = nn.Parameter(torch.tensor(up, dtype=torch.float32))

    def forward(self, x: torch.Tensor) -> Any:
        return self.base(x) + self.lora_B(self.lora_A(x) * self.scale)
