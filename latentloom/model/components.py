"""Build a UNet, VAE or text encoder from its config and a mapping of arrays."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import diffusers
import numpy as np
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from torch import nn
from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

from latentloom.adapters.patch import PatchedWeights, WeightPatch
from latentloom.families.clip_tokenizer import TokenizerFiles
from latentloom.families.pretrained import PretrainedModel
from latentloom.families.stable_diffusion.names import published_name
from latentloom.model.tokens import add_rows, text_model
from latentloom.system.errors import UserError, listing
from latentloom.weights.files import Array

_CLASSES: dict[str, Any] = {
    "unet": UNet2DConditionModel,
    "vae": AutoencoderKL,
    "text_encoder": CLIPTextModel,
    "text_encoder_2": CLIPTextModelWithProjection,
}


def load_components(base: PretrainedModel, patch: WeightPatch) -> dict[str, Any]:
    return {component: load_component(base, component, patch) for component in base.components}


def load_component(base: PretrainedModel, component: str, patch: WeightPatch | None = None) -> Any:
    """Frozen, in fp32, on the CPU, with `patch` merged in."""
    config, patch = base.config(component), patch or WeightPatch()
    if component == "text_encoder_2":
        # The published config's wrong id makes transformers pool at the highest: a new token's.
        config["eos_token_id"] = TokenizerFiles(base.folder_of("tokenizer_2")).end_of_text
    module = empty_component(component, config)
    if component in base.text_encoders:
        text = text_model(module)
        text.encoder.layers = text.encoder.layers[: base.text_layers(component)]
        if base.is_xl and component == "text_encoder":
            text.final_layer_norm = nn.Identity()
    weights = PatchedWeights(component, base.weights(component), patch)
    fill(parameters_of(module, component), weights, weights.base.path)
    if component in base.text_encoders and patch.tokens:
        add_rows(module, np.concatenate([rows[component] for rows in patch.tokens.values()]))
    for parameter in module.parameters():
        parameter.requires_grad = False
    return module.eval()


def scheduler_class(base: PretrainedModel) -> Any:
    if not hasattr(diffusers, name := base.index["scheduler"][1]):
        raise UserError(
            f"{base.name} generates with {name}, which diffusers {diffusers.__version__} lacks."
        )
    return getattr(diffusers, name)


def empty_component(component: str, config: dict[str, Any]) -> Any:
    with _without_random_weights():
        if component in ("unet", "vae"):
            return _CLASSES[component].from_config(config)
        return _CLASSES[component](CLIPTextConfig(**config | {"torch_dtype": None, "dtype": None}))


def parameters_of(module: Any, component: str) -> dict[str, Any]:
    return {published_name(component, name): p for name, p in module.named_parameters()}


def replace_layers(
    module: Any, component: str, wanted: Mapping[str, Any], wrap: Callable[[str, Any], Any]
) -> None:
    """Put `wrap(name, layer)` in the place of each layer whose qualified name is `wanted`."""
    layers: dict[str, Any] = dict(module.named_modules())
    for path, layer in layers.items():
        if (name := f"{component}.{published_name(component, path)}") in wanted:
            parent, _, child = path.rpartition(".")
            setattr(layers[parent], child, wrap(name, layer))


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
