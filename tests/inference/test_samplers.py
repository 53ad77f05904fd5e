"""Each sampler, at a size that is not square, against the stock pipeline with that scheduler."""

import numpy as np
import pytest

from latentloom import UserError, generate
from latentloom.families.stable_diffusion.samplers import SAMPLERS
from latentloom.system.randomness import Stream, generator

STOCK = {
    "ddim": ("DDIMScheduler", dict(clip_sample=False)),
    "pndm": ("PNDMScheduler", {}),
    "euler": ("EulerDiscreteScheduler", {}),
    "euler_ancestral": ("EulerAncestralDiscreteScheduler", {}),
    "heun": ("HeunDiscreteScheduler", {}),
    "dpmpp_2m": ("DPMSolverMultistepScheduler", {}),
    "dpmpp_2m_karras": ("DPMSolverMultistepScheduler", dict(use_karras_sigmas=True)),
    "dpmpp_2m_sde": ("DPMSolverMultistepScheduler", dict(algorithm_type="sde-dpmsolver++")),
    "uni_pc": ("UniPCMultistepScheduler", {}),
}


@pytest.mark.engine("torch")
@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_sampler_is_diffusers_own(sampler, families):
    import diffusers
    import torch

    pipe = diffusers.StableDiffusionPipeline.from_pretrained(families / "sd1")
    name, keys = STOCK[sampler]
    pipe.scheduler = getattr(diffusers, name).from_config(pipe.scheduler.config, **keys)
    shape = 1, 4, 16 // pipe.vae_scale_factor, 24 // pipe.vae_scale_factor
    noise = torch.from_numpy(generator(3, Stream.GENERATION).standard_normal(shape, np.float32))
    seeded = dict(latents=noise, generator=torch.Generator().manual_seed(3))
    (expected,) = pipe("a cross", 16, 24, num_inference_steps=4, **seeded).images
    (ours,) = generate(families / "sd1", "a cross", seed=3, steps=4, size="24x16", sampler=sampler)
    assert ours.size == (24, 16) and np.abs(np.asarray(ours, int) - expected).max() <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(sampler="euler_b"), "It has ddim, pndm, euler"),
        (dict(size="32 by 32"), "WIDTHxHEIGHT"),
        (dict(size="32x0"), "size must be at least 8"),
        (dict(size=(32, 36)), "multiple of 8"),
    ],
)
def test_a_wrong_sampler_or_size_is_refused(options, message):
    with pytest.raises(UserError, match=message):
        next(generate("@demo", "a cross", **options))
