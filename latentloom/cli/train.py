"""Train from a config, and export the result."""

import argparse
import dataclasses
import logging
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from latentloom import console, engines
from latentloom.cli import config_flags, device_flag, ray_flags, summary
from latentloom.config.files import as_yaml, resolve
from latentloom.config.settings import check
from latentloom.errors import UserError
from latentloom.export import Export
from latentloom.job import Job
from latentloom.launch.agreement import agree
from latentloom.launch.attempts import run_job
from latentloom.launch.class_images import draw_class_images
from latentloom.launch.cluster import Cluster, is_one_of_several_ranks
from latentloom.launch.launcher import Launcher
from latentloom.launch.peers import Peers
from latentloom.launch.rank import validate_rank
from latentloom.launch.ray.launcher import RESTARTS, RayLauncher
from latentloom.preflight import check_layers, prepare, with_absolute_paths, with_start
from latentloom.runs import fitted, identity, outputs, safety
from latentloom.runs.checkpoint import Checkpoint
from latentloom.runs.space import check_space

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    config_flags.configure(parser)
    add = parser.add_argument
    add(
        "--nproc",
        type=count_or_auto,
        default=1,
        help="ranks on this machine, or auto for one on each GPU; or Ray's workers in all",
    )
    add("--engine", choices=("auto", "oneflow", "torch"), default="auto")
    device_flag.configure(parser)
    ray_flags.configure(parser)
    add("--dry-run", action="store_true", help="check config and data, print the plan, and stop")
    add("--fast-dev-run", action="store_true", help="train for 20 updates, logging each")
    add("--eval-only", action="store_true", help="print the validation loss, and train nothing")
    add(
        "--max-restarts",
        type=int,
        metavar="N",
        help=f"resume after up to N crashes (default 0, or {RESTARTS} on Ray)",
    )
    add(
        "--allow-change",
        action="append",
        default=[],
        metavar="KEY",
        help="resume although this has changed; may be repeated, or be 'all'",
    )
    earlier = parser.add_mutually_exclusive_group().add_argument
    earlier(
        "--resume", action="store_true", help="continue from the folder's last checkpoint, if any"
    )
    earlier("--overwrite", action="store_true", help="replace the run that the folder holds")


def count_or_auto(text: str) -> int | None:
    return None if text == "auto" else int(text)


def run(arguments: argparse.Namespace) -> None:
    _check_flags(arguments)
    engine = engines.choose(arguments.engine)
    cluster = Cluster.from_environment(_ranks_here(arguments, engine))
    ray = ray_flags.choice_of(arguments, engine)
    if ray and cluster.launchers > 1:
        raise UserError("With --launcher ray, run one command, without NODE or torchrun.")
    resolved = _resolved_config(arguments)
    check(resolved)  # A mistyped key should not wait for a framework to load.
    with nullcontext(Peers()) if arguments.dry_run else Peers.meet(cluster) as peers:
        launcher = Launcher(cluster, peers, arguments.max_restarts or 0)
        if ray:
            launcher = RayLauncher(cluster, ray, arguments.max_restarts)
        hardware = launcher.probe(engine, arguments.device)
        prepared = partial(prepare, resolved, engine, hardware, cluster.ranks)
        if arguments.dry_run:
            _rehearse(prepared(), launcher, arguments)
        elif arguments.eval_only:
            _validate(prepared(), launcher)
        else:
            _train(prepared, launcher, resolved, arguments)


def _ranks_here(arguments: argparse.Namespace, engine: str) -> int:
    if arguments.nproc is not None:
        return int(arguments.nproc)
    if arguments.launcher == "ray":
        raise UserError("--nproc auto counts this machine's GPUs. For Ray, give a number.")
    if is_one_of_several_ranks():  # torchrun has counted already.
        return 1
    with console.silenced():
        return engines.probe(engine, arguments.device).gpus or 1


def _rehearse(job: Job, launcher: Launcher, arguments: argparse.Namespace) -> None:
    """All of `_train`'s checks that need no download, with nothing written."""
    if launcher.is_first:
        safety.check_owner(job.folder)
    with job.folder.locked() if launcher.is_first and job.folder.lock.exists() else nullcontext():
        job = with_start(job, arguments.resume, arguments.allow_change)
        if keeps_folder := launcher.is_first and not arguments.eval_only:
            safety.check_nothing_is_lost(job, arguments.resume, arguments.overwrite)
        summary.show_plan(job)
        if keeps_folder and job.base.revision is None:
            check_space(job)
    log.info("The config and the data are in order. Nothing was loaded or trained.")


