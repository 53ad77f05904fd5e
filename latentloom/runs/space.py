"""Whether the disk has room for what a run will write."""

import math
import shutil
from pathlib import Path

from latentloom.errors import UserError
from latentloom.job import Job
from latentloom.method import LORA_PROJECTIONS
from latentloom.pretrained.layout import WEIGHTED_PARTS
from latentloom.weights.files import WeightFile

_FP32 = 4


def check_space(job: Job) -> None:
    """Counts as free the checkpoints that are there, which the run will prune or replace."""
    train, plan, base = job.settings.train, job.plan, job.base
    trained = _FP32 * _trained_parameters(job)
    checkpoint = trained * (4 if train.ema.enabled else 3)
    periodic = (plan.updates - 1) // plan.save_period
    # The newest is written before the oldest is pruned.
    held = min(periodic, train.checkpointer.max_to_keep or periodic) + 1
    export = 2 * trained
    if not job.settings.model.train_with_lora:
        files = [base.weight_file(part) for part in WEIGHTED_PARTS if base.has(part)]
        export = max(trained, sum(file.stat().st_size for file in files))

    needed = held * checkpoint + export
    free = shutil.disk_usage(job.folder.path).free + sum(map(_size, job.folder.checkpoints()))
    if needed > free:
        raise UserError(
            f"The run needs {_amount(needed)} in {job.folder.path}, which has {_amount(free)}: "
            f"{held} x {_amount(checkpoint)} of checkpoints, and {_amount(export)} to export. Free "
            "some room, pass --out another disk, or lower train.checkpointer.max_to_keep."
        )


def _trained_parameters(job: Job) -> int:
    model, count = job.settings.model, 0
    for part in model.trained_parts:
        file = WeightFile(job.base.weight_file(part))
        for name, shape in file.shapes().items():
            if not model.train_with_lora:
                count += math.prod(shape) * (not name.startswith("decoder."))
            elif name.removesuffix(".weight").endswith(LORA_PROJECTIONS[part]):
                count += model.rank * sum(shape)
    return count


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.glob("*"))


def _amount(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"
