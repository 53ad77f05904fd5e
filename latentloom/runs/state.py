"""What an engine hands to a checkpoint, and gets back from it."""

from collections.abc import Mapping
from dataclasses import dataclass

from latentloom.weights.files import Array

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class TrainedState:
    """Everything that training changes, under the published weight names on every engine."""

    weights: Mapping[str, Array]
    # Keyed by "<weight's name>.<one of MOMENTS>", or by another optimizer's own state names.
    moments: Mapping[str, Array]
    ema: Mapping[str, Array] | None
    optimizer_steps: int  # the steps that were not skipped
    loss_scale: dict[str, float] | None  # "scale", and "good_steps" since the scale last changed
