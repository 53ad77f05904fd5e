"""Start a job's ranks, and start them again after a crash or with a smaller micro batch."""

import dataclasses
import logging
from functools import partial

from latentloom.errors import UserError
from latentloom.job import Job
from latentloom.launch.cluster import Cluster
from latentloom.launch.processes import ChildFailed, ChildKilled, ChildOutOfMemory, run_together
from latentloom.launch.rank import run_rank
from latentloom.launch.stopping import Stopped
from latentloom.plan import with_smaller_micro_batch

log = logging.getLogger(__name__)


def run_job(job: Job, cluster: Cluster, max_restarts: int) -> None:
    restarts = 0
    while job.first_update < job.plan.updates:
        if cluster.node_rank == 0:
            job.folder.tidy()
        compiling = ", then compiling it in the first update" if job.plan.compiled else ""
        log.info("Loading the model%s.", compiling)
        try:
            run_together(partial(run_rank, job), cluster.environments(), job.folder.framework_log)
            return
        except Stopped as stop:
            raise Stopped(stop.number, _farewell(job)) from None
        except ChildFailed as failure:
            job.folder.note(str(failure))
            lacked_memory = isinstance(failure, ChildOutOfMemory | ChildKilled)
            is_auto = job.settings.train.train_micro_batch_size == "auto"
            if lacked_memory and is_auto and job.plan.micro_batch > 1:
                job = dataclasses.replace(job, plan=with_smaller_micro_batch(job.plan))
                sizes = f"{job.plan.micro_batch} x accumulation {job.plan.accumulation}"
                _say(job, f"Out of memory. Trying micro batch {sizes}.")
            elif isinstance(failure, ChildOutOfMemory):  # It would only happen again.
                raise UserError(f"{failure}\n{_memory_advice(job)}") from None
            elif restarts < max_restarts:
                restarts += 1
                _say(job, f"{failure.summary}. Restart {restarts} of {max_restarts}.")
            elif lacked_memory:
                raise ChildFailed(failure.summary, f"\n{_memory_advice(job)}") from None
            else:
                raise
        job = dataclasses.replace(job, resume_from=job.folder.latest())


def _say(job: Job, line: str) -> None:
    log.warning("%s", line)
    job.folder.note(line)


def _farewell(job: Job) -> str:
    if checkpoint := job.folder.latest(warn=False):
        saved = f"{checkpoint.updates} of {job.plan.updates} updates saved in {checkpoint.folder}"
        return f"Stopped, with {saved}. To continue, run the same command with --resume."
    return "Stopped before the first checkpoint."


def _memory_advice(job: Job) -> str:
    """Those remedies that the run does not use yet, the ones that keep its result first."""
    plan, train = job.plan, job.settings.train
    smaller = "auto" if plan.engine == "torch" else with_smaller_micro_batch(plan).micro_batch
    batch = (
        f"train.train_micro_batch_size={smaller} train.global_batch_size={plan.global_batch} "
        "train.num_accumulation_steps=None"
    )
    on_gpu = plan.hardware.device != "cpu"
    remedies = {
        batch: plan.micro_batch > 1,
        "train.activation_checkpoint.enabled=True": not train.activation_checkpoint.enabled,
        "train.cache.enabled=True": not train.cache.enabled,
        "train.ema.on_cpu=True": on_gpu and train.ema.enabled and not train.ema.on_cpu,
        "train.zero_optimization.enabled=True train.zero_optimization.stage=3": (
            plan.ranks > 1 and plan.zero_stage < 3
        ),
        "train.amp.enabled=True": on_gpu and plan.precision == "fp32",
        "model.train_text_encoder=False": job.settings.model.train_text_encoder,
        "model.train_with_lora=True": not job.settings.model.train_with_lora,
        "a smaller --size": True,
    }
    return "To need less memory, try:" + "".join(f"\n  {r}" for r, new in remedies.items() if new)
