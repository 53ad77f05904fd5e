"""Where tensors live: on one device, or as global tensors over all ranks."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import oneflow as flow

from latentloom.runs.plan import Plan
from latentloom.weights.files import Array


class Placement:
    def __init__(self, plan: Plan) -> None:
        self._device = plan.hardware.device
        self._ranks = flow.placement(self._device, range(plan.ranks)) if plan.ranks > 1 else None

    def module(self, module: Any) -> Any:
        if self._ranks is None:
            return module.to(self._device)
        return module.to_global(self._ranks, flow.sbp.broadcast)

    def rows(self, array: Array) -> Any:
        """Make a tensor from this rank's share of a batch."""
        return self._tensor(array, flow.sbp.split(0))

    def whole(self, array: Array) -> Any:
        """Make a tensor from an array that is the same on every rank."""
        return self._tensor(array, flow.sbp.broadcast)

    def gathered(self, tensor: Any) -> Array:
        """The full tensor as an array, however it is sharded or placed. Every rank must call it."""
        if tensor.is_global:
            tensor = tensor.to_global(self._ranks, flow.sbp.broadcast).to_local()
        return np.asarray(tensor.detach().numpy())

    def gather(self, *numbers: int) -> list[list[int]]:
        table = np.array([numbers], np.int64)
        if self._ranks is not None:
            hosts = flow.placement("cpu", self._ranks.ranks)
            mine = flow.tensor(table).to_global(hosts, flow.sbp.split(0))
            table = mine.to_global(hosts, flow.sbp.broadcast).to_local().numpy()
        return list(map(list, table.T.tolist()))

    def scope(self) -> AbstractContextManager[Any]:
        """In this scope, tensors that the model creates, such as its causal mask, are global."""
        if self._ranks is None:
            return nullcontext()
        scope: AbstractContextManager[Any] = flow.utils.global_view.global_mode(
            True, self._ranks, [flow.sbp.broadcast]
        )
        return scope

    def _tensor(self, array: Array, sbp: Any) -> Any:
        tensor = flow.tensor(array, device=self._device)
        return tensor if self._ranks is None else tensor.to_global(self._ranks, sbp)
