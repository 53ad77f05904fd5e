"""Train from a config, and export the result."""

import argparse
import dataclasses
import logging
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from latentloom import console, demo, engines, shipped
from latentloom.atomic import write_text
from latentloom.cli import summary
from latentloom.config.files import as_yaml, edit, load_config, resolve
from latentloom.config.settings import check
from latentloom.config.shorthand import Shorthand
from latentloom.data.datasets import DreamBoothDataset
from latentloom.engines.interface import Hardware
from latentloom.errors import UserError
from latentloom.export import Export
from latentloom.inference.saving import top_up
from latentloom.job import Job
from latentloom.launch.attempts import run_job
from latentloom.launch.cluster import Cluster, refuse_outer_launcher
from latentloom.launch.processes import run_alone, run_together
from latentloom.launch.rank import validate_rank
from latentloom.plan import with_less_memory
from latentloom.preflight import check_layers, prepare, with_absolute_paths, with_start
from latentloom.runs import identity
from latentloom.runs.checkpoint import Checkpoint
from latentloom.runs.space import check_space

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    recipes = ", ".join(shipped.RECIPE_FILES)
    add(
        "words",
        nargs="*",
        metavar="CONFIG [key=value]",
        help=f"a .py file, a run's config.yaml or a recipe ({recipes}), then any overrides",
    )
    add("--config-file", help=argparse.SUPPRESS)  # how LiBai's scripts name CONFIG
    add(
        "--model",
        help="a diffusers folder, a single file or a name on the hub; sets the tokenizer too",
    )
    add("--data", help="a folder, shards, a URL or a dataset on the hub")
    add("--prompt", help="the prompt of the subject's pictures")
    add("--class-data", help="the folder of class images, for prior preservation")
    add("--class-prompt", help="the prompt of the class images")
    add("--size", type=int, help="the resolution to train at, in pixels")
    add("--buckets", type=int, help="train on at most this many shapes, not on squares")
    add("--skip-bad", action="store_true", help="leave out broken or uncaptioned pictures")
    add("--sample-prompt", action="append", help="draw this as the run goes; may be repeated")
    add("--out", help="the run's folder")
    add("--demo", action="store_true", help="use the built-in miniature model and its pictures")
    add("--nproc", type=int, default=1, help="ranks on this machine: one a GPU, else on the CPU")
    add("--engine", choices=("auto", "oneflow", "torch"), default="auto")
    add("--launcher", choices=("local",), default="local", help="who starts the ranks")
    add("--dry-run", action="store_true", help="check config and data, print the plan, and stop")
    add("--fast-dev-run", action="store_true", help="train for 20 updates, logging each")
    add("--eval-only", action="store_true", help="print the validation loss, and train nothing")
    add("--max-restarts", type=int, default=0, metavar="N", help="resume after up to N crashes")
    add(
        "--allow-change",
        action="append",
        default=[],
        metavar="KEY",
        help="resume although this has changed; may be repeated, or be 'all'",
    )
    add("--trust-config", action="store_true", help="let a YAML config run any Python code")
    earlier = parser.add_mutually_exclusive_group().add_argument
    earlier(
        "--resume", action="store_true", help="continue from the folder's last checkpoint, if any"
    )
    earlier("--overwrite", action="store_true", help="replace the run that the folder holds")


def run(arguments: argparse.Namespace) -> None:
    _check_flags(arguments)
    refuse_outer_launcher()
    engine = engines.choose(arguments.engine)
    resolved = _resolved_config(arguments)
    check(resolved)  # A mistyped key should not wait for a framework to load.
    with console.silenced():
        hardware = engines.probe(engine)
    cluster = Cluster.from_environment(arguments.nproc, hardware)
    prepared = partial(_prepared, resolved, engine, hardware, cluster)
    started = partial(with_start, resume=arguments.resume, allowed=arguments.allow_change)
    job, is_first_node = prepared(), cluster.node_rank == 0
    if arguments.dry_run:
        summary.show_plan(started(job))
        log.info("The config and the data are in order. Nothing was loaded or trained.")
        return
    if arguments.eval_only:
        _validate(job, cluster)
        return
    if not arguments.resume:
        job = started(job)  # before the folder is made, which a mistake should not leave behind

    with job.folder.locked() if is_first_node else nullcontext():
        if arguments.resume:
            job = started(job)
        elif is_first_node:
            _check_nothing_is_lost(job, arguments.overwrite)
        summary.show_plan(job)
        job.base.download()
        check_layers(job)
        if is_first_node:
            job.folder.tidy()
            check_space(job)
        if _draw_class_images(job):
            job = started(prepared())
        if is_first_node:
            job = _open_folder(job, resolved)
        if job.first_update == job.plan.updates:
            log.info("This run has already made its %d updates.", job.first_update)
        run_job(job, cluster, arguments.max_restarts)
        if is_first_node and (checkpoint := job.folder.latest()):
            Export(checkpoint).write(job.folder.export, job.base)
            summary.show_result(job)


