"""What the graph and the eager loop share."""

from abc import ABC, abstractmethod
from typing import Any

import oneflow as flow

from latentloom.data.batches import Batch
from latentloom.engines.interface import MOMENTS, Outcome, TrainedState
from latentloom.engines.oneflow.average import Average
from latentloom.engines.oneflow.placement import Placement
from latentloom.job import Job


class OneFlowEngine(ABC):
    def __init__(self, job: Job, model: Any, placement: Placement) -> None:
        self._job, self._model, self._placement = job, model, placement
        self._trained = model.trained()
        self._saved, ema = job.saved_state(), job.settings.train.ema
        self._steps = self._saved.optimizer_steps if self._saved else 0
        averages = self._saved.ema if self._saved else None
        self._average = (
            Average(self._trained, placement, ema.on_cpu, averages) if ema.enabled else None
        )

    @abstractmethod
    def update(self, batch: Batch, lr: float) -> Outcome: ...

    @abstractmethod
    def _moment(self, name: str, moment: str) -> Any: ...

    def _loss_scale(self) -> dict[str, float] | None:
        return None

    def average(self, decay: float) -> None:
        if self._average:
            self._average.update(decay)

    def gather(self, *numbers: int) -> list[list[int]]:
        return self._placement.gather(*numbers)

    def state(self, whole: bool = True) -> TrainedState:
        """Always whole: OneFlow splits each variable along an axis of its own choice."""
        gathered, trained = self._placement.gathered, self._trained
        return TrainedState(
            {name: gathered(parameter) for name, parameter in trained.items()},
            {f"{name}.{m}": gathered(self._moment(name, m)) for name in trained for m in MOMENTS},
            self._average.arrays() if self._average else None,
            self._steps,
            self._loss_scale(),
        )

    def close(self) -> None:
        flow.comm.barrier()
