"""Generate a grid of samples from the current weights, with a second copy of the model."""

from collections.abc import Mapping

from PIL import Image

from latentloom.inference.generator import ImageGenerator, Sampling
from latentloom.runs.job import Job
from latentloom.weights.files import Array


def sampling_of(job: Job) -> Sampling:
    samples = job.settings.train.samples
    return Sampling(
        samples.steps, job.corpus.loader.size, samples.guidance, samples.negative_prompt
    )


def generate_grid(job: Job, weights: Mapping[str, Array]) -> Image.Image:
    samples, size = job.settings.train.samples, job.corpus.loader.size
    patch = job.method.patch(weights, "The run")
    device = job.plan.hardware.device
    generator = ImageGenerator(job.base, patch, safety_checker=False, eager=True, device=device)
    grid = Image.new("RGB", (samples.num * size, len(samples.prompts) * size))
    seeds = range(samples.seed, samples.seed + samples.num)
    for row, prompt in enumerate(samples.prompts):
        for column, image in enumerate(generator.generate(prompt, seeds, sampling_of(job))):
            grid.paste(image, (column * size, row * size))
    return grid
