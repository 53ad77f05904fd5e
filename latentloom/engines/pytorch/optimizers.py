"""What the engine needs from an optimizer, and the fused AdamW."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.optim.adamw import adamw

from latentloom.engines.pytorch.sharding import local, placed_like
from latentloom.runs.state import MOMENTS, TrainedState
from latentloom.system.devices import DEVICES, Kind

LearningRates = Sequence[torch.Tensor]  # one for each of the config's parameter groups


class Optimizer(ABC):
    _trained: dict[str, Any]

    @abstractmethod
    def step(self, rates: LearningRates, divisor: torch.Tensor, skips: torch.Tensor) -> None:
        """Step on the gradients divided by `divisor`, unless `skips` is 1."""

    @abstractmethod
    def state(self) -> dict[str, torch.Tensor]: ...

    @property
    def lr_factor(self) -> float | None:
        """What the optimizer multiplies the learning rate by, if it estimates that itself."""
        return None

    def weights(self) -> dict[str, torch.Tensor]:
        """The weights to evaluate and export, which may differ from those that it trains at."""
        return self._trained

    def for_use(self) -> AbstractContextManager[None]:
        """Within this, the model's parameters hold `weights()`."""
        return nullcontext()


class FusedAdamW(Optimizer):
    def __init__(
        self, optim: Any, trained: dict[str, Any], saved: TrainedState | None, kind: Kind
    ) -> None:
        self._optim, self._trained, self._kind = optim, trained, kind
        self._groups = optim.groups({name: name for name in trained})
        self._moments, self._steps = {}, {}
        for name, parameter in trained.items():
            steps = float(saved.optimizer_steps if saved else 0)
            self._steps[name] = torch.tensor(steps, device=parameter.device)
            for key in (f"{name}.{moment}" for moment in MOMENTS):
                self._moments[key] = (
                    placed_like(parameter, torch.tensor(saved.moments[key]))
                    if saved
                    else torch.zeros_like(parameter)
                )

    def step(self, rates: LearningRates, divisor: torch.Tensor, skips: torch.Tensor) -> None:
        on_device: dict[str, Any] = {"grad_scale": divisor, "found_inf": skips}
        if not DEVICES[self._kind].skips_in_kernel:
            if not divided(list(self._trained.values()), divisor, skips):
                return
            on_device = {}
        for group, lr in zip(self._groups, rates, strict=True):
            names = [name for name in group.parameters if self._trained[name].grad is not None]
            first, second = ([local(self._moments[f"{n}.{m}"]) for n in names] for m in MOMENTS)
            adamw(
                [local(self._trained[name]) for name in names],
                [local(self._trained[name].grad) for name in names],
                first,
                second,
                [],
                [self._steps[name] for name in names],
                fused=True,
                amsgrad=False,
                beta1=self._optim.betas[0],
                beta2=self._optim.betas[1],
                lr=lr if self._kind == "cuda" else float(lr),
                weight_decay=group.weight_decay,
                eps=self._optim.eps,
                maximize=False,
                **on_device,
            )

    def state(self) -> dict[str, torch.Tensor]:
        return self._moments


def divided(parameters: list[Any], divisor: torch.Tensor, skips: torch.Tensor) -> bool:
    """Divide the gradients, and return True, unless the step is skipped."""
    if not skips:
        torch._foreach_div_([p.grad for p in parameters if p.grad is not None], float(divisor))
    return not skips
