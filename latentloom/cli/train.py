"""Train from a config, and export the result."""

import argparse

from omegaconf import DictConfig

from latentloom import engines
from latentloom.cli import config_flags, device_flag, ray_flags
from latentloom.cli.next_steps import show_next_steps
from latentloom.launch import lifecycle
from latentloom.launch.options import RunOptions
from latentloom.launch.ray.launcher import RESTARTS
from latentloom.runs.capabilities import ENGINES
from latentloom.system.errors import UserError


def configure(parser: argparse.ArgumentParser) -> None:
    config_flags.configure(parser)
    add = parser.add_argument
    add(
        "--nproc",
        type=count_or_auto,
        default=1,
        help="ranks on this machine, or auto for one on each GPU; or Ray's workers in all",
    )
    add("--engine", choices=("auto", *ENGINES), default="auto")
    device_flag.configure(parser)
    ray_flags.configure(parser)
    add("--dry-run", action="store_true", help="check config and data, print the plan, and stop")
    add(
        "--vram",
        type=float,
        metavar="GB",
        help="plan for a GPU of this size, and use no more; with --dry-run, none has to be there",
    )
    add("--fast-dev-run", action="store_true", help="train for 20 steps, logging each")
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
    options = RunOptions(
        engine=(engine := engines.choose(arguments.engine)),
        device=arguments.device,
        nproc=arguments.nproc,
        ray=ray_flags.choice_of(arguments, engine),
        resume=arguments.resume,
        overwrite=arguments.overwrite,
        allow_change=arguments.allow_change,
        max_restarts=arguments.max_restarts,
        vram=arguments.vram,
    )
    config = _config(arguments)
    if arguments.dry_run:
        lifecycle.dry_run(config, options, is_validation=arguments.eval_only)
    elif arguments.eval_only:
        lifecycle.validate(config, options)
    elif job := lifecycle.train(config, options):
        show_next_steps(job)


def _check_flags(arguments: argparse.Namespace) -> None:
    if arguments.eval_only and arguments.overwrite:
        raise UserError("--eval-only changes nothing in the run's folder. Leave --overwrite out.")
    if arguments.eval_only and arguments.launcher == "ray":
        raise UserError("--eval-only does not run on Ray. Leave --launcher out.")


def _config(arguments: argparse.Namespace) -> DictConfig:
    config = config_flags.config_of(arguments)
    if arguments.eval_only:
        config.train.evaluation.enabled = True
    if arguments.fast_dev_run:
        config.train.update(train_iter=20, train_epoch=0, log_period=1)
    return config
