"""The same update without a graph, for debugging."""

from collections.abc import Callable
from functools import partial
from typing import Any

import oneflow as flow
from oneflow.utils.checkpoint import checkpoint

from latentloom.data.batches import Batch
from latentloom.engines.interface import MOMENTS, TrainedState
from latentloom.engines.oneflow.placement import Placement
from latentloom.job import Job


class EagerEngine:
    def __init__(self, job: Job, model: Any, placement: Placement) -> None:
        self._model, self._placement, self._trained = model, placement, model.trained()
        self._accumulation = job.plan.accumulation
        optim = job.settings.optim
        self._clip = optim.params
        self._optimizer = flow.optim.AdamW(
            optim.groups(self._trained),
            betas=optim.betas,
            eps=optim.eps,
            do_bias_correction=optim.do_bias_correction,
        )
        if job.settings.train.activation_checkpoint.enabled:
            for block in model.blocks():
                block.forward = _recomputed(block.forward, placement)
        if job.resume_from:
            self._restore(job.resume_from.state)

    def update(self, batch: Batch, lr: float) -> float:
        total = 0.0
        for piece in batch.split(self._accumulation):
            tensors = [self._placement.rows(array) for array in piece]
            with self._placement.scope():
                loss = self._model(*tensors) / self._accumulation
            loss.backward()
            total += float(self._placement.gathered(loss))
        if self._clip.clip_grad_max_norm:
            flow.nn.utils.clip_grad_norm_(
                self._trained.values(),
                self._clip.clip_grad_max_norm,
                self._clip.clip_grad_norm_type,
            )
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        self._optimizer.step()
        self._optimizer.zero_grad(set_to_none=True)
        return total

    def gather(self, *numbers: int) -> list[list[int]]:
        return self._placement.gather(*numbers)

    def state(self) -> TrainedState:
        adam, gathered = self._optimizer._state, self._placement.gathered
        moments = {
            f"{name}.{moment}": gathered(adam[parameter][moment])
            for name, parameter in self._trained.items()
            for moment in MOMENTS
        }
        weights = {name: gathered(parameter) for name, parameter in self._trained.items()}
        return TrainedState(weights, moments, adam["step"], None)

    def close(self) -> None:
        flow.comm.barrier()

    def _restore(self, state: TrainedState) -> None:
        adam = self._optimizer._state
        adam["step"] = state.optimizer_steps
        for name, parameter in self._trained.items():
            for moment in MOMENTS:
                adam[parameter][moment] = self._placement.whole(state.moments[f"{name}.{moment}"])


def _recomputed(forward: Callable[..., Any], placement: Placement) -> Callable[..., Any]:
    def in_scope(*args: Any, **kwargs: Any) -> Any:
        with placement.scope():  # The backward pass runs outside the update's own.
            return forward(*args, **kwargs)

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(in_scope, **kwargs), *args)

    return recomputed
