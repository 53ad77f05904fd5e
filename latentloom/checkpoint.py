"""Checkpoints: what training changed and how far it got. docs/files.md has the format."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from latentloom.atomic import written_aside
from latentloom.engines.interface import TrainedState
from latentloom.errors import UserError
from latentloom.json_files import read_json, write_json
from latentloom.weights.files import WeightFile, write_weights

FORMAT = 1
STATE = "state.json"
WEIGHTS = "weights.safetensors"
MOMENTS = "optimizer.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    updates: int
    optimizer_steps: int
    loss_scale: dict[str, float] | None
    # What must not change if the run is to continue exactly, by config key. See `Job.identity`.
    run: dict[str, Any]

    @classmethod
    def open(cls, folder: Path) -> "Checkpoint":
        if not (folder / STATE).is_file():
            raise UserError(f"{folder} is not a checkpoint: it has no {STATE}.")
        state = read_json(folder / STATE)
        if (version := state.pop("format", None)) != FORMAT:
            raise UserError(
                f"{folder} has checkpoint format {version}; this release reads format {FORMAT}. "
                "Upgrade latentloom."
            )
        return cls(folder, **state)

    @property
    def weights(self) -> WeightFile:
        return WeightFile(self.folder / WEIGHTS)

    @property
    def state(self) -> TrainedState:
        moments = WeightFile(self.folder / MOMENTS)
        return TrainedState(self.weights, moments, self.optimizer_steps, self.loss_scale)


def write_checkpoint(
    folder: Path, state: TrainedState, updates: int, run: Mapping[str, Any]
) -> None:
    if not all(np.isfinite(weight).all() for weight in state.weights.values()):
        raise UserError(f"The weights are not finite after update {updates}. Lower optim.lr.")
    with written_aside(folder) as draft:
        draft.mkdir()
        write_weights(draft / WEIGHTS, state.weights)
        write_weights(draft / MOMENTS, state.moments)
        position = {"updates": updates, "optimizer_steps": state.optimizer_steps}
        write_json(
            draft / STATE,
            {"format": FORMAT, **position, "loss_scale": state.loss_scale, "run": run},
        )
