"""A run that has been checked and is ready to start: all that a rank needs to know."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentloom.cache.choice import Caching
from latentloom.cache.encodings import Encode, Encodings
from latentloom.checkpoint import Checkpoint
from latentloom.config.settings import Settings
from latentloom.data.batches import Batches
from latentloom.data.corpus import Corpus
from latentloom.data.noise import NoiseSchedule
from latentloom.data.rows import Rows
from latentloom.data.tokenizer import ClipTokenizer
from latentloom.plan import Plan
from latentloom.pretrained.base_model import BaseModel
from latentloom.run_folder import RunFolder


@dataclass(frozen=True)
class Job:
    settings: Settings
    plan: Plan
    base: BaseModel
    corpus: Corpus
    caching: Caching
    tokenizer_folder: Path
    resume_from: Checkpoint | None = None
    first_weights: Checkpoint | None = None  # train.load_weight

    @property
    def folder(self) -> RunFolder:
        return RunFolder(Path(self.settings.train.output_dir))

    @property
    def first_update(self) -> int:
        return self.resume_from.updates if self.resume_from else 0

    @property
    def identity(self) -> dict[str, Any]:
        """What a checkpoint's weights and position mean, and so what a resumed run must share."""
        model = self.settings.model
        lora = model.train_with_lora
        return {
            "model.model_path": self.base.name,
            "model.revision": self.base.revision,
            "model.train_text_encoder": model.train_text_encoder,
            "model.train_vae": model.train_vae,
            "model.train_with_lora": lora,
            "model.lora_rank": model.rank if lora else None,
            "model.lora_alpha": model.alpha if lora else None,
            "train.seed": self.settings.train.seed,
            "train.global_batch_size": self.plan.global_batch,
            "samples": self.plan.samples,
        }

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
