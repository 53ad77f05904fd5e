"""The optimiser, as data that either engine can build."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import field
from typing import Annotated, Any

from pydantic import Field

from latentloom.config.fields import NonNegative, Positive, spec

Beta = Annotated[float, Field(ge=0, lt=1)]


@spec
class OptimizerParams:
    """One global gradient clip, and decay rates for norms and biases. None leaves each out."""

    clip_grad_max_norm: Positive | None = None
    clip_grad_norm_type: Annotated[float, Field(ge=1, allow_inf_nan=True)] = 2.0
    weight_decay_norm: NonNegative | None = None
    weight_decay_bias: NonNegative | None = None


@spec
class AdamW:
    params: OptimizerParams = field(default_factory=OptimizerParams)
    # The defaults are OneFlow's, because this class stands in for `flow.optim.AdamW`.
    lr: NonNegative = 1e-3
    weight_decay: NonNegative = 0.0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Positive = 1e-8
    do_bias_correction: bool = True

    def decay_of(self, name: str) -> float:
        """The weight decay of the parameter called `name`."""
        *_, layer, kind = name.split(".")
        if kind == "bias" and self.params.weight_decay_bias is not None:
            return self.params.weight_decay_bias
        if "norm" in layer and self.params.weight_decay_norm is not None:
            return self.params.weight_decay_norm
        return self.weight_decay

    def groups(self, parameters: Mapping[str, Any]) -> list[dict[str, Any]]:
        """Named parameters as an optimiser's groups, one for each decay rate."""
        by_decay = defaultdict(list)
        for name, parameter in parameters.items():
            by_decay[self.decay_of(name)].append(parameter)
        return [{"params": group, "weight_decay": decay} for decay, group in by_decay.items()]
