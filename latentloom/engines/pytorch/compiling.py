"""Apply torch.compile: to blocks on an accelerator, and on a CPU only to the code that gains."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._dynamo.exc import TorchDynamoException
from torch._inductor import config as inductor
from torch._inductor.exc import CppCompileError, InvalidCxxCompiler
from torch.nn import functional

from latentloom.families.pretrained import FastPath
from latentloom.model.diffusion import LatentDiffusion
from latentloom.runs.job import Job
from latentloom.system.devices import DEVICES
from latentloom.system.errors import FastPathFailed, is_out_of_memory


def compile_model(model: LatentDiffusion, job: Job, backend: Any = None) -> None:
    """Compile by replacing `forward`, so that parameter names do not change."""
    device = DEVICES[job.plan.hardware.device]
    # Dynamo counts each block shape as a recompilation, and allows only eight by default.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10**4
    if (debug := job.settings.graph.debug) >= 0:
        level = logging.DEBUG if debug > 1 else logging.INFO
        torch._logging.set_logs(dynamo=level, recompiles=True, graph_code=debug > 0)
    compiler = partial(torch.compile, backend=backend or device.compiler, dynamic=False)
    if job.compiles_blocks:
        _compile_blocks(model, job, compiler)
    else:
        _compile_gates(model.denoiser, compiler)


@contextmanager
def failures_named() -> Iterator[None]:
    """Turn compiler errors into `FastPathFailed`. Use this around any work that may compile."""
    try:
        yield
    except (TorchDynamoException, CppCompileError, InvalidCxxCompiler) as error:
        if is_out_of_memory(str(error)):
            raise
        raise FastPathFailed.of("compiled", getattr(error, "inner_exception", error)) from error


def _compile_blocks(model: LatentDiffusion, job: Job, compiler: Callable[..., Any]) -> None:
    """Blocks of equal width share code, so they compile much faster than a whole UNet."""
    is_cuda, blocks = job.plan.hardware.device == "cuda", model.blocks()
    # Code for dynamic sizes is tuned to the first size that it sees, and a resumed run can start
    # with a different one. So deterministic runs do not use it.
    any_size = is_cuda and len(job.corpus.shapes) > 1 and not job.settings.train.deterministic
    any_size = any_size and FastPath.UNET_LAYERS in job.base.fast_paths
    in_denoiser = set(model.denoiser.modules())
    is_whole = not job.method.uses_peft  # Dynamo cannot trace all of PEFT.
    for module in (*blocks, *(_outer_norms(blocks, model.denoiser) if is_cuda else ())):
        forward = compiler(module.forward, fullgraph=is_whole)
        module.forward = _for_any_size(forward) if any_size and module in in_denoiser else forward


def _outer_norms(blocks: list[nn.Module], unet: nn.Module) -> list[nn.Module]:
    """The group norms outside the blocks.

    On a GPU, an eager group norm returns neither channels_last nor half precision.
    """
    inside = {module for block in blocks for module in block.modules()}
    return [m for m in unet.modules() if isinstance(m, nn.GroupNorm) and m not in inside]


def _for_any_size(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Mark the image size as dynamic, so that all buckets share one compilation."""

    def forward(x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        torch._dynamo.maybe_mark_dynamic(x, [2, 3] if x.ndim == 4 else [1])
        return compiled(x, *args, **kwargs)

    return forward


def _compile_gates(unet: nn.Module, compiler: Callable[..., Any]) -> None:
    """Compile only the feed-forward gates.

    They create the largest tensors, and eager mode makes seven passes over those. Nearly all the
    rest of a CPU step is spent in matrix kernels, which compiling does not change.
    """
    # One kernel serves every size and model, so do not tune its thread count to the first size.
    inductor.cpp.dynamic_threads = True
    # Test builds and a precompiled header would take longer than compiling the two kernels.
    inductor.cpp.vec_isa_ok, inductor.cpp_cache_precompile_headers = True, False
    gate = compiler(_gate, fullgraph=True)

    def forward(layer: Any, x: torch.Tensor) -> Any:
        y = layer.proj(x)
        halves = y.reshape(-1, 2, y.shape[-1] // 2)
        torch._dynamo.maybe_mark_dynamic(halves, [0, 2])
        return gate(halves).view(*y.shape[:-1], -1)

    for module in unet.modules():
        if type(module).__name__ == "GEGLU":
            module.forward = partial(forward, module)


def _gate(halves: torch.Tensor) -> torch.Tensor:
    value, gate = halves.unbind(1)
    return value * functional.gelu(gate)
