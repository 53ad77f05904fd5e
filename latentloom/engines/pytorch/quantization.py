"""Frozen layers that hold their weight in fewer bits, and unpack it for each use.

Only the storage shrinks. The arithmetic stays in the run's precision, so activations and gradients
are never quantized. A layer keeps its `weight`, as a property, so any adapter can wrap it.
"""

import math
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

Packed = tuple[Tensor, ...]


class Format(ABC):
    """Packed tensors have integer types, so that casting a model leaves them alone."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype) -> None:
        self.shape, self.dtype = tuple(shape), dtype

    @abstractmethod
    def pack(self, weight: Tensor) -> Packed: ...

    @abstractmethod
    def unpack(self, *packed: Tensor) -> Tensor: ...


class _BFloat16(Format):
    def pack(self, weight: Tensor) -> Packed:
        return (weight.to(torch.bfloat16, copy=True).view(torch.int16),)

    def unpack(self, *packed: Tensor) -> Tensor:
        return packed[0].view(torch.bfloat16).to(self.dtype)


class _ScaledRows(Format):
    """Each row is scaled so that its largest value is the largest that `codes` can hold."""

    codes: torch.dtype

    def unpack(self, *packed: Tensor) -> Tensor:
        codes, scales = packed[0].view(self.codes), packed[1].view(torch.float32)
        return codes.to(self.dtype).mul_(scales.to(self.dtype)[:, None])


class _Int8(_ScaledRows):
    codes = torch.int8

    def pack(self, weight: Tensor) -> Packed:
        from bitsandbytes.functional import int8_vectorwise_quant

        codes, largest, _ = int8_vectorwise_quant(weight.half())
        return codes, (largest / 127).view(torch.int32)


class _Float8(_ScaledRows):
    codes = torch.float8_e4m3fn

    def pack(self, weight: Tensor) -> Packed:
        scales = weight.abs().amax(1).float().clamp(min=1e-12) / torch.finfo(self.codes).max
        return (weight / scales[:, None]).to(self.codes).view(torch.uint8), scales.view(torch.int32)


class _NormalFloat4(Format):
    """QLoRA's format (Dettmers et al., 2023), with a scale for each block of values."""

    BLOCK = 64

    def pack(self, weight: Tensor) -> Packed:
        from bitsandbytes.functional import quantize_4bit

        # On a CPU, the library unpacks wrongly if a block spans two rows. So each block is a row.
        values = functional.pad(weight.float().flatten(), (0, -weight.numel() % self.BLOCK))
        codes, state = quantize_4bit(
            values.view(-1, self.BLOCK), blocksize=self.BLOCK, quant_type="nf4"
        )
        return codes, state.absmax.view(torch.int32)

    def unpack(self, *packed: Tensor) -> Tensor:
        codes, scales = packed[0], packed[1].view(torch.float32)
        # This is the operator behind `dequantize_4bit`, which compiles as one call.
        values: Tensor = torch.ops.bitsandbytes.dequantize_4bit(
            codes, scales, self.BLOCK, "nf4", (len(scales), self.BLOCK), self.dtype
        )
        return values.view(-1)[: math.prod(self.shape)].view(self.shape)


FORMATS: dict[str, type[Format]] = {
    "bf16": _BFloat16,
    "fp8": _Float8,
    "int8": _Int8,
    "nf4": _NormalFloat4,
}


class Quantized(nn.Module):
    format: Format
    parts: tuple[str, ...]  # the names of the buffers that hold the packed weight

    @property
    def packed(self) -> Packed:
        return tuple(getattr(self, part) for part in self.parts)

    @property
    def weight(self) -> Tensor:
        return self.format.unpack(*self.packed)


class QuantizedConv2d(Quantized, nn.Conv2d):  # type: ignore[override]
    pass


class QuantizedLinear(Quantized, nn.Linear):  # type: ignore[override]
    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.bias)

    def product(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        x = x.to(self.format.dtype)
        if not (torch.is_grad_enabled() and x.requires_grad):
            return functional.linear(x, self.weight, bias)
        return _Product.apply(x, bias, self.format, *self.packed)  # type: ignore[no-untyped-call,no-any-return]


class _Product(torch.autograd.Function):
    """Unpacks the weight again for the backward pass. Autograd would keep the unpacked copy."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, format: Format, *packed: Tensor
    ) -> Tensor:
        ctx.format, ctx.others = format, (None,) * (2 + len(packed))
        ctx.save_for_backward(*packed)
        return functional.linear(x, format.unpack(*packed), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient @ ctx.format.unpack(*ctx.saved_tensors), *ctx.others


CLASSES: dict[type, type[Quantized]] = {nn.Linear: QuantizedLinear, nn.Conv2d: QuantizedConv2d}


def quantize(layer: Any, format: Format, packed: Packed) -> None:
    """Change `layer` in place, because an adapter may already refer to it."""
    del layer.weight
    layer.__class__, layer.format = CLASSES[type(layer)], format
    layer.parts = tuple(f"packed_{number}" for number in range(len(packed)))
    for part, tensor in zip(layer.parts, packed, strict=True):
        layer.register_buffer(part, tensor, persistent=False)
