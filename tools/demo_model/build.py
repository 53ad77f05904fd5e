"""Rebuild the built-in model and its subject's images, in the PyTorch environment.

    python tools/demo_model/build.py

The VAE is trained first. `latentloom train` then trains the UNet and the text encoder from random
weights, on captioned images. Each finished stage is kept in the work folder and not repeated.
"""

import argparse
import shutil
import sys
from pathlib import Path

import images
import numpy as np
import torch
from autoencoder import normalize_latents, train_autoencoder
from diffusers import AutoencoderKL
from untrained import write_untrained

from latentloom import cli
from latentloom.system import shipped

RECIPE = (
    "model.train_text_encoder=True",
    "optim.lr=2e-3",
    "optim.betas=(0.9,0.99)",
    "train.train_micro_batch_size=32",
    "train.warmup_ratio=0.03",
    "train.log_period=200",
    "train.amp.enabled=False",
    "train.activation_checkpoint.enabled=False",
    "dataloader.train.num_workers=1",
)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, default=Path("output/demo_model"))
    parser.add_argument("--out", type=Path, default=shipped.DEMO_MODEL.parent)
    parser.add_argument("--vae-steps", type=int, default=6000)
    parser.add_argument("--steps", type=int, default=10000)
    parser.add_argument("--images", type=int, default=30000)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    args = parser.parse_args()
    vae_folder, untrained, data, run = (args.work / n for n in ("vae", "untrained", "data", "run"))

    if not vae_folder.exists():
        torch.manual_seed(0)
        train_autoencoder(args.vae_steps, np.random.default_rng(0)).save_pretrained(vae_folder)
    if not untrained.exists():
        torch.manual_seed(1)
        rng = np.random.default_rng(1)
        vae = AutoencoderKL.from_pretrained(vae_folder)
        normalize_latents(vae, rng)
        images.write_captioned(data, args.images, rng)
        write_untrained(untrained, vae, rng)

    flags = (f"--model={untrained}", f"--data={data}", f"--size={images.SIZE}", f"--out={run}")
    length = f"train.train_iter={args.steps}"
    status = cli.main(
        ["train", "text_to_image", "--resume", *flags, *RECIPE, length, *args.overrides]
    )
    if status == 0:
        shutil.copytree(run / "model_sd_for_inference", args.out / "model", dirs_exist_ok=True)
        images.write_subject(args.out / "subject", np.random.default_rng(2))
    return status


if __name__ == "__main__":
    sys.exit(main())
