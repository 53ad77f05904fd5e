"""Attention whose query, key and value come from one matrix product."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from latentloom.model.lora import Lora


def join_projections(unet: nn.Module, trained_too: bool) -> None:
    """Joining trained weights copies them in every pass, which pays only beside a cast."""
    for name, attention in list(unet.named_modules()):
        if name.endswith((".attn1", ".attn2")):
            layers: list[Any] = [attention.to_q, attention.to_k, attention.to_v]
            layers = layers[bool(attention.is_cross_attention) :]
            if {type(layer) for layer in layers} not in ({nn.Linear}, {Lora}):
                continue
            bases = [getattr(layer, "base", layer) for layer in layers]
            is_trained = bases[0].weight.requires_grad
            if bases[0].bias is None and (trained_too or not is_trained):
                attention.register_buffer("joined", None if is_trained else _joined(bases), False)
                attention.set_processor(_Processor())


def _joined(layers: list[nn.Linear]) -> torch.Tensor:
    """The layers are left with views of it."""
    whole = torch.cat([layer.weight for layer in layers])
    for layer, view in zip(layers, whole.chunk(len(layers)), strict=True):
        layer.weight.data = view
    return whole


class _Processor:
    def __call__(
        self,
        attn: Any,
        x: torch.Tensor,
        encoder_hidden_states: Any = None,
        attention_mask: Any = None,
    ) -> Any:
        if attn.is_cross_attention:
            parts = attn.to_q(x), *_project(attn, [attn.to_k, attn.to_v], encoder_hidden_states)
        else:
            parts = _project(attn, [attn.to_q, attn.to_k, attn.to_v], x)
        query, key, value = (part.unflatten(-1, (attn.heads, -1)).transpose(1, 2) for part in parts)
        mixed = functional.scaled_dot_product_attention(query, key, value)
        return attn.to_out[0](mixed.transpose(1, 2).flatten(2))


def _project(attn: Any, layers: list[Any], x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    weight = torch.cat([layer.weight for layer in layers]) if attn.joined is None else attn.joined
    y = functional.linear(x, weight)
    if isinstance(layers[0], Lora):
        down = torch.cat([layer.lora_A.weight for layer in layers])
        up = torch.block_diag(*(layer.lora_B.weight for layer in layers))
        y = y + functional.linear(functional.linear(x, down) * layers[0].scale, up)
    return y.chunk(len(layers), dim=-1)
