"""Run a job cold, warm and eagerly, and work the figures out from its own metrics."""

import dataclasses
import logging
import math
import os
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from latentloom import engines
from latentloom.cache import compiled
from latentloom.job import Job
from latentloom.json_files import read_json, read_records, write_json
from latentloom.launch.attempts import run_job
from latentloom.launch.cluster import Cluster
from latentloom.launch.rank import rank_of, run_rank
from latentloom.launch.stopping import StopRequest

STARTING = 3  # updates that compile, record and fill the queue, and are not timed as steps

log = logging.getLogger(__name__)


class Timing(NamedTuple):
    job: Job
    seconds: list[float]  # of each update
    device: dict[str, Any]

    @property
    def step(self) -> float:
        return statistics.median(self.seconds[STARTING:])

    def start_beyond(self, step: float) -> float:
        return max(0, sum(self.seconds[:STARTING]) - STARTING * step)


def measure(job: Job, cluster: Cluster, steady_only: bool) -> dict[str, Any]:
    if steady_only or not job.plan.compiled:
        return _figures(_timed(job, cluster, "steady"))
    with _compiled_code_in(job.folder.path / "compiled"):
        cold = _timed(job, cluster, "cold")
        warm = _timed(_replanned(cold.job, updates=STARTING), cluster, "warm", is_rated=False)
    eager = _timed(_replanned(cold.job, compiled=False), cluster, "eager", is_rated=False)
    cost, saving = cold.start_beyond(cold.step), eager.step - cold.step
    extra = max(0, cost - eager.start_beyond(eager.step))
    return _figures(cold) | {
        "compile_cold_seconds": cost,
        "compile_warm_seconds": warm.start_beyond(cold.step),
        "eager_step_seconds": eager.step,
        "break_even_step": math.ceil(extra / saving) if saving > 0 else None,
    }


def _figures(timing: Timing) -> dict[str, Any]:
    plan, loader, device = timing.job.plan, timing.job.corpus.loader, timing.device
    images = plan.global_batch * loader.rows_per_sample / timing.step
    flops = device["flops_per_image"] and device["flops_per_image"] * images / plan.ranks
    return {
        "engine": plan.engine,
        "device": plan.hardware.name,
        "ranks": plan.ranks,
        "precision": plan.precision,
        "size": loader.size,
        "global_batch": plan.global_batch,
        "micro_batch": plan.micro_batch,
        "recomputed_share": plan.recomputed,
        "zero_stage": plan.zero_stage,
        "images_per_second": images,
        "step_seconds": timing.step,
        "peak_memory_gib": device["peak_bytes"] / 2**30,
        "matrix_tflops": device["matrix_rate"] / 1e12,
        "share_of_matrix_rate": flops and flops / device["matrix_rate"],
    }


def _replanned(job: Job, **changes: Any) -> Job:
    return dataclasses.replace(job, plan=dataclasses.replace(job.plan, **changes))


def _timed(job: Job, cluster: Cluster, name: str, is_rated: bool = True) -> Timing:
    log.info("Timing %d updates, %s.", job.plan.updates, name)
    job.folder.path.mkdir(parents=True, exist_ok=True)
    job.folder.forget_training()
    file = job.folder.path / "device.json"
    job = run_job(job, cluster, task=partial(_train_and_rate, file, is_rated))
    seconds = [record["step_time"] for record in read_records(job.folder.metrics)]
    return Timing(job, seconds, read_json(file))


def _train_and_rate(file: Path, is_rated: bool, job: Job, stop: StopRequest) -> None:
    run_rank(job, stop)
    if rank_of(job) == 0:
        meter, plan = engines.meter(job.plan.engine), job.plan
        facts: dict[str, Any] = {"peak_bytes": meter.peak_bytes(plan.hardware.device)}
        if is_rated:
            facts["matrix_rate"] = meter.matrix_rate(plan.hardware.device, plan.precision)
            facts["flops_per_image"] = meter.flops_per_image(job)
        write_json(file, facts)


@contextmanager
def _compiled_code_in(folder: Path) -> Iterator[None]:
    before = dict(os.environ)
    os.environ[compiled.VARIABLE] = str(folder)
    os.environ["TRITON_CACHE_DIR"] = str(folder / "triton")
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)
