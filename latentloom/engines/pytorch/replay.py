"""CUDA graphs: record a whole update once for each shape of batch, and replay it in one launch."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from latentloom.data.batches import Batch

log = logging.getLogger(__name__)


class _Recording(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Batch


class Replay:
    """A shape's first update runs as usual, and compiles. Its second is recorded.

    Nothing that outlasts an update lives in the recordings' memory, so they share it and may run
    in any order.
    """

    def __init__(
        self,
        update: Callable[[Batch], torch.Tensor],
        abandon: Callable[[], None],
        device: torch.device,
    ) -> None:
        self._update, self._abandon, self._device = update, abandon, device
        # The default stream cannot be recorded, and autograd must keep to one stream.
        self._stream, self._pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        self._report = torch.zeros(2, device=device)
        self._seen: set[Any] = set()
        self.recordings: dict[Any, _Recording] = {}
        self._has_given_up = False

    def __call__(self, pinned: Batch) -> torch.Tensor:
        usual = torch.cuda.current_stream()
        self._stream.wait_stream(usual)
        with torch.cuda.stream(self._stream):
            self._run(pinned)
        usual.wait_stream(self._stream)
        return self._report

    def _run(self, pinned: Batch) -> None:
        shapes = pinned.shapes
        if shapes in self._seen and shapes not in self.recordings and not self._has_given_up:
            self._record(pinned)
        if recording := self.recordings.get(shapes):
            for fixed, new in zip(recording.inputs, pinned, strict=True):
                if fixed is not None:
                    fixed.copy_(new, non_blocking=True)
            recording.graph.replay()
        else:
            self._seen.add(shapes)
            self._report.copy_(self._update(self._sent(pinned)))

    def _record(self, pinned: Batch) -> None:
        # A new shape's first update needs its own memory, beside what the recordings keep.
        resident, peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()
        room = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved()
        if 2 * peak - resident > 0.85 * room:
            self._give_up("the batch leaves too little memory")
            return
        recording = _Recording(torch.cuda.CUDAGraph(), self._sent(pinned))
        usual_mode = torch.cuda.get_sync_debug_mode()
        try:
            with torch.cuda.graph(recording.graph, self._pool, self._stream):
                # PyTorch then refuses a wait before CUDA does, which would spoil the stream.
                torch.cuda.set_sync_debug_mode("error")
                try:
                    self._report.copy_(self._update(recording.inputs))
                finally:
                    torch.cuda.set_sync_debug_mode(usual_mode)
        except RuntimeError as error:
            self._abandon()
            self._give_up(f"recording failed ({str(error).splitlines()[0]})")
        else:
            self.recordings[pinned.shapes] = recording

    def _give_up(self, reason: str) -> None:
        log.info("No CUDA graphs: %s.", reason)
        self._has_given_up = True

    def _sent(self, pinned: Batch) -> Batch:
        return pinned.map(lambda x: x.to(self._device, non_blocking=True))
