"""A run from its config to its export. The command line and Python both start runs here."""

import dataclasses
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import DictConfig

from latentloom import engines
from latentloom.config.files import as_yaml, resolve
from latentloom.config.settings import check
from latentloom.export import Export
from latentloom.launch import memory, summary
from latentloom.launch.attempts import run_job
from latentloom.launch.class_images import generate_class_images
from latentloom.launch.cluster import Cluster, is_one_of_several_ranks
from latentloom.launch.consistency import check_consistency
from latentloom.launch.failures import ChildFailed
from latentloom.launch.launcher import Launcher
from latentloom.launch.options import RunOptions
from latentloom.launch.peers import Peers
from latentloom.launch.ray.launcher import RayLauncher
from latentloom.runs import identity, outputs, safety
from latentloom.runs.capabilities import ENGINES
from latentloom.runs.checkpoint import Checkpoint
from latentloom.runs.job import Job
from latentloom.runs.progress import FAILED
from latentloom.runs.space import check_space
from latentloom.system import console
from latentloom.system.devices import Hardware
from latentloom.system.errors import UserError
from latentloom.training.preflight import prepare, with_absolute_paths, with_start
from latentloom.training.rank import validate_rank

log = logging.getLogger(__name__)


def train(config: DictConfig, options: RunOptions) -> Job | None:
    """Train and export. Returns the job on the machine that exported it, and None on the others."""
    with _connected(config, options) as start:
        job = _train(start, options)
    return job if start.launcher.is_first and job.folder.export.exists() else None


def dry_run(config: DictConfig, options: RunOptions, is_validation: bool = False) -> None:
    """Make all of `train`'s checks that need no download, and write nothing."""
    with _connected(config, options, is_dry_run=True) as start:
        job, is_first = start.job(), start.launcher.is_first
    if is_first:
        safety.check_owner(job.folder)
    with job.folder.locked() if is_first and job.folder.lock.exists() else nullcontext():
        job = with_start(job, options.resume, options.allow_change)
        if keeps_folder := is_first and not is_validation:
            safety.check_nothing_is_lost(job, options.resume, options.overwrite)
        savings, forecast = memory.planned(job, is_dry_run=True) if keeps_folder else ({}, [])
        summary.show_plan(job.replanned(**savings), forecast)
        if keeps_folder and job.base.revision is None:
            check_space(job)
    log.info("The config and the data are in order. Nothing was loaded or trained.")


def validate(config: DictConfig, options: RunOptions) -> None:
    """Print the validation loss of the run's last checkpoint, or else of the base model."""
    with _connected(config, options) as start:
        launcher = start.launcher
        job = check_consistency(start.job(), launcher.peers, {})
        if checkpoint := launcher.follow(job, job.folder.latest() if launcher.is_first else None):
            identity.check_method(checkpoint, job.identity, "Use the run's config.yaml")
            job = dataclasses.replace(job, first_weights=checkpoint)
        else:
            job = with_start(job, resume=False)
        job.base.download()
        weights = job.first_weights.folder if job.first_weights else "the base model"
        log.info("Evaluating %s.", weights)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as logs:
            launcher.run(partial(validate_rank, job.replanned(compiled=False)), Path(logs).joinpath)
        launcher.finish(job)


class _Start(NamedTuple):
    """A launcher that is connected to the other machines, and the inputs to build its job."""

    launcher: Launcher
    resolved: dict[str, Any]
    engine: str
    hardware: Hardware

    def job(self) -> Job:
        return prepare(self.resolved, self.engine, self.hardware, self.launcher.cluster.ranks)


@contextmanager
def _connected(
    config: DictConfig, options: RunOptions, is_dry_run: bool = False
) -> Iterator[_Start]:
    engine = engines.choose(options.engine)
    resolved = dict(with_absolute_paths(resolve(config)))
    check(resolved)  # Report a mistyped key without waiting for a framework to load.
    cluster = Cluster.from_environment(_ranks_here(options, engine))
    if options.ray and cluster.launchers > 1:
        raise UserError("With --launcher ray, run one command, without NODE or torchrun.")
    with nullcontext(Peers()) if is_dry_run else Peers.connect(cluster) as peers:
        launcher = Launcher(cluster, peers, options.max_restarts or 0)
        if options.ray:
            launcher = RayLauncher(cluster, options.ray, options.max_restarts)
        hardware = _with_vram(launcher.probe(engine, options.device), engine, options, is_dry_run)
        yield _Start(launcher, resolved, engine, hardware)


