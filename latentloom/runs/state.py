"""What an engine hands to a checkpoint, and gets back from it."""

from collections.abc import Mapping
from dataclasses import dataclass

from latentloom.weights.files import Array

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class TrainedState:
    """All that training changes, under published names, whatever the engine."""

    weights: Mapping[str, Array]
    moments: Mapping[str, Array]  # "<weight's name>.<one of MOMENTS>", or another optimizer's own
    ema: Mapping[str, Array] | None
    optimizer_steps: int  # the steps that were not skipped
    loss_scale: dict[str, float] | None  # "scale", and "good_steps" since it last changed
