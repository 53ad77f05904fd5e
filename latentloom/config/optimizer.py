"""The optimizer, as data that an engine can build."""

import inspect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import field
from typing import Annotated, Any, NamedTuple

from pydantic import Field

from latentloom.config.fields import NonNegative, Positive, spec
from latentloom.config.lazy import check_names, locate
from latentloom.system.errors import UserError

Beta = Annotated[float, Field(ge=0, lt=1)]


@spec
class OptimizerParams:
    """Global gradient clipping, and settings for subsets of the parameters. None disables one."""

    clip_grad_max_norm: Positive | None = None
    clip_grad_norm_type: Annotated[float, Field(ge=1, allow_inf_nan=True)] = 2.0
    weight_decay_norm: NonNegative | None = None
    weight_decay_bias: NonNegative | None = None
    text_encoder_lr: NonNegative | None = None


class Group(NamedTuple):
    parameters: list[Any]
    weight_decay: float | None  # None means the optimizer's default.
    has_text_lr: bool


@spec
class Optimizer:
    params: OptimizerParams = field(default_factory=OptimizerParams)
    lr: NonNegative = 1e-3
    weight_decay: NonNegative | None = None

    def decay_of(self, name: str) -> float | None:
        """The weight decay of the parameter called `name`."""
        *_, layer, kind = name.split(".")
        if kind == "bias" and self.params.weight_decay_bias is not None:
            return self.params.weight_decay_bias
        if "norm" in layer and self.params.weight_decay_norm is not None:
            return self.params.weight_decay_norm
        return self.weight_decay

    def groups(self, parameters: Mapping[str, Any]) -> list[Group]:
        members, has_text_lr = defaultdict(list), self.params.text_encoder_lr is not None
        for name, parameter in parameters.items():
            is_text = has_text_lr and name.startswith("text_encoder")
            members[self.decay_of(name), is_text].append(parameter)
        return [Group(group, *key) for key, group in members.items()]


@spec
class AdamW(Optimizer):
    # The defaults are OneFlow's, because this class stands in for `flow.optim.AdamW`.
    weight_decay: NonNegative = 0.0
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Positive = 1e-8
    do_bias_correction: bool = True


@spec
class ExternalOptimizerConfig(Optimizer):
    """Any other `torch.optim.Optimizer`, by its dotted name."""

    target: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def keywords(self) -> dict[str, Any]:
        decay = {} if self.weight_decay is None else {"weight_decay": self.weight_decay}
        # Configs turn tuples into lists, which some optimizers refuse for their betas.
        own = {k: tuple(v) if isinstance(v, list) else v for k, v in self.arguments.items()}
        return own | decay

    def locate(self) -> Any:
        kind = locate(self.target, "optim")
        if not (inspect.isclass(kind) and hasattr(kind, "add_param_group")):
            raise UserError(f"optim must be a LazyCall of an optimizer, not of {self.target}.")
        if hasattr(kind, "eval"):
            raise UserError(
                f"{self.target} keeps other weights for training than for use, and checkpoints "
                "would hold the wrong ones. Choose another optimizer."
            )
        check_names(kind, self.keywords, "optim")
        return kind
