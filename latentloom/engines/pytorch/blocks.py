"""Checkpoint and compile the model's blocks. Replacing `forward` leaves parameters' names alone."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint


def checkpoint_blocks(blocks: list[nn.Module]) -> None:
    for block in blocks:
        block.forward = _recomputed(block.forward)


def compile_blocks(blocks: list[nn.Module], backend: str, debug: int, **arguments: Any) -> None:
    """Blocks of one shape share their compiled code, so this costs far less than a whole UNet."""
    # Dynamo counts each shape of block in each bucket as a recompile, and allows only eight.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10**4
    if debug >= 0:
        level = logging.DEBUG if debug > 1 else logging.INFO
        torch._logging.set_logs(dynamo=level, recompiles=True, graph_code=debug > 0)
    for block in blocks:
        block.forward = torch.compile(block.forward, backend=backend, dynamic=False, **arguments)


def _recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    def recomputed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, preserve_rng_state=False, **kwargs)

    return recomputed
