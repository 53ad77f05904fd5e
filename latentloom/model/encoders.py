"""What the VAE and the text encoder contribute to the loss, in a graph or for the cache."""

from typing import Any

import torch

from latentloom.model.parts import load_part
from latentloom.pretrained.base_model import BaseModel
from latentloom.weights.files import Array


def load_encoder(base: BaseModel, part: str) -> Any:
    module = load_part(base, part)
    if part == "vae":
        del module.decoder, module.post_quant_conv
    return module


def posterior(vae: Any, pixels: torch.Tensor) -> torch.Tensor:
    """The mean's channels, then the standard deviation's."""
    mean, log_variance = vae.quant_conv(vae.encoder(pixels)).float().chunk(2, dim=1)
    return torch.cat([mean, (log_variance.clamp(-30, 20) / 2).exp()], dim=1)


def embedding(text_encoder: Any, tokens: torch.Tensor) -> Any:
    """[rows, chunks, length] to [rows, chunks, length, width]. No chunk sees another."""
    hidden = text_encoder(tokens.flatten(0, 1), return_dict=False)[0]
    return hidden.reshape(*tokens.shape, hidden.shape[-1])


class FrozenEncoders:
    """Encodes single pictures and captions in fp32. Each part is loaded when first needed."""

    def __init__(self, base: BaseModel, device: str) -> None:
        self._base, self._device = base, device
        self._modules: dict[str, Any] = {}

    def __call__(self, part: str, array: Array) -> Array:
        if part not in self._modules:
            self._modules[part] = load_encoder(self._base, part).to(self._device)
        encode = posterior if part == "vae" else embedding
        with torch.no_grad():
            result = encode(self._modules[part], torch.tensor(array[None], device=self._device))
        return result[0].cpu().numpy()