def _train(
    prepared: Callable[[], Job],
    launcher: Launcher,
    resolved: dict[str, Any],
    arguments: argparse.Namespace,
) -> None:
    """The first launcher keeps the folder and decides where the run starts. The others follow."""
    is_first = launcher.is_first
    resume = arguments.resume and is_first
    started = partial(with_start, resume=resume, allowed=arguments.allow_change)
    job = prepared()
    if not resume:
        job = started(job)  # before the folder is made, which a mistake should not leave behind
    if is_first:
        safety.check_owner(job.folder)

    with job.folder.locked() if is_first else nullcontext():
        if resume:
            job = started(job)
        if is_first:
            safety.check_nothing_is_lost(job, resume, arguments.overwrite)
            summary.show_plan(job)
        job.base.download()
        check_layers(job)
        if is_first:
            job.folder.tidy()
            check_space(job)
        if draw_class_images(job, launcher.peers):
            job = started(prepared())
        job = job.replanned(**launcher.peers.exchange(fitted.recall(job))[0])
        job = agree(job, launcher.peers, {"--max-restarts": launcher.max_restarts})
        if is_first:
            job = _open_folder(job, resolved)
        if job.first_update == job.plan.updates:
            log.info("This run has already made its %d updates.", job.first_update)
        run_job(job, launcher)
        if is_first and (checkpoint := job.folder.latest()):
            Export(checkpoint).write(job.folder.export, job.base)
            summary.show_result(job)
        launcher.finish(job)


def _check_flags(arguments: argparse.Namespace) -> None:
    if arguments.eval_only and arguments.overwrite:
        raise UserError("--eval-only changes nothing in the run's folder. Leave --overwrite out.")
    if arguments.eval_only and arguments.launcher == "ray":
        raise UserError("--eval-only does not run on Ray. Leave --launcher out.")
    if arguments.allow_change and not arguments.resume:
        raise UserError("--allow-change applies to a resumed run. Add --resume, or leave it out.")
    if (arguments.max_restarts or 0) < 0:
        raise UserError(f"--max-restarts must be at least 0, not {arguments.max_restarts}.")


def _validate(job: Job, launcher: Launcher) -> None:
    job = agree(job, launcher.peers, {})
    if checkpoint := launcher.follow(job, job.folder.latest() if launcher.is_first else None):
        identity.check_method(checkpoint, job.identity, "Use the run's config.yaml")
        job = dataclasses.replace(job, first_weights=checkpoint)
    else:
        job = with_start(job, resume=False)
    job.base.download()
    log.info("Evaluating %s.", job.first_weights.folder if job.first_weights else "the base model")
    with tempfile.TemporaryDirectory() as logs:
        launcher.run(partial(validate_rank, job.replanned(compiled=False)), Path(logs).joinpath)
    launcher.finish(job)


def _open_folder(job: Job, resolved: dict[str, Any]) -> Job:
    folder, checkpoint = job.folder, job.resume_from
    if checkpoint is None:
        folder.forget_training()
    elif checkpoint.updates < job.plan.updates:
        job = dataclasses.replace(job, resume_from=Checkpoint.open(folder.reopen(checkpoint)))
    with outputs.CONFIG.replacing(folder.config, "Move it away") as draft:
        draft.write_text(as_yaml(resolved), encoding="utf-8")
    folder.note(
        *summary.plan_lines(job),
        *(f"Skipped: {line}" for line in job.corpus.skipped),
        *(f"Passed over: {line}" for line in job.corpus.passed_over),
    )
    return job


def _resolved_config(arguments: argparse.Namespace) -> dict[str, Any]:
    config = config_flags.config_of(arguments)
    if arguments.eval_only:
        config.train.evaluation.enabled = True
    if arguments.fast_dev_run:
        config.train.update(train_iter=20, train_epoch=0, log_period=1)
    return dict(with_absolute_paths(resolve(config)))
