"""CUDA graphs: record a piece of work once for each shape of batch, and replay it in one launch."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from latentloom.data.batches import Batch
from latentloom.engines.pytorch.runtime import CudaRuntime
from latentloom.system.errors import FastPathFailed

# Another bucket's step can be somewhat larger than those that have been recorded.
_MARGIN = 1.25


class _Recording(NamedTuple):
    replay: Callable[[], None]
    inputs: list[Batch]


class CudaGraphRunner:
    """A shape's first step runs as usual, and so compiles and autotunes. Its second is recorded.

    Recordings share their memory and may run in any order. They need about as much as a step
    that is not recorded, and give it back whenever such a step would not fit beside them.
    """

    def __init__(self, runtime: CudaRuntime) -> None:
        self._runtime = runtime
        self._seen: set[Any] = set()
        self.recordings: dict[Any, _Recording] = {}

    def __call__(self, work: Callable[..., None], *staged: Batch) -> None:
        """`work` takes the batches on the device, and leaves its results in lasting tensors."""
        key = work.__name__, *(batch.shapes for batch in staged)
        with self._runtime.recordable_stream():
            if key not in self._seen:
                self._seen.add(key)
                self._make_room()
                work(*self._sent(staged))
                return
            if key not in self.recordings:
                self.recordings[key] = self._record(work, self._sent(staged))
            replay, inputs = self.recordings[key]
            for fixed_batch, batch in zip(inputs, staged, strict=True):
                for fixed, new in zip(fixed_batch.arrays(), batch.arrays(), strict=True):
                    fixed.copy_(new, non_blocking=True)
            replay()

    def release(self) -> None:
        """Each shape is recorded again at its next step."""
        if self.recordings:
            self._runtime.wait()
            self.recordings.clear()
            self._runtime.release_recordings()

    def _make_room(self) -> None:
        if self.recordings:
            free, held = self._runtime.spare_bytes()
            if free < _MARGIN * held:
                self.release()

    def _record(self, work: Callable[..., None], inputs: list[Batch]) -> _Recording:
        try:
            return _Recording(self._runtime.record(partial(work, *inputs)), inputs)
        except RuntimeError as error:
            # A spoiled recording can keep its memory for good, so the rank starts afresh.
            raise FastPathFailed.of("cuda_graphs", error) from error

    def _sent(self, staged: tuple[Batch, ...]) -> list[Batch]:
        return [batch.map(self._runtime.sent) for batch in staged]
