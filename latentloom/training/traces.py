"""Traces of a run's memory use, kept in the cache. Only a miss imports a framework."""

import dataclasses
from collections.abc import Callable
from functools import cached_property
from importlib.metadata import version

import numpy as np

from latentloom import engines
from latentloom.data.images import Size
from latentloom.engines.interface import ParameterCounts, SamplingPeaks, Tracer, TrainingPeaks
from latentloom.evaluation.saved_run import sampling_of
from latentloom.runs.job import Job
from latentloom.system.cache_store import indexes, key_of
from latentloom.system.version import __version__


class Traces:
    """For variants of one job, which all have the same base model."""

    def __init__(self, job: Job) -> None:
        self._job, base = job, job.base
        libraries = [version(name) for name in ("torch", "diffusers", "transformers", "peft")]
        configs = [base.config(component) for component in base.components]
        self._common = __version__, libraries, base.family, configs

    def counts(self, job: Job) -> ParameterCounts:
        return ParameterCounts(
            *self._cached(lambda: self._tracer.counts(job), "counts", _model(job))
        )

    def training(self, job: Job) -> TrainingPeaks:
        plan, train = job.plan, job.settings.train
        optim = dataclasses.replace(job.settings.optim, lr=0)
        step = optim, train.ema, train.loss, train.fused_backward, plan.checkpointed_share
        batch = plan.micro_batch, job.corpus.loader.rows_per_sample, plan.accumulation > 1
        key = (
            "training",
            _setup(job),
            step,
            batch,
            plan.ranks,
            plan.zero_stage,
            plan.offloaded_share,
        )
        return TrainingPeaks(*self._cached(lambda: self._tracer.training(job), *key))

    def encoding(self, job: Job) -> int:
        # The device's memory decides whether a text encoder is loaded whole.
        key = "encoding", _setup(job), job.plan.hardware.memory
        return self._cached(lambda: (self._tracer.encoding(job),), *key)[0]

    def sampling(self, job: Job) -> SamplingPeaks:
        if not job.sample_prompts:
            return SamplingPeaks(0, 0)
        how = sampling_of(job.settings)
        size, batch = (
            Size(*how.sides(job.base)),
            min(how.batch_size, job.settings.train.samples.num),
        )
        key = "sampling", _setup(job), size, batch
        return SamplingPeaks(*self._cached(lambda: self._tracer.sampling(job, size, batch), *key))

    @cached_property
    def _tracer(self) -> Tracer:
        return engines.tracer(self._job)

    def _cached(self, trace: Callable[[], tuple[int, ...]], *parts: object) -> list[int]:
        store, key = indexes(), key_of(self._common, *parts)
        if (entry := store.load(key)) is None:
            store.save(key, entry := {"numbers": np.array(trace(), np.int64)})
        return list(map(int, entry["numbers"]))


def _model(job: Job) -> object:
    return dataclasses.replace(job.settings.model, model_path="", revision=None)


def _setup(job: Job) -> object:
    plan, shapes = job.plan, list(job.corpus.shapes)
    kernels = plan.hardware.device, plan.precision, job.settings.graph.tuned
    return (
        _model(job),
        kernels,
        job.caching.components,
        shapes,
        bool(job.corpus.loader.dataset[0].references),
    )