def _check_flags(arguments: argparse.Namespace) -> None:
    if arguments.eval_only and arguments.overwrite:
        raise UserError("--eval-only changes nothing in the run's folder. Leave --overwrite out.")
    if arguments.allow_change and not arguments.resume:
        raise UserError("--allow-change applies to a resumed run. Add --resume, or leave it out.")
    if arguments.max_restarts < 0:
        raise UserError(f"--max-restarts must be at least 0, not {arguments.max_restarts}.")


def _prepared(resolved: dict[str, Any], engine: str, hardware: Hardware, cluster: Cluster) -> Job:
    job = prepare(resolved, engine, hardware, cluster.ranks)
    if cluster.nodes > 1:  # One machine's retry would leave the others behind.
        if job.settings.train.train_micro_batch_size == "auto":
            raise UserError(
                "Several machines cannot agree on a micro batch of auto. Give a number."
            )
        while leaner := with_less_memory(job.plan, job.settings.train):
            job = dataclasses.replace(job, plan=leaner[0])
    return job


def _validate(job: Job, cluster: Cluster) -> None:
    if checkpoint := job.folder.latest():
        identity.check_method(checkpoint, job.identity, "Use the run's config.yaml")
        job = dataclasses.replace(job, first_weights=checkpoint)
    else:
        job = with_start(job, resume=False)
    job.base.download()
    log.info("Evaluating %s.", job.first_weights.folder if job.first_weights else "the base model")
    job = dataclasses.replace(job, plan=dataclasses.replace(job.plan, compiled=False))
    with tempfile.TemporaryDirectory() as logs:
        run_together(partial(validate_rank, job), cluster.environments(), Path(logs).joinpath)


def _open_folder(job: Job, resolved: dict[str, Any]) -> Job:
    folder, checkpoint = job.folder, job.resume_from
    if checkpoint is None:
        folder.forget_training()
    elif checkpoint.updates < job.plan.updates:
        job = dataclasses.replace(job, resume_from=Checkpoint.open(folder.reopen(checkpoint)))
    write_text(folder.config, as_yaml(resolved))
    folder.note(*summary.plan_lines(job), *(f"Skipped: {line}" for line in job.corpus.skipped))
    return job


def _resolved_config(arguments: argparse.Namespace) -> dict[str, Any]:
    overrides = list(arguments.words)
    source = arguments.config_file
    if source is None:
        source = next((word for word in overrides if "=" not in word or Path(word).is_file()), None)
        if source is None:
            raise UserError(f"Name a config file or a recipe: {', '.join(shipped.RECIPE_FILES)}.")
        overrides.remove(source)
    config = load_config(source, trust=arguments.trust_config)
    if arguments.demo:
        # Which demo suits a config can depend on its overrides, and they also have the last word.
        edit(config, overrides)
        demo.apply(config)
    flags = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Shorthand)}
    Shorthand(**flags).apply(config)
    edit(config, overrides)
    if arguments.eval_only:
        config.train.evaluation.enabled = True
    if arguments.fast_dev_run:
        config.train.update(train_iter=20, train_epoch=0, log_period=1)
    return dict(with_absolute_paths(resolve(config)))


def _check_nothing_is_lost(job: Job, overwrite: bool) -> None:
    folder = job.folder
    if folder.holds_results and not overwrite:
        raise UserError(
            f"{folder.path} already holds a run. Pass --resume to continue it, "
            "--overwrite to replace it, or --out with another folder."
        )
    if job.first_weights and job.first_weights.folder.parent == folder.path:
        raise UserError("train.load_weight is a checkpoint that this run would delete. Pass --out.")


def _draw_class_images(job: Job) -> bool:
    """Whether any were missing."""
    lacking = [part for part in job.corpus.parts if part.missing_class_images]
    for part in lacking:
        if isinstance(dataset := part.dataset, DreamBoothDataset):
            log.info("Drawing %d class images with the base model.", part.missing_class_images)
            task = partial(
                top_up,
                Path(str(dataset.class_data_root)),
                dataset.num_class_images or 0,
                prompt=str(dataset.class_prompt),
                **job.base.as_arguments(),
                size=dataset.size,
                **demo.sampling_for(job.base.name),
            )
            run_alone(task)
    return bool(lacking)
