"""Generate pictures from a model, with a LoRA if given."""

import argparse
from functools import partial
from pathlib import Path

from latentloom.inference.saving import save_pictures
from latentloom.launch.processes import run_alone
from latentloom.pretrained.base_model import BaseModel


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a diffusers folder, a name on the hub, or @demo")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--adapter", help="a LoRA file, or a folder that holds one")
    add("--scale", type=float, default=1.0, help="the adapter's strength (default 1)")
    add("--prompt", required=True)
    add("--negative-prompt", default="")
    add("--num", type=int, default=1, help="how many pictures (default 1)")
    add(
        "--seed",
        type=int,
        default=0,
        help="the first picture's seed; the next count up (default 0)",
    )
    add("--steps", type=int, default=50, help="denoising steps (default 50)")
    add("--guidance", type=float, default=7.5, help="classifier-free guidance (default 7.5)")
    add("--size", type=int, help="in pixels (default: the model's own)")
    add("--out", type=Path, required=True, help="the folder for the PNG files")


def run(arguments: argparse.Namespace) -> None:
    options = dict(vars(arguments))
    out = options.pop("out")
    # Any download happens here, where its progress bar can be seen.
    base = BaseModel.find(options.pop("model"), options.pop("revision"))
    out.mkdir(parents=True, exist_ok=True)
    run_alone(partial(save_pictures, out, str(base.folder), **options))
