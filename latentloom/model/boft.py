"""Orthogonal fine-tuning by butterfly factors (Liu et al., 2023), with PEFT's math.

A layer computes s * (x R W') + b. R is a product of factors, each made of small orthogonal blocks.
All layers' blocks go through one Cayley transform, and their factors are multiplied out in one
batch, into blocks only as wide as the butterfly reaches. Each layer then needs only one
block-diagonal product.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from latentloom.config.model import StableDiffusion
from latentloom.weights.files import Shape


class Slot:
    """What `Rotations` hands a layer for one pass. It is not a module, so no graph wraps it."""

    turn: torch.Tensor  # R - I, as [blocks, span, span]
    gain: torch.Tensor


class BoftLinear(nn.Module):
    def __init__(self, base: nn.Linear, slot: Slot) -> None:
        super().__init__()
        self.base, self.slot = base, slot

    def forward(self, x: torch.Tensor) -> Any:
        turn = self.slot.turn
        blocks = x.reshape(-1, turn.shape[0], turn.shape[1]).transpose(0, 1)
        # Adding x (R - I) preserves a small rotation that half precision would round away in R.
        x = x + torch.bmm(blocks, turn).transpose(0, 1).reshape(x.shape)
        # A quantized layer multiplies by itself, so that no unpacked weight is kept.
        own = getattr(self.base, "product", None)
        y = own(x) if own else nn.functional.linear(x, self.base.weight)
        scaled = y * self.slot.gain
        return (scaled if self.base.bias is None else scaled + self.base.bias).to(y.dtype)


class Rotations(nn.Module):
    """Holds every layer's BOFT parameters. Calling this module fills the layers' slots."""

    def __init__(self, layers: Mapping[str, Shape], method: StableDiffusion) -> None:
        super().__init__()
        self.slots = {name: Slot() for name in layers}
        self.names: dict[str, str] = {}  # from each parameter's name here to its checkpoint name
        for number, (name, (outputs, inputs)) in enumerate(layers.items()):
            size = method.block_size(inputs)
            blocks = torch.zeros(method.factors, inputs // size, size, size)
            for role, start in (("boft_R", blocks), ("boft_s", torch.ones(outputs, 1))):
                self.register_parameter(f"{role}{number}", nn.Parameter(start))
                self.names[f"{role}{number}"] = f"{name}.{role}"

    def forward(self, kept: torch.Tensor | None = None) -> None:
        """`kept` is [factors, all layers' blocks], with 0 for a block that is dropped."""
        by_size, start = defaultdict(list), 0
        for number, slot in enumerate(self.slots.values()):
            slot.gain = getattr(self, f"boft_s{number}").reshape(-1)
            blocks = getattr(self, f"boft_R{number}")
            if kept is not None:
                blocks = blocks * kept[:, start : start + blocks.shape[1], None, None]
                start += blocks.shape[1]
            by_size[blocks.shape[-1]].append((slot, blocks))
        for layers in by_size.values():
            product = _multiplied(_cayley(torch.cat([blocks for _, blocks in layers], dim=1)))
            counts = [blocks.shape[1] >> (blocks.shape[0] - 1) for _, blocks in layers]
            turns = (product - _identity(product.shape[-1], product)).split(counts)
            for (slot, _), turn in zip(layers, turns, strict=True):
                slot.turn = turn


def _identity(size: int, like: torch.Tensor) -> torch.Tensor:
    """An identity matrix, built without `eye` because OneFlow's `eye` stays on one rank."""
    return torch.ones(size, size, device=like.device).triu().tril()


def _cayley(blocks: torch.Tensor) -> torch.Tensor:
    """The Cayley transform (I - Q)(I + Q)^-1 = 2 (I + Q)^-1 - I of the skew-symmetric part Q."""
    identity = _identity(blocks.shape[-1], blocks)
    matrix = identity + (blocks - blocks.transpose(-1, -2)) / 2
    # I + Q is always invertible, and checking that would make the host wait for the GPU.
    unchecked = getattr(torch.linalg, "inv_ex", None)
    inverse: torch.Tensor = unchecked(matrix)[0] if unchecked else torch.linalg.inv(matrix)
    return 2 * inverse - identity


def _multiplied(factors: torch.Tensor) -> torch.Tensor:
    """Multiply out [factors, blocks, size, size], into blocks 2^(factors - 1) times as wide."""
    count, blocks, size, _ = factors.shape
    span, groups = size << (count - 1), blocks >> (count - 1)
    if count == 1:
        return factors[0]
    product = _identity(span, factors).expand(groups, span, span)
    for level in reversed(range(count)):
        # A block of factor n takes two half blocks that lie 2^n half blocks apart.
        halves = product.reshape(groups, span, -1, 2, 1 << level, size // 2)
        spread = halves.permute(0, 2, 4, 1, 3, 5)
        turned = torch.bmm(spread.reshape(blocks, span, size), factors[level])
        product = turned.reshape(spread.shape).permute(0, 3, 1, 4, 2, 5).reshape(groups, span, span)
    return product
