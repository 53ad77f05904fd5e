"""Generate pictures from a model, with any adapters and embeddings."""

import argparse
import dataclasses
from functools import partial
from pathlib import Path

from latentloom.inference.saving import save_pictures
from latentloom.launch.processes import run_alone
from latentloom.pretrained.base_model import BaseModel
from latentloom.pretrained.usage import Usage


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", required=True, help="a diffusers folder, a single file, a hub name or @demo")
    add("--revision", help="a branch, tag or commit on the hub")
    add("--base-config", help="for a single file: a diffusers model of its architecture")
    add("--prediction-type", choices=("epsilon", "v_prediction"), help="default: the model's own")
    add("--zero-terminal-snr", action="store_true", help="for a model that was trained with it")
    add("--clip-skip", type=int, metavar="N", help="read the Nth text layer from the end")
    add(
        "--adapter",
        action="append",
        help="an adapter or embedding, as a file or folder; repeatable",
    )
    add("--scale", type=float, action="append", help="one strength, or one for each (default 1)")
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
    usage = Usage(**{field.name: options[field.name] for field in dataclasses.fields(Usage)})
    base = BaseModel.find(options["model"], options.pop("revision"), usage)
    options |= base.as_arguments() | {"scale": arguments.scale or 1.0}
    out.mkdir(parents=True, exist_ok=True)
    run_alone(partial(save_pictures, out, **options))
