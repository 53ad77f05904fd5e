"""A model and images that need no download."""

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


def write_model(components: Mapping[str, Config], folder: Path) -> None:
    """With random weights, and the built-in model's vocabulary. It loads a framework."""
    meter, index = engines.meter(engines.choose()), read_json(shipped.DEMO_MODEL / layout.INDEX)
    index["scheduler"] = ["diffusers", _SCHEDULER["_class_name"]]
    if "text_encoder_2" in components:
        index["text_encoder_2"] = ["transformers", "CLIPTextModelWithProjection"]
        index |= {"_class_name": "StableDiffusionXLPipeline", "tokenizer_2": index["tokenizer"]}
    for component, config in {**components, "scheduler": _SCHEDULER}.items():
        (folder / component).mkdir(parents=True)
        write_json(folder / component / layout.config_name(component), config)
    for component, config in components.items():
        shapes = meter.shapes(component, config)
        arrays = ahead(lambda item: random_weight(*item, seed=0), shapes.items(), workers=4)
        file = folder / component / layout.weight_file_name(component, ".safetensors")
        write_weights(file, dict(zip(shapes, arrays, strict=True)))
    for tokenizer in filter(index.get, ("tokenizer", "tokenizer_2")):
        shutil.copytree(shipped.DEMO_MODEL / "tokenizer", folder / tokenizer)
    write_json(folder / layout.INDEX, index)


def write_images(folder: Path, count: int, size: int) -> None:
    """As files, so that they are encoded before the first step, like a user's."""
    folder.mkdir()
    source = Synthetic(count, size)
    for index in range(count):
        (folder / f"{index}.bmp").write_bytes(source.read(index).image)
