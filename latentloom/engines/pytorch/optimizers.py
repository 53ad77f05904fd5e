"""Fused AdamW, and a wrapper for other optimizers. Both divide gradients and can skip a step."""

import json
from typing import Any

import numpy as np
import torch
from torch.optim.adamw import adamw

from latentloom.engines.pytorch.sharding import local, placed_like
from latentloom.runs.state import MOMENTS, TrainedState
from latentloom.system.devices import DEVICES, Kind
from latentloom.system.errors import UserError

LearningRates = tuple[torch.Tensor, torch.Tensor]  # the main learning rate, and the text encoder's
# Holds an external optimizer's `state_dict`, with its tensors replaced by names.
OUTLINE = "outline.json"


class FusedAdamW:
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
            if not _divided(list(self._trained.values()), divisor, skips):
                return
            on_device = {}
        for group in self._groups:
            names = [name for name in group.parameters if self._trained[name].grad is not None]
            first, second = ([local(self._moments[f"{n}.{m}"]) for n in names] for m in MOMENTS)
            lr = rates[group.has_text_lr]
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


class ExternalOptimizer:
    """An optimizer whose step runs in Python, so the host waits for the device once per step."""

    def __init__(self, optim: Any, trained: dict[str, Any], saved: TrainedState | None) -> None:
        self._parameters, self._groups = list(trained.values()), optim.groups(trained)
        groups = [
            {"params": parameters} | ({} if decay is None else {"weight_decay": decay})
            for parameters, decay, _ in self._groups
        ]
        try:
            self._optimizer = optim.locate()(groups, lr=optim.lr, **optim.keywords)
        except (TypeError, ValueError) as error:
            raise UserError(f"optim: {optim.target} refuses its arguments: {error}") from None
        if saved:
            outline = json.loads(saved.moments[OUTLINE].tobytes())
            self._optimizer.load_state_dict(_filled(outline, saved))

    def step(self, rates: LearningRates, divisor: torch.Tensor, skips: torch.Tensor) -> None:
        if _divided(self._parameters, divisor, skips):
            for own, group in zip(self._optimizer.param_groups, self._groups, strict=True):
                own["lr"] = float(rates[group.has_text_lr])
            self._optimizer.step()

    def state(self) -> dict[str, torch.Tensor]:
        tensors: dict[str, torch.Tensor] = {}
        outline = json.dumps(_outlined(self._optimizer.state_dict(), "", tensors))
        return tensors | {OUTLINE: torch.tensor(np.frombuffer(outline.encode(), np.uint8))}


def _divided(parameters: list[Any], divisor: torch.Tensor, skips: torch.Tensor) -> bool:
    if not skips:
        torch._foreach_div_([p.grad for p in parameters if p.grad is not None], float(divisor))
    return not skips


def _outlined(node: Any, name: str, tensors: dict[str, torch.Tensor]) -> Any:
    """Convert to JSON that distinguishes tuples from lists, and numeric keys from strings."""
    if isinstance(node, torch.Tensor):
        tensors[name] = node
        return {"tensor": name}
    if isinstance(node, dict):
        return {"dict": [[k, _outlined(v, f"{name}/{k}", tensors)] for k, v in node.items()]}
    if isinstance(node, list | tuple):
        items = [_outlined(item, f"{name}/{n}", tensors) for n, item in enumerate(node)]
        return {"tuple" if isinstance(node, tuple) else "list": items}
    if node is None or isinstance(node, str | int | float):
        return node
    raise UserError(f"The optimizer's state holds a {type(node).__name__}, which cannot be saved.")


def _filled(outline: Any, saved: TrainedState) -> Any:
    if not isinstance(outline, dict):
        return outline
    ((kind, content),) = outline.items()
    if kind == "tensor":
        return torch.tensor(saved.moments[content])
    if kind == "dict":
        return {key: _filled(item, saved) for key, item in content}
    return (tuple if kind == "tuple" else list)(_filled(item, saved) for item in content)
