"""What PyTorch can run on here."""

import importlib.util
import os
import shutil
import sys

import torch

from latentloom.devices import Kind
from latentloom.engines.interface import Hardware
from latentloom.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_HABANA = "habana_frameworks"


def probe() -> Hardware:
    if torch.cuda.is_available():
        generation = torch.cuda.get_device_capability()[0]
        if generation < 7 or not importlib.util.find_spec("triton"):
            cannot_compile = (
                "torch.compile needs Triton and a GPU of compute capability 7.0 or more"
            )
        else:
            cannot_compile = _missing_compiler()
        name, count = torch.cuda.get_device_name(), torch.cuda.device_count()
        return Hardware("cuda", name, count, generation >= 8, cannot_compile)
    if gaudis := _count_gaudis():
        if os.environ.get("PT_HPU_LAZY_MODE", "0") != "0":  # It needs calls of `mark_step`.
            raise UserError("Gaudi's lazy mode is not supported. Unset PT_HPU_LAZY_MODE.")
        return Hardware("hpu", "Intel Gaudi", gaudis, has_bf16=True)
    if torch.backends.mps.is_available():
        has_bf16 = torch.backends.mps.is_macos_or_newer(14, 0)
        return Hardware("mps", "Apple GPU", 1, has_bf16, "torch.compile is a prototype on MPS")
    return cpu()


def cpu() -> Hardware:
    return Hardware("cpu", "CPU", 0, _cpu_has_bf16(), _missing_compiler())


def claim(kind: Kind) -> torch.device:
    """This rank's device."""
    if kind == "cuda":
        # Ray has chosen one already, and shows each worker its neighbours' too.
        if not torch.distributed.is_initialized():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
        return torch.device("cuda", torch.cuda.current_device())
    if kind == "hpu":  # A process takes a free Gaudi by itself, and knows it only as "hpu".
        for module in ("core", "distributed.hccl"):
            importlib.import_module(f"{_HABANA}.torch.{module}")
    return torch.device(kind)


def _count_gaudis() -> int:
    if importlib.util.find_spec(_HABANA) is None:
        return 0
    hpu = importlib.import_module(f"{_HABANA}.torch.hpu")
    return int(hpu.device_count()) if hpu.is_available() else 0


def _cpu_has_bf16() -> bool:
    """Native instructions only: emulated bf16 is slower than fp32."""
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


def _missing_compiler() -> str:
    compiler = os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")
    if shutil.which(compiler):
        return ""
    return (
        f"torch.compile needs a C++ compiler, and there is no {compiler} (install it, or set CXX)"
    )
