"""The whole step as one nn.Graph: forward, backward, accumulation, clipping and AdamW."""

import re
from collections.abc import Sequence
from types import MethodType
from typing import Any

import numpy as np
import oneflow as flow
from oneflow.nn.graph import GraphModule
from oneflow.nn.optimizer.lr_scheduler import LRScheduler

from latentloom.data.batches import Batch
from latentloom.engines.interface import Outcome
from latentloom.engines.oneflow.base import OneFlowEngine, adamw_of
from latentloom.engines.oneflow.placement import Placement
from latentloom.runs.job import Job
from latentloom.runs.state import MOMENTS, TrainedState
from latentloom.system.errors import FastPathFailed, is_out_of_memory

# The names that a graph gives to the state that it adds to the model's own.
_MOMENT_SUFFIXES = dict(zip(MOMENTS, ("-m", "-v"), strict=True))
_STEP = "System-Train-TrainStep"
_LOSS_SCALE = {
    "scale": ("System-Train-DynamicLossScale-{}-LossScale", np.float32),
    "good_steps": ("System-Train-DynamicLossScale-{}-GoodStepCounter", np.int64),
}


class GraphEngine(OneFlowEngine):
    """Builds one graph for each batch shape. The graphs share the weights and optimizer state."""

    def __init__(self, job: Job, model: Any, placement: Placement) -> None:
        super().__init__(job, model, placement)
        self._variables = {
            model.stored_name(name): f"model.{name}"
            for name, parameter in model.named_parameters()
            if parameter.requires_grad
        }
        self.graphs: dict[tuple[Any, ...], Any] = {}
        # The tensors that a graph adds to the model's own. In the keys, "{}" replaces the graph's
        # name.
        self._added: dict[str, Any] = {}
        if job.plan.precision == "fp16":
            for layer in model.family.output_layers(model.denoiser, model.vae):
                _leave_half_precision_after(layer)
        if self._saved:
            self._restore(self._saved)

    def _step(self, batch: Batch) -> Outcome:
        tensors, shapes = batch.map(self._placement.rows), batch.shapes
        if shapes not in self.graphs:
            self.graphs[shapes] = self.compile(tensors)
        loss = float(self._placement.gathered(self.graphs[shapes](*tensors)).mean())
        # The loss is ready before the graph updates its step counter, so wait for the rest.
        flow._oneflow_internal.eager.Sync()
        before, self._optimizer_steps = self._optimizer_steps, self._number(_STEP)
        return Outcome(loss, self._optimizer_steps > before)

    def compile(self, tensors: Batch) -> Any:
        # Otherwise the new graph would add to the gradients of an earlier graph.
        self._model.zero_grad(set_to_none=True)
        graph = TrainStepGraph(self._job, self._model, self._placement)
        if self._added:  # A graph uses the tensors that it is given, without copying them.
            graph.load_state_dict({name.format(graph.name): x for name, x in self._added.items()})
        try:
            graph._compile(*tensors)
        except RuntimeError as error:
            if is_out_of_memory(str(error)):
                raise
            raise FastPathFailed.of("compiled", error) from error
        self._added = {
            name.replace(graph.name, "{}"): tensor
            for name, tensor in graph.state_dict().items()
            if isinstance(tensor, flow.Tensor)
        }
        return graph

    def _moment(self, name: str, moment: str) -> Any:
        return self._added[self._variables[name] + _MOMENT_SUFFIXES[moment]]

    def _loss_scale(self) -> dict[str, float] | None:
        if self._job.plan.precision != "fp16":
            return None
        return {key: self._number(name) for key, (name, _) in _LOSS_SCALE.items()}

    def _number(self, name: str) -> Any:
        return self._placement.gathered(self._added[name]).item()

    def _restore(self, state: TrainedState) -> None:
        arrays = {
            variable + suffix: state.moments[f"{name}.{moment}"]
            for name, variable in self._variables.items()
            for moment, suffix in _MOMENT_SUFFIXES.items()
        }
        arrays[_STEP] = np.array([state.optimizer_steps], np.int64)
        if state.loss_scale and self._job.plan.precision == "fp16":
            for key, (name, dtype) in _LOSS_SCALE.items():
                arrays[name] = np.array([state.loss_scale[key]], dtype)
        self._added = {name: self._placement.whole(array) for name, array in arrays.items()}


