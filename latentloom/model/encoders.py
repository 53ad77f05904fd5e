"""What the VAE and the text encoders contribute to the loss, in a graph or for the cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from latentloom.families.pretrained import PretrainedModel
from latentloom.model.components import load_component
from latentloom.model.tokens import text_model
from latentloom.weights.files import Array


def load_encoder(base: PretrainedModel, component: str) -> Any:
    module = load_component(base, component)
    if component == "vae":
        del module.decoder, module.post_quant_conv
    return module


def posterior(vae: Any, pixels: torch.Tensor) -> torch.Tensor:
    """The mean's channels, then the standard deviation's."""
    mean, log_variance = vae.quant_conv(vae.encoder(pixels)).float().chunk(2, dim=1)
    return torch.cat([mean, (log_variance.clamp(-30, 20) / 2).exp()], dim=1)


def embedding(encoders: Sequence[Any], tokens: torch.Tensor) -> Any:
    """[rows, chunks, length] to [rows, chunks, length, width]. No chunk sees another.

    SDXL's tokens are its two tokenizers', end to end. Its result has both encoders' side by side,
    and one further place, which starts with the pooled vector.
    """
    ids = tokens.flatten(0, 1)
    if len(encoders) == 1:
        hidden = encoders[0](ids, return_dict=False)[0]
    else:
        first_ids, second_ids = (half.contiguous() for half in ids.chunk(2, dim=1))
        second, pooled = _penultimate_and_pooled(encoders[1], second_ids)
        hidden = torch.cat([encoders[0](first_ids)[0], second], dim=-1)
        padding = 0, hidden.shape[-1] - pooled.shape[-1]
        pooled = torch.nn.functional.pad(pooled, padding).to(hidden.dtype)
        hidden = torch.cat([hidden, pooled[:, None]], dim=1)
    return hidden.reshape(*tokens.shape[:2], *hidden.shape[1:])


def _penultimate_and_pooled(encoder: Any, ids: torch.Tensor) -> tuple[Any, Any]:
    """`output_hidden_states` would put hooks inside each layer, which cannot be compiled."""
    last, inputs = text_model(encoder).encoder.layers[-1], []
    with last.register_forward_pre_hook(lambda _, args: inputs.append(args[0]), prepend=True):
        pooled = encoder(ids).text_embeds
    return inputs[0], pooled


def conditions(text: torch.Tensor, pooled_width: int | None) -> tuple[Any, Any]:
    """From an `embedding`: what attention reads, and SDXL's pooled vector of the first chunk."""
    if pooled_width is None:
        return text.flatten(1, 2), None
    return text[:, :, :-1].flatten(1, 2), text[:, 0, -1, :pooled_width]


class FrozenEncoders:
    """Encodes single images and captions in fp32. Each part is loaded when first needed."""

    def __init__(self, base: PretrainedModel, device: str) -> None:
        self._base, self._device = base, device
        self._modules: dict[str, list[Any]] = {}

    def __call__(self, component: str, array: Array) -> Array:
        if component not in self._modules:
            names = [component] if component == "vae" else self._base.text_encoders
            self._modules[component] = [load_encoder(self._base, n).to(self._device) for n in names]
        modules, x = self._modules[component], torch.tensor(array[None], device=self._device)
        with torch.no_grad():
            result = posterior(modules[0], x) if component == "vae" else embedding(modules, x)
        return np.asarray(result[0].cpu().numpy())
