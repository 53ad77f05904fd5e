"""Benchmark measurements on OneFlow."""

from typing import Any

import oneflow as flow

from latentloom.engines.oneflow import mock
from latentloom.runs.job import Job

mock.enable()

from latentloom.model.measures import matmul_flops, shapes  # noqa: E402
from latentloom.system import host  # noqa: E402

__all__ = ["flops_per_image", "matmul_flops", "peak_bytes", "shapes"]


def peak_bytes(device: str) -> Any:
    """On a GPU, report the VRAM in use now: a graph allocates at the start and keeps it."""
    if device == "cuda":
        return flow._oneflow_internal.GetCUDAMemoryUsed() * 2**20
    return host.peak_memory()


def flops_per_image(job: Job) -> None:
    """Return None, because OneFlow has no FLOP counter."""
