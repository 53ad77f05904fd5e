"""Generate a grid of samples from the current weights, with a second copy of the model."""

from collections.abc import Mapping, Sequence

from PIL import Image

from latentloom.evaluation.saved_run import sampling_of
from latentloom.inference.generator import ImageGenerator
from latentloom.runs.job import Job
from latentloom.weights.files import Array

Rows = Sequence[Sequence[Image.Image]]


def generate_samples(job: Job, weights: Mapping[str, Array]) -> Rows:
    """A row for each prompt, with an image for each seed."""
    samples, patch = job.settings.train.samples, job.method.patch(weights, "The run")
    base, device = job.base.with_sampler(samples.sampler), job.plan.hardware.device
    generator = ImageGenerator(base, patch, safety_checker=False, eager=True, device=device)
    seeds, how = range(samples.seed, samples.seed + samples.num), sampling_of(job.settings)
    return [list(generator.generate(prompt, seeds, how)) for prompt in job.sample_prompts]


def as_grid(rows: Rows) -> Image.Image:
    width, height = rows[0][0].size
    grid = Image.new("RGB", (len(rows[0]) * width, len(rows) * height))
    for row, images in enumerate(rows):
        for column, image in enumerate(images):
            grid.paste(image, (column * width, row * height))
    return grid
