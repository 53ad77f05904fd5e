"""A run that has been checked and is ready to start: all that a rank needs to know."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentloom.cache.choice import Caching
from latentloom.cache.encodings import Encode, Encodings
from latentloom.config.settings import Settings
from latentloom.data.batches import Batches
from latentloom.data.corpus import Corpus
from latentloom.data.noise import NoiseSchedule
from latentloom.data.rows import Rows
from latentloom.data.tokenizer import ClipTokenizer
from latentloom.engines.interface import TrainedState
from latentloom.plan import Plan
from latentloom.pretrained.base_model import BaseModel
from latentloom.runs.checkpoint import Checkpoint
from latentloom.runs.folder import RunFolder


@dataclass(frozen=True)
class Job:
    settings: Settings
    plan: Plan
    base: BaseModel
    corpus: Corpus
    caching: Caching
    tokenizer_folder: Path
    identity: dict[str, Any]  # See runs/identity.py.
    resume_from: Checkpoint | None = None
    first_weights: Checkpoint | None = None  # train.load_weight

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.settings.train.output_dir))

    @property
    def first_update(self) -> int:
        return self.resume_from.updates if self.resume_from else 0

    def saved_state(self) -> TrainedState | None:
        return self.resume_from.state() if self.resume_from else None

    def rates(self) -> NDArray[np.float64]:
        schedule = self.settings.train.scheduler
        return schedule.rates(self.settings.optim.lr, self.plan.updates, self.plan.warmup)

    def batches(self, load_encoder: Callable[[], Encode]) -> Batches:
        base, train = self.base, self.settings.train
        return Batches(
            Rows(self.corpus, self.plan.global_batch, train.seed),
            ClipTokenizer(self.tokenizer_folder, base.token_limit),
            NoiseSchedule(base.config("scheduler")),
            base.latent_shape(self.corpus.loader.size)[0],
            base.vae_factor,
            Encodings(base, self.caching.parts, train.cache.max_gb, load_encoder),
        )
