"""The memory savings that a run fell back to, kept so that resuming does not run out again."""

import dataclasses
from typing import Any

from latentloom.runs.job import Job
from latentloom.system.atomic import written_aside
from latentloom.system.cache_store import key_of
from latentloom.system.json_files import read_json, write_json

_PLAN_FIELDS = (
    "memory_savings",
    "cuda_graphs",
    "zero_stage",
    "micro_batch",
    "accumulation",
    "checkpointed_share",
)


def remember(job: Job) -> None:
    """Save the plan's memory savings. Called at each checkpoint, which proves that they suffice."""
    if job.plan.memory_savings:
        changes = {name: getattr(job.plan, name) for name in _PLAN_FIELDS}
        with written_aside(job.folder.memory_plan) as draft:
            write_json(draft, {"conditions": _conditions(job), "plan": changes})


def recall(job: Job) -> dict[str, Any]:
    """The saved changes to the plan, or none if anything that affects memory use has changed."""
    if not (job.resume_from and job.folder.memory_plan.is_file()):
        return {}
    match read_json(job.folder.memory_plan):
        case {"conditions": then, "plan": dict(changes)} if then == _conditions(job):
            return {name: changes[name] for name in _PLAN_FIELDS}
    return {}


def _conditions(job: Job) -> str:
    plan, train = job.plan, job.settings.train
    return key_of(
        (plan.engine, plan.hardware.name, plan.ranks, plan.precision, plan.global_batch),
        (train.train_micro_batch_size, train.num_accumulation_steps, train.ema.on_cpu),
        (train.activation_checkpoint, train.zero_optimization, train.cache.enabled),
        dataclasses.replace(job.settings.graph, debug=-1),
        list(map(str, job.corpus.shapes)),
    )
