"""Frozen convolutions on a CPU, with their weights put into oneDNN's layout once.

PyTorch repacks a weight in every call, which at small sizes takes longer than the convolution.
The input's gradient is itself a convolution, with the kernel flipped, and is packed as well.
"""

import weakref
from typing import Any

import torch
from torch import nn

from latentloom.model.lora import Lora

_GEOMETRY = [1, 1], [1, 1], [1, 1], 1  # padding, stride, dilation and groups


class _Kernel:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self.bias, self._plain = bias, weight
        self._packed: dict[bool, torch.Tensor] = {}

    def packed(self, backward: bool, x: torch.Tensor) -> torch.Tensor:
        """The best layout depends on the input's shape, so it waits for the first."""
        if backward not in self._packed:
            weight = self._packed[False].to_dense() if backward else self._plain
            weight = weight.flip(2, 3).transpose(0, 1) if backward else weight
            self._packed[backward] = torch.ops.mkldnn._reorder_convolution_weight(
                weight.contiguous(), *_GEOMETRY, list(x.shape)
            )
            self._plain = torch.empty(0)
        return self._packed[backward]


# The compiler cannot hold a packed tensor, so its graphs carry a key to this.
_KERNELS: weakref.WeakValueDictionary[int, _Kernel] = weakref.WeakValueDictionary()


class PackedConv(nn.Module):
    def __init__(self, conv: nn.Conv2d) -> None:
        super().__init__()
        bias = None if conv.bias is None else conv.bias.detach()
        self._kernel, self.out_channels = _Kernel(conv.weight.detach(), bias), conv.out_channels
        _KERNELS[id(self._kernel)] = self._kernel
        # A tensor, so that blocks of one shape still share their compiled code.
        self.key = torch.tensor(id(self._kernel))

    def forward(self, x: torch.Tensor) -> Any:
        return _convolve(x, self.key, self.out_channels, False)


def pack_convolutions(unet: nn.Module) -> None:
    for parent in list(unet.modules()):
        for name, conv in parent.named_children():
            # PEFT's layers read their base's weight.
            is_ours = isinstance(parent, Lora) or type(parent).__module__.startswith("diffusers.")
            if is_ours and type(conv) is nn.Conv2d and _suits(conv):
                setattr(parent, name, PackedConv(conv))


def _suits(conv: nn.Conv2d) -> bool:
    geometry = conv.kernel_size, conv.padding, conv.stride
    return geometry == ((3, 3), (1, 1), (1, 1)) and not conv.weight.requires_grad


@torch.library.custom_op("latentloom::packed_convolution", mutates_args=())
def _convolve(x: torch.Tensor, key: torch.Tensor, channels: int, backward: bool) -> torch.Tensor:
    kernel, x = _KERNELS[int(key)], x.contiguous(memory_format=torch.channels_last)
    weight, bias = kernel.packed(backward, x), None if backward else kernel.bias
    y: torch.Tensor = torch.ops.mkldnn._convolution_pointwise(
        x, weight, bias, *_GEOMETRY, "none", [], ""
    )
    return y


@_convolve.register_fake
def _shape(x: torch.Tensor, key: torch.Tensor, channels: int, backward: bool) -> torch.Tensor:
    return x.new_empty(len(x), *x.shape[2:], channels).permute(0, 3, 1, 2)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.channels = inputs[0].shape[1]


def _input_gradient(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
    return _convolve(gradient, *ctx.saved_tensors, ctx.channels, True), None, None, None


_convolve.register_autograd(_input_gradient, setup_context=_remember)
