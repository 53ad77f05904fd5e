"""CLIP's text encoders, under both stacks' releases of transformers."""

from typing import Any

import torch


def text_model(encoder: Any) -> Any:
    """transformers 5 has dropped this level from an encoder without a projection."""
    return getattr(encoder, "text_model", encoder)


def penultimate_and_pooled(encoder: Any, ids: torch.Tensor) -> tuple[Any, Any]:
    """`output_hidden_states` would put hooks inside each layer, which cannot be compiled."""
    last, inputs = text_model(encoder).encoder.layers[-1], []
    with last.register_forward_pre_hook(lambda _, args: inputs.append(args[0]), prepend=True):
        pooled = encoder(ids).text_embeds
    return inputs[0], pooled
