"""Write a run's last checkpoint for diffusers or onediff."""

import argparse
import logging
from pathlib import Path

from latentloom.errors import UserError
from latentloom.export import FORMATS, export
from latentloom.pretrained.base_model import BaseModel
from latentloom.runs.checkpoint import STATE, Checkpoint
from latentloom.runs.folder import RunFolder

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("run", type=Path, metavar="RUN_DIR", help="a run's folder, or one checkpoint in it")
    add("--format", choices=list(FORMATS), default="diffusers")
    add("--merge", action="store_true", help="fold the LoRA into its base, giving a whole pipeline")
    add("--ema", action="store_true", help="export the averaged weights")
    add("--model", help="where the base model is now, if it has moved since training")
    add("--out", type=Path, required=True, help="a new or empty folder")


def run(arguments: argparse.Namespace) -> None:
    folder, out = arguments.run, arguments.out.resolve()
    checkpoint = (
        Checkpoint.open(folder) if (folder / STATE).exists() else RunFolder(folder).latest()
    )
    if checkpoint is None:
        raise UserError(f"{folder} holds no checkpoint. Give the folder that train wrote to.")
    if out.is_file() or any(out.glob("*")):
        raise UserError(f"{arguments.out} already exists. Pass --out a new or empty folder.")
    base = BaseModel.find(arguments.model) if arguments.model else None
    export(checkpoint, out, arguments.format, arguments.merge, base, arguments.ema)
    log.info("Wrote %s, from %s.", arguments.out, checkpoint.folder)
