"""Run the product, and the other stack, the way that a user does."""

import json
import os
import pickle
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from latentloom import engines, load_config
from latentloom.config.files import edit, resolve
from latentloom.config.shorthand import Shorthand
from latentloom.engines.interface import Hardware
from latentloom.launch.cluster import Cluster
from latentloom.launch.processes import run_together
from latentloom.preflight import prepare

ROOT = Path(__file__).resolve().parent.parent
ENGINE = engines.choose()
# Stock diffusers and PEFT are the oracle for both engines, and live in the torch environment.
STOCK_PYTHON = sys.executable if ENGINE == "torch" else ROOT / ".venvs/torch/bin/python"
PROMPT = "a photo of sks circle"
CPU = Hardware("cpu", "CPU")


def run(*command, status=0, cwd=None, **variables):
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=os.environ | {name: str(value) for name, value in variables.items()},
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def latentloom(*arguments, **options):
    return run(sys.executable, "-m", "latentloom", *arguments, **options)


def stock(script, *arguments):
    """Run one of tests/scripts/ on current diffusers, transformers and PEFT."""
    return run(STOCK_PYTHON, ROOT / "tests/scripts" / script, *arguments)


def job_for(recipe, *overrides, hardware=CPU, ranks=1, engine=ENGINE, resume=False, **flags):
    config = load_config(recipe)
    Shorthand(**{k: v if k == "size" else str(v) for k, v in flags.items()}).apply(config)
    edit(config, overrides)
    return prepare(resolve(config), engine, hardware, ranks, resume)


def on_two_ranks(function, argument, folder):
    """Rank 0's `function(argument)`. The function must be at the top level of a test file."""
    environments = Cluster.from_environment(2, CPU).environments()
    run_together(partial(_store, function, argument, folder), environments, folder.joinpath)
    return pickle.loads((folder / "0.pickle").read_bytes())


def _store(function, argument, folder):
    (folder / f"{os.environ['RANK']}.pickle").write_bytes(pickle.dumps(function(argument)))


def metrics(folder, key="loss"):
    return [json.loads(line)[key] for line in (folder / "metrics.json").read_text().splitlines()]


def write_noise_pictures(folder, count, size=(40, 32), seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    rng = np.random.default_rng(seed)
    for index in range(count):
        blocks = rng.integers(256, size=(4, 5, 3), dtype=np.uint8)
        Image.fromarray(blocks).resize(size).save(folder / f"{index}.png")
    return folder


def read_pictures(folder):
    return np.stack([np.asarray(Image.open(file)) for file in sorted(folder.glob("*.png"))])
