"""The arguments that name and edit a config, for the commands that take one."""

import argparse
import dataclasses
from pathlib import Path

from omegaconf import DictConfig

from latentloom import demo
from latentloom.config.files import edit, load_config
from latentloom.config.presets import OPTIMIZERS, SCHEDULES
from latentloom.config.shorthand import Shorthand
from latentloom.system import shipped
from latentloom.system.errors import UserError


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
    add("--prompt", help="one prompt for all of the subject's images, in place of their captions")
    add("--trigger", help="a word to put in front of every caption")
    add(
        "--references",
        help="to train an edit: a folder with the image before it, for each of --data",
    )
    add("--class-data", help="the folder of class images, for prior preservation")
    add("--class-prompt", help="the prompt of the class images")
    add("--epochs", type=float, help="how many times to go through the images")
    add("--steps", type=int, help="how many steps to train for, in place of --epochs")
    add("--lr", type=float, help="the learning rate")
    add("--rank", type=int, help="the rank of the LoRA")
    add("--batch", type=int, help="the images in each step, over all ranks, without class images")
    add("--optimizer", metavar="NAME", help=f"one of {', '.join(OPTIMIZERS)}")
    add("--lr-scheduler", metavar="NAME", help=f"one of {', '.join(SCHEDULES)}")
    add("--size", type=int, help="the resolution to train at, in pixels")
    add("--buckets", type=int, help="train on at most this many shapes, not on squares")
    add("--skip-bad", action="store_true", help="leave out broken or uncaptioned images")
    add(
        "--sample-prompt",
        action="append",
        help="generate samples from this prompt during the run; may be repeated",
    )
    add("--out", help="the run's folder")
    add("--demo", action="store_true", help="use the built-in miniature model and its images")
    add("--trust-config", action="store_true", help="let a YAML config run any Python code")


def config_of(arguments: argparse.Namespace) -> DictConfig:
    overrides = list(arguments.words)
    source = arguments.config_file
    if source is None:
        source = next((word for word in overrides if "=" not in word or Path(word).is_file()), None)
        if source is None:
            raise UserError(f"Name a config file or a recipe: {', '.join(shipped.RECIPE_FILES)}.")
        overrides.remove(source)
    config = load_config(source, trust=arguments.trust_config)
    if arguments.demo:
        # Apply the overrides twice: they can decide which demo fits, and they must also win.
        edit(config, overrides)
        demo.apply(config)
    flags = {field.name: getattr(arguments, field.name) for field in dataclasses.fields(Shorthand)}
    Shorthand(**flags).apply(config)
    edit(config, overrides)
    return config
