"""Faster layouts and layers for the same maths. docs/speed.md lists them."""

import ctypes
import os
import platform
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from latentloom.devices import DEVICES
from latentloom.engines.pytorch.attention import join_projections
from latentloom.engines.pytorch.hardware import DTYPES
from latentloom.engines.pytorch.packed import pack_convolutions
from latentloom.job import Job
from latentloom.method import THROUGH_PEFT
from latentloom.model.diffusion import LatentDiffusion
from latentloom.optimizer import AdamW

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def configure_process(job: Job) -> None:
    if job.settings.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
        torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]


def tune(model: LatentDiffusion, job: Job, device: torch.device) -> list[str]:
    """Returns a line for each tuning that this run goes without."""
    plan = job.plan
    notes: list[str] = []
    _keep_in_fp32(model, job, device)
    if not job.settings.graph.tuned or not DEVICES[plan.hardware.device].is_tuned:
        return notes
    if plan.uses_onnx_runtime:  # It traces the plain layers, and chooses layouts itself.
        return notes
    is_cuda, shards_frozen = device.type == "cuda", plan.zero_stage == 3
    if not plan.zero_stage:
        model.to(device)
    if is_cuda:
        torch.backends.cudnn.benchmark = not job.settings.train.deterministic

    if shards_frozen:
        notes.append("Frozen weights keep their layout and precision: ZeRO stage 3 shards them.")
    elif plan.precision != "fp32":
        _halve_frozen_weights(model, job)
    if not shards_frozen:
        join_projections(model.unet, trained_too=is_cuda)
    if _suits_channels_last(job, device):
        # FSDP and other libraries' optimisers need contiguous parameters.
        _use_channels_last(
            model.unet, not plan.zero_stage and isinstance(job.settings.optim, AdamW)
        )
    if not (is_cuda or shards_frozen) and plan.precision == "fp32":
        if len(job.corpus.shapes) == 1 and torch.backends.mkldnn.is_available():
            pack_convolutions(model.unet)
        elif job.settings.model.kind != "full":
            notes.append(
                "Convolutions are not packed: that needs oneDNN, and one shape of picture."
            )
    return notes


def compiler_arguments(job: Job, device: torch.device) -> dict[str, Any]:
    return {
        # Dynamo cannot trace all of PEFT.
        "fullgraph": job.settings.model.kind not in THROUGH_PEFT,
        "options": None if _suits_channels_last(job, device) else {"layout_optimization": False},
    }


def glue(model: LatentDiffusion) -> list[nn.Module]:
    """The norms between blocks. On a GPU, eager ones leave channels_last and half precision."""
    inside = {module for block in model.blocks() for module in block.modules()}
    norms = (m for m in model.unet.modules() if isinstance(m, nn.GroupNorm) and m not in inside)
    return [norm for norm in norms if norm.weight.is_cuda]


def keep_freed_memory() -> None:
    """glibc maps each large tensor afresh, and the page faults can cost as much as the maths.

    Called after the first update, whose packing would leave holes in what is kept.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)


def _keep_in_fp32(model: LatentDiffusion, job: Job, device: torch.device) -> None:
    def exact(forward: Callable[..., Any]) -> Callable[..., Any]:
        return torch.autocast(device.type, enabled=False)(forward)  # type: ignore[no-any-return]

    for module in _needing_fp32(model, job):
        module.forward = exact(module.forward)


def _needing_fp32(model: LatentDiffusion, job: Job) -> list[Any]:
    modules: list[Any] = [model.rotations] if model.rotations else []
    # The activations of SDXL's VAE overflow fp16.
    if model.vae and job.base.is_xl and job.plan.precision == "fp16":
        modules += [model.vae.encoder, model.vae.quant_conv]
    return modules


def _halve_frozen_weights(model: LatentDiffusion, job: Job) -> None:
    """Autocast would round them to the same values, anew in every pass."""
    exact = {inner for module in _needing_fp32(model, job) for inner in module.modules()}
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d) and module not in exact:
            for parameter in module.parameters():
                if not parameter.requires_grad:
                    parameter.data = parameter.data.to(DTYPES[job.plan.precision])


def _suits_channels_last(job: Job, device: torch.device) -> bool:
    """A CPU would copy each trained convolution's weight and gradient, in every pass."""
    return device.type != "cpu" or job.settings.model.kind != "full"


def _use_channels_last(unet: Any, weights_too: bool) -> None:
    if weights_too:
        unet.to(memory_format=torch.channels_last)
    unet.conv_in.register_forward_pre_hook(
        lambda _, inputs: inputs[0].contiguous(memory_format=torch.channels_last)
    )
