"""Take a run through the engine's own code on fake tensors, to see how much memory it needs.

Only the model's configs are read. The trace is of one rank, without compiling or CUDA graphs.
"""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import torch

from latentloom.data.batches import HUBER_THRESHOLD, REFERENCE, Batch
from latentloom.data.images import Size
from latentloom.engines.interface import ParameterCounts, SamplingPeaks, TrainingPeaks
from latentloom.engines.pytorch import meter
from latentloom.engines.pytorch.engine import TorchEngine, encoders_on
from latentloom.engines.pytorch.fake_tensors import Memory, counting
from latentloom.engines.pytorch.inference_loading import load_vae
from latentloom.engines.pytorch.runtime import Runtime
from latentloom.families.pretrained import PretrainedModel
from latentloom.model.families.interface import TILE_SIDE, family_model
from latentloom.runs.job import Job
from latentloom.weights.files import Array, Layout, StoredWeights
from latentloom.weights.lazy import placeholder

_FP32, _DEVICE = np.dtype(np.float32), torch.device("cpu")


class Tracer:
    def __init__(self, job: Job) -> None:
        self._base = _weightless(job.base)

    def counts(self, job: Job) -> ParameterCounts:
        shapes = self._base.weights(self._base.denoiser).shapes().values()
        return ParameterCounts(sum(map(math.prod, shapes)), job.method.parameter_count(self._base))

    def training(self, job: Job) -> TrainingPeaks:
        plan, train = job.plan, job.settings.train
        with self._tracing(job) as (alone, memory):
            engine = TorchEngine(alone, 0, Runtime(_DEVICE))
            loading, trained = memory.peak(), engine.model.trained().values()
            frozen = sum(x.nbytes for x in engine.model.parameters() if not x.requires_grad)
            weights, in_ram = sum(x.nbytes for x in trained), engine.offloader.total_bytes
            if train.ema.enabled and train.ema.on_cpu:
                in_ram += 4 * sum(x.numel() for x in trained)
            if (plan.accumulation > 1 or plan.ranks > 1) and not train.fused_backward:
                for parameter in trained:  # These gradients stay from one pass to the next.
                    parameter.grad = torch.zeros_like(parameter)
            memory.peak()
            engine.step(_batch(alone, plan.micro_batch * job.corpus.loader.rows_per_sample))
            ahead = engine.offloader.largest_bytes  # A first step fetches no block ahead.
            training, between = memory.peak(repeated=True) + ahead, memory.live + ahead
        # ZeRO is not traced. Stages 1 and 2 keep a shard of the weights beside the whole ones.
        stage, elsewhere = plan.zero_stage, 1 - 1 / plan.ranks
        shared = 2 * weights * (stage >= 1) + (weights + frozen) * (stage == 3)
        absent = in_ram + int(elsewhere * shared)
        training += weights // plan.ranks * (0 < stage < 3) - int(elsewhere * weights) * (stage > 1)
        return TrainingPeaks(loading - absent, between - absent, training - absent, in_ram)

    def encoding(self, job: Job) -> int:
        with self._tracing(job) as (alone, memory):
            encoders, cached = encoders_on(alone, _DEVICE), job.caching.components
            if "vae" in cached:
                encoders("vae", np.zeros((3, *_largest(job)[::-1]), _FP32))
            if "text_encoder" in cached:
                list(encoders.captions([job.tokenizer()("")]))
            return memory.peak()

    def sampling(self, job: Job, size: Size, batch: int) -> SamplingPeaks:
        with self._tracing(job.replanned(offloaded_share=0.0)) as (alone, memory):
            engine, family = TorchEngine(alone, 0, Runtime(_DEVICE)), family_model(self._base)
            resident = memory.live
            vae = load_vae(self._base, _DEVICE, decodes=True)
            loaded, _ = memory.live, memory.peak()
            # Guidance doubles the rows, and the activations grow with them.
            engine.loss(_batch(alone, 2, size))
            one, decoding = memory.peak() - loaded, []
            for side in (math.inf, TILE_SIDE):
                tile = Size(*(int(min(x, side)) for x in size))
                with torch.no_grad():
                    family.decode(vae, torch.zeros(1, *_latent_shape(job, tile)))
                decoding.append(memory.peak() - loaded)
        fast, lean = max(one * batch, decoding[0]), max(one, decoding[1])
        return SamplingPeaks(loaded - resident + fast, loaded - resident + lean)

    @contextmanager
    def _tracing(self, job: Job) -> Iterator[tuple[Job, Memory]]:
        model = dataclasses.replace(job.settings.model, from_scratch=False)
        alone = dataclasses.replace(
            job,
            base=self._base,
            settings=dataclasses.replace(job.settings, model=model),
            resume_from=None,
            first_weights=None,
        ).replanned(
            ranks=1, zero_stage=0, accumulation=1, compiled=False, cuda_graphs=False, steps=1
        )
        with counting(like_cuda=job.plan.hardware.device == "cuda") as memory:
            yield alone, memory


def _largest(job: Job) -> Size:
    return max(job.corpus.shapes, key=math.prod)


def _latent_shape(job: Job, size: Size) -> tuple[int, int, int]:
    width, height = (side // job.base.vae_factor for side in size)
    return job.base.latent_channels, height, width


def _batch(job: Job, rows: int, size: Size | None = None) -> Batch:
    """A batch of zeros, by default in the run's largest shape."""
    base, cached, size = job.base, job.caching.components, size or _largest(job)
    latent = _latent_shape(job, size)
    image = (2 * latent[0], *latent[1:]) if "vae" in cached else (3, *size[::-1])
    text = np.zeros(base.text_shape, _FP32) if "text_encoder" in cached else job.tokenizer()("")
    conditions = base.text_conditions(text, base.text_shape[0])
    conditions |= base.image_conditions(size, (0, 0), size)
    shapes = image, (), latent, latent, *[(1, 1, 1)] * 5
    if job.corpus.loader.dataset[0].references:
        conditions[REFERENCE] = np.zeros(image, _FP32)
    conditions[HUBER_THRESHOLD] = np.zeros((1, 1, 1), _FP32)
    row = Batch._make([*(np.zeros(shape, _FP32) for shape in shapes), conditions])
    return row.map(lambda array: np.stack([array] * rows))


class _Zeros(StoredWeights):
    def __init__(self, base: PretrainedModel, component: str) -> None:
        shapes = meter.shapes(type(base), component, base.config(component))
        self.path = base.folder / component
        self._names = self._layouts = {name: (_FP32, shape) for name, shape in shapes.items()}

    def layouts(self) -> dict[str, Layout]:
        return self._layouts

    def __getitem__(self, name: str) -> Array:
        return placeholder(self._layouts[name])


def _weightless(base: PretrainedModel) -> PretrainedModel:
    """The same model, with weights that follow from its configs and take no memory."""
    zeros = cache(lambda component: _Zeros(base, component))
    members = {"weights": lambda _, component: zeros(component)}
    family: Any = type(type(base).__name__, (type(base),), members)
    own: PretrainedModel = family(
        **{x.name: getattr(base, x.name) for x in dataclasses.fields(base)}
    )
    return own
