"""The exponential moving average of the trained weights. Each rank keeps its own shards'."""

from collections.abc import Mapping

import torch

from latentloom.engines.pytorch import sharding
from latentloom.weights.files import Array


class Average:
    def __init__(
        self, trained: dict[str, torch.Tensor], on_cpu: bool, saved: Mapping[str, Array] | None
    ) -> None:
        self._trained, self._on_cpu = trained, on_cpu
        self.tensors = {}
        for name, parameter in trained.items():
            start = (
                sharding.placed_like(parameter, torch.tensor(saved[name])) if saved else parameter
            )
            local = sharding.local(start.detach())
            self.tensors[name] = local.to("cpu" if on_cpu else local.device, copy=True)

    def update(self, decay: float) -> None:
        weights = [sharding.local(parameter.detach()) for parameter in self._trained.values()]
        if self._on_cpu:  # One at a time, so that there is never a second whole copy.
            for average, weight in zip(self.tensors.values(), weights, strict=True):
                average.lerp_(weight.cpu(), 1 - decay)
        else:
            torch._foreach_lerp_(list(self.tensors.values()), weights, 1 - decay)
