"""Warnings about settings and data that are valid, but probably not what the user meant."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

from latentloom.data.corpus import Subset
from latentloom.data.masks import MASKLABEL
from latentloom.runs.job import Job
from latentloom.runs.plan import steps_by_epochs
from latentloom.system import shipped
from latentloom.system.errors import listing


def cautions(job: Job) -> Iterator[str]:
    yield from _about_the_schedule(job)
    yield from _about_the_model(job)
    for number, subset in enumerate(job.corpus.subsets):
        yield from _about_captions(subset, f"dataloader.train.dataset[{number}]")
    if files := job.corpus.passed_over:
        yield f"Passing over {len(files)} of the data's files:{listing(files, most=5)}"
        if any(file.lower().endswith(f"-{MASKLABEL}.png") for file in files):
            yield f"To weigh the loss by OneTrainer's masks, set the dataset's masks={MASKLABEL}."


def _about_the_schedule(job: Job) -> Iterator[str]:
    train, plan = job.settings.train, job.plan
    peak = job.settings.optim.lr * plan.lr_multiplier
    if (highest := job.learning_rates().max()) > peak * (1 + 1e-9):
        keys = (k for k in ("end_learning_rate", "eta_min", "gamma") if hasattr(train.scheduler, k))
        yield (
            f"The learning rate climbs from {peak:g} to {highest:.3g} instead of decaying. Lower "
            f"train.scheduler.{next(keys, '_target_')}."
        )
    elif not (peak or job.settings.optim.params.text_encoder_lr):
        yield "optim.lr is 0, so nothing will be learned."
    by_epochs = steps_by_epochs(train, Fraction(plan.samples, plan.global_batch))
    if train.train_epoch and train.train_iter > by_epochs:
        yield (
            f"train.train_iter={train.train_iter} overrides train.train_epoch="
            f"{train.train_epoch:g}, which would be {by_epochs} steps. Set train.train_iter=0 to "
            "count in epochs."
        )


def _about_the_model(job: Job) -> Iterator[str]:
    base = job.base
    if base.tokenizer and not job.method.is_full:
        yield (
            f"The run uses the tokenizer in {base.tokenizer}, and an adapter's file cannot hold "
            "one. Only an export with --merge carries it."
        )


def _about_captions(subset: Subset, key: str) -> Iterator[str]:
    source, path = subset.images.source, subset.dataset.path
    remedy = (
        "To train on them, use the text_to_image recipe; model.train_with_lora=True for a LoRA."
    )
    if source.has_unread_captions and Path(path) != shipped.DEMO_SUBJECT:
        yield f"{path} has captions, and --prompt replaces them. {remedy}"
    elif source.has_unread_captions is None and subset.dataset.prompts[0]:
        yield f"--prompt replaces any captions in {path}. {remedy}"
    if several := source.of_several_lines:
        yield (
            f"{len(several)} of the captions have several lines, which are joined. To take one "
            f"line at a time, set {key}.caption_per_line=True:{listing(several, most=3)}"
        )
