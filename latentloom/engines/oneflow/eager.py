"""The training step without a graph, for debugging."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import oneflow as flow
from oneflow.utils.checkpoint import checkpoint

from latentloom.data.batches import Batch
from latentloom.engines.interface import Outcome
from latentloom.engines.oneflow.base import OneFlowEngine, adamw_of
from latentloom.engines.oneflow.placement import Placement
from latentloom.runs.job import Job
from latentloom.runs.state import MOMENTS, TrainedState


class EagerEngine(OneFlowEngine):
    def __init__(self, job: Job, model: Any, placement: Placement) -> None:
        super().__init__(job, model, placement)
        self._accumulation = job.plan.accumulation
        optim, self._rates = adamw_of(job), job.learning_rates()
        groups = optim.groups(self._trained)
        self._clip = optim.params
        self._optimizer = flow.optim.AdamW(
            [{"params": group.parameters, "weight_decay": group.weight_decay} for group in groups],
            betas=optim.betas,
            eps=optim.eps,
            do_bias_correction=optim.do_bias_correction,
        )
        for block in model.costliest_blocks(job.plan.checkpointed_share):
            block.forward = _recomputed(block.forward, placement)
        self._restore(self._saved)

    def _step(self, batch: Batch) -> Outcome:
        total = 0.0
        for piece in batch.split(self._accumulation):
            tensors = piece.map(self._placement.rows)
            with self._placement.scope():
                loss = self._model(*tensors) / self._accumulation
            loss.backward()
            total += float(self._placement.gathered(loss))
        # With an infinite limit, this computes the gradient norm and clips nothing.
        limit = self._clip.clip_grad_max_norm or math.inf
        norm = flow.nn.utils.clip_grad_norm_(
            self._trained.values(), limit, self._clip.clip_grad_norm_type
        )
        norm = float(self._placement.gathered(norm))
        applied = math.isfinite(total + norm)
        if applied:
            for group in self._optimizer.param_groups:
                group["lr"] = float(self._rates[self._optimizer_steps])
            self._optimizer.step()
            self._optimizer_steps += 1
        self._optimizer.zero_grad(set_to_none=True)
        return Outcome(total, applied, norm)

    def _moment(self, name: str, moment: str) -> Any:
        return self._optimizer._state[self._trained[name]][moment]

    def _restore(self, state: TrainedState | None) -> None:
        """Create Adam's state. A new run needs this too, as its first steps may be skipped."""
        adam = self._optimizer._state
        adam["step"] = self._optimizer_steps
        for name, parameter in self._trained.items():
            for moment in MOMENTS:
                key = f"{name}.{moment}"
                array = state.moments[key] if state else np.zeros(parameter.shape, np.float32)
                adam[parameter][moment] = self._placement.whole(array)


def _recomputed(forward: Callable[..., Any], placement: Placement) -> Callable[..., Any]:
    def in_scope(*args: Any, **kwargs: Any) -> Any:
        with placement.scope():  # The backward pass runs outside the step's scope.
            return forward(*args, **kwargs)

    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(partial(in_scope, **kwargs), *args)

    return recomputed
