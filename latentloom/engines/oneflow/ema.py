"""The exponential moving average of the trained weights, updated between a graph's calls."""

from collections.abc import Mapping
from typing import Any

from latentloom.engines.oneflow.placement import Placement
from latentloom.weights.files import Array


class EMA:
    """On the CPU, each rank keeps a full NumPy copy. On the device, it is split like its weight."""

    def __init__(
        self,
        trained: dict[str, Any],
        placement: Placement,
        on_cpu: bool,
        saved: Mapping[str, Array] | None,
    ) -> None:
        self._trained, self._placement, self._on_cpu = trained, placement, on_cpu
        self._values: dict[str, Any] = {}
        for name, parameter in trained.items():
            start = saved[name] if saved else placement.gathered(parameter).copy()
            self._values[name] = start if on_cpu else placement.whole(start)

    def update(self, decay: float) -> None:
        for name, parameter in self._trained.items():
            average, weight = self._values[name], parameter.detach()
            if self._on_cpu:
                weight = self._placement.gathered(weight)
            elif weight.is_global:  # ZeRO splits the weights when the graph compiles.
                average = average.to_global(sbp=weight.sbp)
            self._values[name] = average + (weight - average) * (1 - decay)

    def arrays(self) -> dict[str, Array]:
        if self._on_cpu:
            return self._values
        return {name: self._placement.gathered(value) for name, value in self._values.items()}
