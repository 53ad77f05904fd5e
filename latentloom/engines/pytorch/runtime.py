"""A rank's device, and every call that only a GPU has.

The plan decides which code paths a run takes, and its runtime where the tensors live. So a
`CudaRuntime` whose calls are stood in for takes a GPU's paths on a CPU: see tests/rehearsal.py.
"""

import importlib
import os
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from latentloom.engines.pytorch.hardware import HABANA
from latentloom.system.devices import Kind

# What Windows' driver needs beside the allocator: cuDNN's and cuBLAS's handles, and kernels.
_DRIVER_BYTES = 2**29


class Runtime:
    compiler: Any = None  # a back end for torch.compile, in place of the device's own

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def configure(self, autotunes: bool) -> None:
        """Set the device's libraries up for training."""

    def staged(self, tensor: torch.Tensor) -> torch.Tensor:
        """On the host, where the device can fetch it without a wait."""
        return tensor

    def sent(self, staged: torch.Tensor) -> torch.Tensor:
        return staged.to(self.device)

    def fetch(self, tensor: torch.Tensor) -> Callable[[], Any]:
        """A call that waits for the numbers that `tensor` holds at this point of the work."""
        return tensor.clone().tolist


class CudaRuntime(Runtime):
    _stream: torch.cuda.Stream | None = None
    _pool: Any = None

    def configure(self, autotunes: bool) -> None:
        torch.backends.cudnn.benchmark = autotunes
        # By default BOFT's wider blocks are inverted by MAGMA, which no CUDA graph can hold.
        torch.backends.cuda.preferred_linalg_library("cusolver")

    def staged(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.pin_memory()

    def sent(self, staged: torch.Tensor) -> torch.Tensor:
        return staged.to(self.device, non_blocking=True)

    def fetch(self, tensor: torch.Tensor) -> Callable[[], Any]:
        copy, arrived = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
        arrived.record()

        def numbers() -> Any:
            arrived.synchronize()
            return copy.tolist()

        return numbers

    @contextmanager
    def recordable_stream(self) -> Iterator[None]:
        """The default stream cannot be recorded, and autograd must keep to one stream."""
        usual, self._stream = torch.cuda.current_stream(), self._stream or torch.cuda.Stream()
        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream):
            yield
        usual.wait_stream(self._stream)

    def record(self, work: Callable[[], None]) -> Callable[[], None]:
        """A call that launches the kernels of `work`, which has not run yet.

        All recordings share their memory, so nothing that `work` allocates may outlast it.
        """
        graph, self._pool = torch.cuda.CUDAGraph(), self._pool or torch.cuda.graph_pool_handle()
        usual_mode = torch.cuda.get_sync_debug_mode()
        with torch.cuda.graph(graph, self._pool, self._stream):
            # PyTorch then names a wait, where CUDA would only say that the recording is spoiled.
            torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(usual_mode)
        return graph.replay

    def wait(self) -> None:
        torch.cuda.synchronize()

    def release_recordings(self) -> None:
        """Give their memory back, once the last of them has been dropped."""
        self._pool = None  # A pool cannot be used again after its last graph.
        torch.cuda.empty_cache()

    def spare_bytes(self) -> tuple[int, int]:
        """What work that is not recorded can still take, and what the recordings hold idle."""
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        reserved = torch.cuda.memory_reserved()
        allowed = int(total * torch.cuda.get_per_process_memory_fraction()) - reserved
        return min(free, allowed), reserved - torch.cuda.memory_allocated()


def claim(kind: Kind) -> Runtime:
    """This rank's device."""
    if kind == "cuda":
        # Ray has chosen one already, and shows each worker its neighbors' too.
        if not torch.distributed.is_initialized():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
        keep_to_vram()
        return CudaRuntime(torch.device("cuda", torch.cuda.current_device()))
    if kind == "hpu":  # A process takes a free Gaudi by itself, and knows it only as "hpu".
        for module in ("core", "distributed.hccl"):
            importlib.import_module(f"{HABANA}.torch.{module}")
    return Runtime(torch.device(kind))


def keep_to_vram() -> None:
    """Windows' driver, under WSL 2 too, spills into RAM and slows a run many times over.

    A cap makes the allocator raise first, so that the run takes its remedies for too little memory.
    """
    spills = sys.platform == "win32" or "microsoft" in platform.release().lower()
    if spills and torch.cuda.get_per_process_memory_fraction() == 1:  # Else there is a cap already.
        free, total = torch.cuda.mem_get_info()
        room = max(0, free + torch.cuda.memory_reserved() - _DRIVER_BYTES)
        torch.cuda.set_per_process_memory_fraction(room / total)
