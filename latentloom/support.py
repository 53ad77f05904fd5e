"""What each engine can do. The table in docs/engines.md is checked against this one."""

from collections.abc import Callable
from typing import NamedTuple

from latentloom.config.settings import Settings
from latentloom.errors import UserError


class Limit(NamedTuple):
    setting: str
    engines: tuple[str, ...]  # those that honour it
    is_set: Callable[[Settings], bool]


def _own_decay(settings: Settings, decay: float | None) -> bool:
    return decay not in (None, 0, settings.optim.weight_decay)


LIMITS = (
    Limit(
        "train.amp.dtype=bf16",
        ("torch",),
        lambda s: s.train.amp.enabled and s.train.amp.dtype == "bf16",
    ),
    # An nn.Graph clips each parameter group alone, and a group has one decay rate or none.
    Limit(
        "optim.params.weight_decay_norm other than 0 or optim.weight_decay",
        ("torch",),
        lambda s: _own_decay(s, s.optim.params.weight_decay_norm),
    ),
    Limit(
        "optim.params.weight_decay_bias other than 0 or optim.weight_decay",
        ("torch",),
        lambda s: _own_decay(s, s.optim.params.weight_decay_bias),
    ),
    Limit(
        "train.train_micro_batch_size=auto",
        ("torch",),
        lambda s: s.train.train_micro_batch_size == "auto",
    ),
    Limit("optim.do_bias_correction=False", ("oneflow",), lambda s: not s.optim.do_bias_correction),
    Limit("train.evaluation.enabled=True", (), lambda s: s.train.evaluation.enabled),
    Limit(
        "train.dist.tensor_parallel_size above 1",
        (),
        lambda s: s.train.dist.tensor_parallel_size > 1,
    ),
    Limit(
        "train.dist.pipeline_parallel_size above 1",
        (),
        lambda s: s.train.dist.pipeline_parallel_size > 1,
    ),
    Limit("graph.auto_parallel.enabled=True", (), lambda s: s.graph.auto_parallel.enabled),
)


def enforce(settings: Settings, engine: str) -> None:
    for limit in LIMITS:
        if engine not in limit.engines and limit.is_set(settings):
            other = f", or use --engine {limit.engines[0]}" if limit.engines else ""
            raise UserError(
                f"The {engine} engine does not support {limit.setting}. Change it{other}."
            )
