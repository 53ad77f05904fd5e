"""Build a UNet, VAE or text encoder from its config and a mapping of arrays."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel

from latentloom.errors import UserError, listing
from latentloom.pretrained.base_model import BaseModel
from latentloom.pretrained.layout import TRAINABLE_PARTS
from latentloom.weights.files import Array
from latentloom.weights.lora_files import Lora
from latentloom.weights.names import published_name
from latentloom.weights.parts import PartWeights


def load_parts(base: BaseModel, lora: Lora | None = None) -> dict[str, Any]:
    return {part: load_part(base, part, lora) for part in TRAINABLE_PARTS}


def load_part(base: BaseModel, part: str, lora: Lora | None = None) -> Any:
    """Frozen, in fp32, on the CPU, with `lora` merged in."""
    config, weights = base.config(part), PartWeights(part, base.weight_file(part), lora=lora)
    module: Any
    with _without_random_weights():
        if part == "text_encoder":
            module = CLIPTextModel(CLIPTextConfig(**config | {"torch_dtype": None, "dtype": None}))
        else:
            kind: Any = UNet2DConditionModel if part == "unet" else AutoencoderKL
            module = kind.from_config(config)
    parameters = {published_name(part, name): p for name, p in module.named_parameters()}
    fill(parameters, weights, weights.base.path)
    for parameter in parameters.values():
        parameter.requires_grad = False
    return module.eval()


def fill(parameters: Mapping[str, Any], weights: Mapping[str, Array], source: object) -> None:
    if missing := [name for name in parameters if name not in weights]:
        raise UserError(f"{source} lacks weights that the model needs:{listing(missing)}")
    with torch.no_grad():
        for name, parameter in parameters.items():
            array = np.ascontiguousarray(weights[name], np.float32)
            if array.shape != tuple(parameter.shape):
                raise UserError(
                    f"{source} does not fit the model: {name} is {array.shape} there, "
                    f"and {tuple(parameter.shape)} in the model."
                )
            parameter.copy_(torch.from_numpy(array))


@contextmanager
def _without_random_weights() -> Iterator[None]:
    """Drawing a billion numbers that are then overwritten takes longer than loading them."""
    layers: list[Any] = [nn.Linear, nn.Conv2d]
    originals = [layer.reset_parameters for layer in layers]
    try:
        for layer in layers:
            layer.reset_parameters = lambda self: None
        yield
    finally:
        for layer, original in zip(layers, originals, strict=True):
            layer.reset_parameters = original
