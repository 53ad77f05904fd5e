"""A model and pictures that need no download."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from latentloom import engines
from latentloom.adapters.start import random_weight
from latentloom.benchmark.architectures import Config
from latentloom.data.prefetch import ahead
from latentloom.data.sources.synthetic import Synthetic
from latentloom.families import layout
from latentloom.system import shipped
from latentloom.system.json_files import read_json, write_json
from latentloom.weights.files import write_weights

_SCHEDULER = {
    "_class_name": "DDIMScheduler",
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "clip_sample": False,
    "steps_offset": 1,
}


def write_model(parts: Mapping[str, Config], folder: Path) -> None:
    """With random weights, and the built-in model's vocabulary. It loads a framework."""
    meter, index = engines.meter(engines.choose()), read_json(shipped.DEMO_MODEL / layout.INDEX)
    index["scheduler"] = ["diffusers", _SCHEDULER["_class_name"]]
    if "text_encoder_2" in parts:
        index["text_encoder_2"] = ["transformers", "CLIPTextModelWithProjection"]
        index |= {"_class_name": "StableDiffusionXLPipeline", "tokenizer_2": index["tokenizer"]}
    for part, config in {**parts, "scheduler": _SCHEDULER}.items():
        (folder / part).mkdir(parents=True)
        write_json(folder / part / layout.config_name(part), config)
    for part, config in parts.items():
        shapes = meter.shapes(part, config)
        arrays = ahead(lambda item: random_weight(*item, seed=0), shapes.items(), workers=4)
        file = folder / part / layout.weight_file_name(part, ".safetensors")
        write_weights(file, dict(zip(shapes, arrays, strict=True)))
    for tokenizer in filter(index.get, ("tokenizer", "tokenizer_2")):
        shutil.copytree(shipped.DEMO_MODEL / "tokenizer", folder / tokenizer)
    write_json(folder / layout.INDEX, index)


def write_pictures(folder: Path, count: int, size: int) -> None:
    """As files, so that they are encoded before the first update, like a user's."""
    folder.mkdir()
    source = Synthetic(count, size)
    for index in range(count):
        (folder / f"{index}.bmp").write_bytes(source.read(index).image)
