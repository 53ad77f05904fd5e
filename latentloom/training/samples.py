"""Generate a grid of samples from the current weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from PIL import Image

from latentloom.engines.interface import Engine
from latentloom.evaluation.saved_run import sampling_of
from latentloom.inference.generator import Sampler
from latentloom.runs.job import Job
from latentloom.weights.files import Array

Rows = Sequence[Sequence[Image.Image]]


def generate_samples(
    job: Job, engine: Engine, prompt_of: Callable[[str], Array], lean: bool
) -> Rows:
    """A row for each prompt, with an image for each seed. Every rank must call this."""
    samples, how = job.settings.train.samples, sampling_of(job.settings)
    base = job.base.with_sampler(samples.sampler)
    if (pipeline := engine.pipeline(base, in_tiles=lean)) is None:
        return []
    sampler, how = Sampler(base, pipeline, prompt_of), replace(how, batch_size=1) if lean else how
    seeds = range(samples.seed, samples.seed + samples.num)
    return [list(sampler.generate(prompt, seeds, how)) for prompt in job.sample_prompts]


def as_grid(rows: Rows) -> Image.Image:
    width, height = rows[0][0].size
    grid = Image.new("RGB", (len(rows[0]) * width, len(rows) * height))
    for row, images in enumerate(rows):
        for column, image in enumerate(images):
            grid.paste(image, (column * width, row * height))
    return grid
