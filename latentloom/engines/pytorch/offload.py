"""Block offload: frozen blocks wait in pinned RAM, and are copied to the device ahead of their use.

A block holds its weights only while it runs, and they are never copied back. It must be under
activation checkpointing, so that the backward pass fetches the weights again.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from latentloom.engines.pytorch.runtime import Runtime

# PyTorch rounds pinned memory up to a power of two, so a tensor is pinned in pieces of one.
_PIECE_BYTES = 2**22


def chosen(blocks: Sequence[nn.Module], share: float) -> list[nn.Module]:
    """Blocks with `share` of the weights, spread out so that the others run during each copy."""
    found, owed = [], 0.0
    for block in blocks:
        size = sum(parameter.numel() for parameter in block.parameters())
        owed += share * size
        if owed > 0:
            found.append(block)
            owed -= size
    return found


class _View(NamedTuple):
    """Where a parameter or buffer lies in one of a block's storages. Fused layers share one."""

    members: dict[str, Any]  # its layer's parameters or buffers
    name: str
    is_parameter: bool
    storage: int
    geometry: tuple[Any, ...]


class _Fetched(NamedTuple):
    block: "_Block"
    storages: list[Tensor]
    wait: Callable[[], None]


class _Block:
    def __init__(self, module: nn.Module, runtime: Runtime) -> None:
        self._runtime, self._views = runtime, list[_View]()
        self._pieces: list[list[Tensor]] = []  # those of each storage
        numbers: dict[Any, int] = {}
        for layer in module.modules():
            for members in (layer._parameters, layer._buffers):
                for name, tensor in members.items():
                    if tensor is None or tensor.requires_grad:
                        continue
                    if (storage := tensor.untyped_storage()) not in numbers:
                        numbers[storage] = len(self._pieces)
                        whole = tensor.as_strided([storage.nbytes() // tensor.itemsize], [1], 0)
                        pieces = whole.split(_PIECE_BYTES // tensor.itemsize)
                        self._pieces.append([runtime.staged(piece.cpu()) for piece in pieces])
                    geometry = tensor.shape, tensor.stride(), tensor.storage_offset()
                    is_parameter = members is layer._parameters
                    self._views.append(
                        _View(members, name, is_parameter, numbers[storage], geometry)
                    )
        self.size = sum(piece.nbytes for pieces in self._pieces for piece in pieces)
        self.empty()

    def fetch(self) -> _Fetched:
        storages, copies = [], list[tuple[Tensor, Tensor]]()
        for pieces in self._pieces:
            sizes = [len(piece) for piece in pieces]
            storage = torch.empty(sum(sizes), dtype=pieces[0].dtype, device=self._runtime.device)
            storages.append(storage)
            copies += zip(storage.split(sizes), pieces, strict=True)
        return _Fetched(self, storages, self._runtime.copy_ahead(copies))

    def fill(self, storages: list[Tensor]) -> None:
        for view in self._views:
            tensor = storages[view.storage].as_strided(*view.geometry)
            view.members[view.name] = nn.Parameter(tensor, False) if view.is_parameter else tensor

    def empty(self) -> None:
        for view in self._views:
            view.members[view.name] = None


class Offloader:
    """Learns in which order the blocks run, forward and backward, and fetches one block ahead."""

    def __init__(self, modules: Sequence[nn.Module], runtime: Runtime) -> None:
        self._last_two: tuple[_Block | None, _Block | None] = None, None
        self._follows: dict[tuple[_Block | None, _Block | None], _Block] = {}
        self._ahead: _Fetched | None = None
        self.total_bytes = self.largest_bytes = 0
        for module in modules:
            block = _Block(module, runtime)
            module.forward = partial(self._run, block, module.forward)
            self.total_bytes += block.size
            self.largest_bytes = max(self.largest_bytes, block.size)

    def _run(self, block: _Block, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        block.fill(self._take(block))
        self._follows[self._last_two] = block
        self._last_two = self._last_two[1], block
        if following := self._follows.get(self._last_two):
            self._ahead = following.fetch()
        try:
            return forward(*args, **kwargs)
        finally:
            block.empty()

    def _take(self, block: _Block) -> list[Tensor]:
        fetched, self._ahead = self._ahead, None
        if fetched:
            fetched.wait()  # Even a wrong guess must arrive before its memory is used again.
        if not fetched or fetched.block is not block:
            fetched = block.fetch()
            fetched.wait()
        return fetched.storages
