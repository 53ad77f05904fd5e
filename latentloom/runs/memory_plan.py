"""The memory savings that a run uses, kept so that resuming does not have to find them again."""

import dataclasses
from typing import Any

from latentloom.runs.job import Job
from latentloom.runs.plan import Plan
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
    "offloaded_share",
    "lean_samples",
)


def changes_in(plan: Plan) -> dict[str, Any]:
    return {name: getattr(plan, name) for name in _PLAN_FIELDS}


def remember(job: Job) -> None:
    """Save the plan's memory savings. Called at each checkpoint, which proves that they suffice."""
    if job.plan.memory_savings:
        with written_aside(job.folder.memory_plan) as draft:
            found_under = {"conditions": _conditions(job), "limits": _limits(job)}
            write_json(draft, found_under | {"plan": changes_in(job.plan)})


def recall(job: Job) -> dict[str, Any]:
    """The saved changes to the plan, or none if anything that affects memory use has changed."""
    if not (job.resume_from and job.folder.memory_plan.is_file()):
        return {}
    match read_json(job.folder.memory_plan):
        case {"conditions": then, "plan": dict(changes), **rest} if then == _conditions(job):
            # A file from an earlier release has no limits, and fewer fields.
            if rest.get("limits") in (None, _limits(job)):
                return {name: changes[name] for name in _PLAN_FIELDS if name in changes}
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


def _limits(job: Job) -> str:
    train, model = job.settings.train, job.settings.model
    precisions = model.frozen_precision, model.trained_precision
    return key_of(job.plan.hardware.memory, train.offload, train.fused_backward, precisions)
