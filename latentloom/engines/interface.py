"""The seam between the core and an engine: one optimiser update, or one batch of pictures."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from PIL.Image import Image

from latentloom.data.batches import Batch
from latentloom.pretrained.base_model import BaseModel
from latentloom.weights.files import Array
from latentloom.weights.lora_files import Lora

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class Hardware:
    device: Literal["cuda", "mps", "cpu"]
    name: str
    gpus: int = 0
    has_bf16: bool = False
    cannot_compile: str = ""  # the reason, if there is one


@dataclass(frozen=True)
class TrainedState:
    """All that training changes, under published names, whatever the engine."""

    weights: Mapping[str, Array]
    moments: Mapping[str, Array]  # "<weight's name>.<one of MOMENTS>"
    ema: Mapping[str, Array] | None
    optimizer_steps: int  # the updates that were not skipped
    loss_scale: dict[str, float] | None  # "scale", and "good_steps" since it last changed


class Outcome(NamedTuple):
    loss: float  # of the global batch
    applied: bool  # False where it or a gradient was not finite, and so nothing changed


class Engine(Protocol):
    """Built from a Job, with the Job's checkpoint already loaded."""

    def update(self, batch: Batch, lr: float) -> Outcome:
        """Train on this rank's rows."""

    def average(self, decay: float) -> None:
        """Move the EMA towards the weights."""

    def gather(self, *numbers: int) -> list[list[int]]:
        """For each of `numbers`, every rank's. Every rank calls it, and waits for the others."""

    def state(self, whole: bool = True) -> TrainedState:
        """Called on every rank, and valid until the next update.

        If `whole`, rank 0 gets everything. If not, each rank gets its rows of each tensor.
        """

    def close(self) -> None: ...


class Sampler(Protocol):
    """The stack's own pipeline, around a base model with any LoRA merged in."""

    def __init__(
        self, base: BaseModel, lora: Lora | None, precision: str | None, safety_checker: bool
    ) -> None: ...

    def __call__(
        self, tokens: Array, latents: Array, seeds: list[int], **options: Any
    ) -> tuple[list[Image], list[bool] | None]:
        """A picture for each latent, and whether the safety checker blanked it.

        `tokens` is [2, chunks, length]: the negative prompt, then the prompt.
        """
