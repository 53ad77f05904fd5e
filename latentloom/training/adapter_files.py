"""Write the adapter as it is now to the run's `adapters` folder, ready for the image UIs."""

import logging
from collections.abc import Mapping
from pathlib import Path

from latentloom.adapters.methods.interface import AdapterMethod
from latentloom.adapters.writing import write_for_kohya
from latentloom.export.metadata import kohya_metadata
from latentloom.runs.job import Job
from latentloom.runs.outputs import ADAPTER_FILE, STEPS_MARK
from latentloom.system.console import short_path
from latentloom.system.errors import UserError
from latentloom.weights.files import Array

log = logging.getLogger(__name__)


def check(job: Job) -> AdapterMethod:
    method = job.method
    if not (isinstance(method, AdapterMethod) and method.suits_uis(type(job.base))):
        raise UserError(
            f"train.adapter_files writes kohya's format, which cannot hold this run's result "
            f"({method.title}). Set train.adapter_files.enabled=False."
        )
    job.base.kohya_names([])  # This refuses a family that has no such format.
    return method


def is_due(job: Job, steps: int) -> bool:
    settings = job.settings.train.adapter_files
    return settings.enabled and steps > 0 and job.timeline.is_due(settings, steps)


def path_after(job: Job, steps: int) -> Path:
    timeline = job.timeline
    epoch = timeline.whole_epochs_after(steps)
    when = f"epoch{epoch:03d}" if timeline.ends_epoch(steps) else f"step{steps:07d}"
    return job.folder.adapters / f"{job.adapter_name}-{when}.safetensors"


def write(job: Job, weights: Mapping[str, Array], steps: int) -> None:
    method, file = check(job), path_after(job, steps)
    (adapter,) = method.patch(weights, "The run").adapters
    metadata = kohya_metadata(job.identity, steps, method, job.base, file)
    dtype = job.settings.train.adapter_files.dtype
    with ADAPTER_FILE.replacing(file, "Move it away, and resume") as draft:
        write_for_kohya(draft, adapter, job.base, metadata | {STEPS_MARK: str(steps)}, dtype)
    log.info("Adapter after %d steps: %s", steps, short_path(file))