def _with_vram(found: Hardware, engine: str, options: RunOptions, is_dry_run: bool) -> Hardware:
    """A dry run may ask about a GPU that is not there."""
    if options.vram is None:
        return found
    if not ENGINES[engine].plans_memory:
        raise UserError(f"The {engine} engine does not support --vram. Use --engine torch.")
    size = int(options.vram * 2**30)
    if found.device != "cuda" and options.device != "cpu":
        if not is_dry_run:
            raise UserError("--vram needs an NVIDIA GPU. To plan for one, add --dry-run.")
        return Hardware("cuda", f"a GPU with {options.vram:g} GB", 1, has_bf16=True, memory=size)
    # Cards have a little less than their nominal size.
    if not is_dry_run and found.memory and size > found.memory + 2**30:
        raise UserError(f"--vram is {options.vram:g}, and the {found.name} has less. Lower it.")
    return dataclasses.replace(
        found, memory=size if is_dry_run else min(size, found.memory or size)
    )


def _ranks_here(options: RunOptions, engine: str) -> int:
    if options.nproc is not None:
        return options.nproc
    if is_one_of_several_ranks():  # torchrun has counted the GPUs already.
        return 1
    with console.silenced():
        return engines.probe(engine, options.device).gpus or 1


def _train(start: _Start, options: RunOptions) -> Job:
    """The first launcher owns the run's folder and picks the checkpoint. The others follow it."""
    launcher, is_first = start.launcher, start.launcher.is_first
    resume = options.resume and is_first
    started = partial(with_start, resume=resume, allowed=options.allow_change)
    job = start.job()
    if not resume:
        # Do this before creating the run's folder, so that an error leaves no folder behind.
        job = started(job)
    if is_first:
        safety.check_owner(job.folder)

    with job.folder.locked() if is_first else nullcontext():
        if resume:
            job = started(job)
        savings: dict[str, Any] = {}
        if is_first:
            safety.check_nothing_is_lost(job, resume, options.overwrite)
            savings, forecast = memory.planned(job)
            summary.show_plan(job.replanned(**savings), forecast)
        job.base.download()
        job.method.check(job.base)
        if is_first:
            job.folder.tidy()
            check_space(job)
        if generate_class_images(job, launcher.peers):
            job = started(start.job())
        job = job.replanned(**launcher.peers.exchange(savings)[0])
        job = check_consistency(job, launcher.peers, {"--max-restarts": launcher.max_restarts})
        if is_first:
            job = _open_folder(job, start.resolved)
        if job.first_step == job.plan.steps:
            log.info("This run has already made its %d steps.", job.first_step)
        try:
            run_job(job, launcher)
        except (UserError, ChildFailed) as failure:
            if is_first:
                with suppress(OSError):  # The cause may be a full disk.
                    job.folder.note(f"{FAILED}{failure}")
            raise
        if is_first and (checkpoint := job.folder.latest()):
            Export(checkpoint).write(job.folder.export, job.base)
            summary.show_result(job, checkpoint.steps)
        launcher.finish(job)
    return job


def _open_folder(job: Job, resolved: dict[str, Any]) -> Job:
    folder, checkpoint = job.folder, job.resume_from
    if checkpoint is None:
        folder.forget_training()
    elif checkpoint.steps < job.plan.steps:
        job = dataclasses.replace(job, resume_from=Checkpoint.open(folder.reopen(checkpoint)))
    # What came from the data or the model is written out, for `evaluate`, `compare` and `report`.
    filled = {x: getattr(job.settings.train.samples, x) for x in ("steps", "guidance", "reference")}
    resolved["train"]["samples"] |= {"prompts": list(job.sample_prompts), **filled}
    with outputs.CONFIG.replacing(folder.config, "Move it away") as draft:
        draft.write_bytes(as_yaml(resolved).encode())
    folder.note(
        *summary.plan_lines(job),
        *(f"Skipped: {line}" for line in job.corpus.skipped),
        *(f"Passed over: {line}" for line in job.corpus.passed_over),
    )
    return job
