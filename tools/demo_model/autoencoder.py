"""Train the built-in model's VAE. It has its own loop: the trainer has no reconstruction loss."""

import numpy as np
import torch
from diffusers import AutoencoderKL
from images import SIZE, captioned, clutter

BATCH = 16
KL_WEIGHT = 2e-4


def pixel_batch(rng: np.random.Generator, count: int, clutter_share: float) -> torch.Tensor:
    drawn = [
        clutter(rng) if rng.random() < clutter_share else captioned(rng)[0] for _ in range(count)
    ]
    return torch.from_numpy(np.array(drawn)).permute(0, 3, 1, 2) / 127.5 - 1


def train_autoencoder(steps: int, rng: np.random.Generator) -> AutoencoderKL:
    vae = AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=(16, 24, 32),
        layers_per_block=1,
        norm_num_groups=4,
        sample_size=SIZE,
    )
    optimizer = torch.optim.AdamW(vae.parameters(), betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, 3e-3, total_steps=steps, pct_start=0.05, cycle_momentum=False
    )
    for step in range(steps):
        pixels = pixel_batch(rng, BATCH, clutter_share=0.7)
        posterior = vae.encode(pixels).latent_dist
        error = vae.decode(posterior.sample()).sample - pixels
        kl = posterior.kl().mean() / posterior.mean[0].numel()
        (error.square().mean() + 0.2 * error.abs().mean() + KL_WEIGHT * kl).backward()
        torch.nn.utils.clip_grad_norm_(vae.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        if step % 200 == 0:
            print(f"VAE step {step}/{steps}  error {error.abs().mean():.4f}", flush=True)
    return vae


@torch.no_grad()
def normalize_latents(vae: AutoencoderKL, rng: np.random.Generator) -> None:
    """Give the latents unit variance under the usual scaling factor, which onediff hard-codes."""
    latents = vae.encode(pixel_batch(rng, 512, clutter_share=0)).latent_dist.sample()
    gain = 1 / (latents.std() * vae.config.scaling_factor)
    mean, log_variance = slice(0, 4), slice(4, 8)
    vae.quant_conv.weight[mean] *= gain
    vae.quant_conv.bias[mean] *= gain
    vae.quant_conv.bias[log_variance] += 2 * gain.log()
    vae.post_quant_conv.weight /= gain
