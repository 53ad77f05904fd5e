"""The seam between the core and an engine: one optimizer step, or one batch of images."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from PIL.Image import Image

from latentloom.adapters.patch import WeightPatch
from latentloom.data.batches import Batch
from latentloom.families.pretrained import Config, PretrainedModel
from latentloom.families.registry import Family
from latentloom.families.tokenizer import Prompt
from latentloom.runs.job import Job
from latentloom.runs.state import TrainedState
from latentloom.weights.files import Array, Shape


class Outcome(NamedTuple):
    loss: float  # of the global batch
    applied: bool  # False where it or a gradient was not finite, and so nothing changed


Pending = Callable[[], Outcome]  # Calling it waits for the step to end.


class Engine(Protocol):
    """Built from a Job, with the Job's checkpoint already loaded."""

    def step(self, batch: Batch) -> Pending:
        """Train on this rank's rows at the schedule's next rate, and move the EMA."""

    def loss(self, batch: Batch) -> float:
        """Of the global batch, changing nothing."""

    def weights(self) -> Mapping[str, Array]:
        """Called on every rank. Rank 0 gets them whole, valid until the next step."""

    def gather(self, *numbers: int) -> list[list[int]]:
        """For each of `numbers`, every rank's. Every rank calls it, and waits for the others."""

    def state(self, whole: bool = True) -> TrainedState:
        """Called on every rank, and valid until the next step.

        If `whole`, rank 0 gets everything. If not, each rank gets its rows of each tensor.
        A mapping may leave each tensor on the device until it is read.
        """

    def release_memory(self) -> None:
        """Give back what is held between steps only for speed, before samples are drawn."""

    def close(self) -> None: ...


class Pipeline(Protocol):
    """The stack's own pipeline, around a base model with an overlay merged in.

    If `eager`, it builds no graph and leaves the process's settings as they are, so that it can
    run beside training, or have its weights changed.
    """

    def __init__(
        self,
        base: PretrainedModel,
        patch: WeightPatch,
        precision: str | None,
        safety_checker: bool,
        eager: bool,
        device: str,
    ) -> None: ...

    def __call__(
        self, prompts: Sequence[Prompt], latents: Array, seeds: list[int], **options: Any
    ) -> tuple[list[Image], list[bool] | None]:
        """An image for each latent, and whether the safety checker blanked it."""

    def adapter_switcher(self, patches: Mapping[str, WeightPatch]) -> Callable[[str], None]:
        """A call that puts one of `patches` on, by name. For a sampler built with none."""


class Meter(Protocol):
    """A benchmark's instruments: an engine's module `meter`."""

    def shapes(self, family: Family, component: str, config: Config) -> dict[str, Shape]: ...

    def matmul_flops(self, device: str, precision: str) -> float: ...

    def peak_bytes(self, device: str) -> int: ...

    def flops_per_image(self, job: Job) -> float | None: ...


class Embedder(Protocol):
    """A scoring model. Each result has a row of length 1 for each input."""

    def __init__(self, name: str, device: str) -> None: ...

    def images(self, images: Sequence[Image]) -> Array: ...

    def texts(self, texts: Sequence[str]) -> Array: ...


class PortStore(Protocol):
    """torchrun's store, with one port number in it."""

    def post(self, port: int) -> None: ...

    def read(self) -> int: ...
