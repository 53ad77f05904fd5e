"""Attention with fused query, key and value projections, in the fastest layout for its kernel."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from latentloom.model.families.clip import text_model
from latentloom.model.lora import LoraLayer


def tune_attention(unet: nn.Module, on_cpu: bool) -> None:
    for name, attention in list(unet.named_modules()):
        if name.endswith((".attn1", ".attn2")):
            layers = _on_one_input(attention)
            bases = [getattr(layer, "base", layer) for layer in layers]
            is_plain = {type(layer) for layer in layers} in ({nn.Linear}, {LoraLayer})
            is_plain = is_plain and type(bases[0]) is nn.Linear
            # Fusing trained weights copies them in every pass. That pays off only if they have to
            # be cast as well.
            joins = is_plain and bases[0].bias is None
            if joins and not bases[0].weight.requires_grad:
                attention.register_buffer("joined", _joined(bases), False)
            else:
                joins, attention.joined = joins and not on_cpu, None
            attention.set_processor(_Processor(joins, on_cpu))


def never_mask_text(encoder: Any) -> None:
    """Never pass an attention mask to CLIP, whose attention is causal without one.

    transformers 5.17 passes a mask only while a CUDA graph is being recorded. The compiled layers
    would then have to compile again.
    """
    if encoder.config._attn_implementation == "sdpa":
        text_model(encoder).encoder.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"attention_mask": None}), with_kwargs=True
        )


def _on_one_input(attention: Any) -> list[Any]:
    return [attention.to_q, attention.to_k, attention.to_v][bool(attention.is_cross_attention) :]


def _joined(layers: list[nn.Linear]) -> torch.Tensor:
    """Concatenate the layers' weights, and replace each weight with a view of the result."""
    whole = torch.cat([layer.weight for layer in layers])
    for layer, view in zip(layers, whole.chunk(len(layers)), strict=True):
        layer.weight.data = view
    return whole


class _Processor:
    def __init__(self, joins: bool, on_cpu: bool) -> None:
        self._joins, self._on_cpu = joins, on_cpu

    def __call__(
        self,
        attn: Any,
        x: torch.Tensor,
        encoder_hidden_states: Any = None,
        attention_mask: Any = None,
    ) -> Any:
        layers = _on_one_input(attn)
        source = encoder_hidden_states if attn.is_cross_attention else x
        parts = [attn.to_q(x)] if attn.is_cross_attention else []
        parts += _project(attn, layers, source) if self._joins else [f(source) for f in layers]
        heads = [part.unflatten(-1, (attn.heads, -1)).transpose(1, 2) for part in parts]
        if self._on_cpu and not attn.is_cross_attention:
            # The CPU kernel reads each head many times, and is faster if the head is contiguous.
            apart = (head.contiguous().flatten(0, 1).unsqueeze(1) for head in heads)
            mixed = functional.scaled_dot_product_attention(*apart).view(heads[0].shape)
        else:
            mixed = functional.scaled_dot_product_attention(*heads)
        return attn.to_out[0](mixed.transpose(1, 2).flatten(2))


def _project(attn: Any, layers: list[Any], x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    weight = torch.cat([layer.weight for layer in layers]) if attn.joined is None else attn.joined
    y = functional.linear(x, weight)
    if isinstance(layers[0], LoraLayer):
        down = torch.cat([layer.lora_A.weight for layer in layers])
        up = torch.block_diag(*(layer.lora_B.weight for layer in layers))
        low_rank = functional.linear(x, down) * layers[0].scale
        if layers[0].slot.factors is not None:
            low_rank = low_rank * torch.cat([layer.slot.factors for layer in layers])
        y = y + functional.linear(low_rank, up)
    return y.chunk(len(layers), dim=-1)
