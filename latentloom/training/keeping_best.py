"""`train.keep_best`: score the weights during a run, and say when they have stopped improving."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path

from latentloom.evaluation.scores import Scorer, overall_score, references, without_new_token
from latentloom.runs import best
from latentloom.runs.job import Job
from latentloom.system.cache_store import key_of
from latentloom.system.errors import UserError
from latentloom.system.json_files import add_record, keep_records, read_records
from latentloom.training.samples import Rows

log = logging.getLogger(__name__)


def check(job: Job) -> None:
    settings = job.settings.train.keep_best
    if not settings.enabled:
        if settings.patience:
            raise UserError("train.keep_best.patience needs train.keep_best.enabled=True.")
    elif settings.metric == "validation_loss":
        if not job.settings.train.evaluation.enabled:
            raise UserError(
                "train.keep_best by validation_loss needs train.evaluation.enabled=True."
            )
    elif not job.sample_prompts:
        raise UserError("train.keep_best scores the samples. Pass --sample-prompt.")
    elif not (settings.dino or settings.clip):
        raise UserError("train.keep_best.dino and clip are both None, so nothing can be scored.")


def has_stopped_improving(job: Job) -> bool:
    settings = job.settings.train.keep_best
    records = [x for x in read_records(job.folder.best_scores) if x.get("scale") == _scale(job)]
    return bool(settings.patience and best.scores_since_best(records) >= settings.patience)


def is_scored(job: Job, steps: int) -> bool:
    return any(record.get("steps") == steps for record in read_records(job.folder.best_scores))


class BestKeeper:
    """Rank 0's part. A run's folder never prunes the checkpoint with the best recorded score."""

    def __init__(self, job: Job) -> None:
        self._job, self._scale = job, _scale(job)
        self._scorer: Scorer | None = None
        keep_records(
            job.folder.best_scores,
            lambda record: record["steps"] <= job.first_step and record["scale"] == self._scale,
        )

    def score_samples(self, steps: int, rows: Rows) -> None:
        job, settings = self._job, self._job.settings.train.keep_best
        if self._scorer is None:  # It stays on the CPU, and so takes no VRAM from the run.
            subject = references(job.corpus.subsets[0].images.source)
            self._scorer = Scorer(subject, settings.dino, settings.clip)
        prompts = without_new_token(job.method, job.sample_prompts)
        each = [prompt for prompt, row in zip(prompts, rows, strict=True) for _ in row]
        scores = self._scorer([image for row in rows for image in row], each)
        self._record(steps, overall_score(scores), scores)

    def score_loss(self, steps: int, loss: float) -> None:
        self._record(steps, -loss, {"validation_loss": loss})

    def _record(self, steps: int, score: float, parts: Mapping[str, float]) -> None:
        folder = self._job.folder
        if is_scored(self._job, steps) or not math.isfinite(score):
            return
        add_record(
            folder.best_scores, {"steps": steps, "score": score, **parts, "scale": self._scale}
        )
        is_best = best.best_steps(read_records(folder.best_scores)) == steps
        values = ", ".join(f"{name} {value:.4f}" for name, value in parts.items())
        line = f"Score after {steps} steps: {values}{', the best so far' * is_best}"
        log.info("%s", line)
        folder.note(line)


def _scale(job: Job) -> str:
    """A digest of how the scores are measured. Scores with different digests are not comparable."""
    train = job.settings.train
    if train.keep_best.metric == "validation_loss":
        data = job.validation_corpus and job.validation_corpus.fingerprint()
        return key_of(data, train.evaluation.samples)[:8]
    samples, models = train.samples, (train.keep_best.dino, train.keep_best.clip)
    how = samples.num, samples.seed, samples.steps, samples.guidance, samples.size, samples.sampler
    edited = [Path(samples.reference).name] if samples.reference else []
    return key_of(models, job.sample_prompts, samples.negative_prompt, how, *edited)[:8]