class TrainStepGraph(flow.nn.Graph):  # type: ignore[misc]
    def __init__(self, job: Job, model: Any, placement: Placement) -> None:
        super().__init__()
        plan, settings = job.plan, job.settings
        self.model = model
        self._scope = placement.scope
        optimizer = _OneGroupAdamW(model.trained(), job)
        self.add_optimizer(
            optimizer, lr_sch=_LearningRateTable(optimizer, job.learning_rates().tolist())
        )

        if plan.accumulation > 1:
            self.config.set_gradient_accumulation_steps(plan.accumulation)
        if plan.precision == "fp16":
            self.config.enable_amp(True)
            self.set_grad_scaler(flow.amp.GradScaler())
        else:  # A graph skips non-finite steps only if it has a scaler, so use one fixed at 1.
            self.set_grad_scaler(flow.amp.GradScaler(1.0, 1.0, 1.0))
        if plan.zero_stage:
            self.config.enable_zero(True, stage=plan.zero_stage)
        if blocks := set(model.costliest_blocks(plan.checkpointed_share)):
            for proxy in self.model.modules():
                if proxy.to(flow.nn.Module) in blocks:
                    proxy.to(GraphModule).activation_checkpointing = True
        if plan.hardware.device == "cuda":
            self.config.allow_fuse_add_to_output(True)
            self.config.allow_fuse_model_update_ops(True)
            self.config.allow_fuse_cast_scale(True)
        if settings.graph.debug >= 0:
            self.debug(settings.graph.debug)

    def build(self, *tensors: Any) -> Any:
        with self._scope():
            loss = self.model(*tensors)
        # The factor is 1 for a finite loss. For an infinite loss it is NaN, which makes the scaler
        # skip the step even if the gradient would have been finite.
        (loss * (loss.detach() * 0 + 1)).backward()
        return loss


def _leave_half_precision_after(layer: Any) -> None:
    """Keep the operations after `layer` in fp32.

    OneFlow's AMP is a pass over the graph, and the loss's `.float()` call leaves no trace there.
    """

    def forward(self: Any, x: Any) -> Any:
        return flow._C.amp_black_identity(type(layer).forward(self, x))

    layer.forward = MethodType(forward, layer)


class _OneGroupAdamW(flow.optim.AdamW):  # type: ignore[misc]
    """AdamW with a single parameter group, because a graph clips each group separately.

    Parameters without weight decay are excluded from it by name.
    """

    def __init__(self, trained: dict[str, Any], job: Job) -> None:
        optim = adamw_of(job)
        group: dict[str, Any] = {"params": list(trained.values())}
        if optim.params.clip_grad_max_norm:
            group["clip_grad_max_norm"] = optim.params.clip_grad_max_norm
            group["clip_grad_norm_type"] = optim.params.clip_grad_norm_type
        super().__init__(
            [group],
            lr=optim.lr,
            betas=optim.betas,
            eps=optim.eps,
            weight_decay=optim.weight_decay,
            do_bias_correction=optim.do_bias_correction,
        )
        self._undecayed = [p for name, p in trained.items() if optim.decay_of(name) == 0]

    def _generate_conf_for_graph(self, train_conf: Any, variables: Any) -> Any:
        confs = super()._generate_conf_for_graph(train_conf, variables)
        for parameter in self._undecayed:
            pattern = f"^{re.escape(variables[parameter].name)}$"
            confs[0].weight_decay_conf.excludes.pattern.append(pattern)
        return confs


class _LearningRateTable(LRScheduler):  # type: ignore[misc]
    """Expresses any learning rate schedule as a piecewise-constant one, with a piece per step."""

    def __init__(self, optimizer: Any, rates: Sequence[float]) -> None:
        self._rates = rates
        super().__init__(optimizer)

    def get_lr(self, base_lr: float, step: int) -> float:
        return self._rates[step]

    def _generate_conf_for_graph(self, conf: Any) -> None:
        conf.piecewise_constant_conf.boundaries.extend(range(len(self._rates) - 1))
        conf.piecewise_constant_conf.values.extend(self._rates)
