"""The frozen VAE and text encoders, as the cache uses them."""

from typing import Any

import numpy as np
import torch

from latentloom.families.pretrained import PretrainedModel
from latentloom.model.components import load_component
from latentloom.model.families.interface import family_model
from latentloom.weights.files import Array


def load_encoder(base: PretrainedModel, component: str) -> Any:
    module = load_component(base, component)
    if component == "vae":
        family_model(base).drop_decoder(module)
    return module


class FrozenEncoders:
    """Encodes single images and captions in fp32. Each component is loaded when first needed."""

    def __init__(self, base: PretrainedModel, device: str) -> None:
        self._base, self._family, self._device = base, family_model(base), device
        self._modules: dict[str, list[Any]] = {}

    def __call__(self, component: str, array: Array) -> Array:
        if component not in self._modules:
            names = [component] if component == "vae" else self._base.text_encoders
            self._modules[component] = [load_encoder(self._base, n).to(self._device) for n in names]
        modules, x = self._modules[component], torch.tensor(array[None], device=self._device)
        with torch.no_grad():
            if component == "vae":
                result = self._family.encode_images(modules[0], x)
            else:
                result = self._family.encode_text(modules, x)
        return np.asarray(result[0].cpu().numpy())
