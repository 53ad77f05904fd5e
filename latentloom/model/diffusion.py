"""Stable Diffusion as one module whose output is the training loss."""

from typing import Any

import torch
from torch import nn

from latentloom.data.batches import Batch
from latentloom.job import Job
from latentloom.model.encoders import embedding, load_encoder, posterior
from latentloom.model.lora import add_lora
from latentloom.model.parts import fill, load_part
from latentloom.weights.names import qualified_name

# By class name: their modules moved between the two stacks' releases.
_BLOCKS = ("ResnetBlock2D", "BasicTransformerBlock", "CLIPEncoderLayer")


class LatentDiffusion(nn.Module):
    """An encoder is None where the batch brings its output from the cache."""

    def __init__(self, unet: Any, vae: Any, text_encoder: Any, latent_scale: float) -> None:
        super().__init__()
        self.unet, self.vae, self.text_encoder = unet, vae, text_encoder
        self.latent_scale = latent_scale

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        """The mean loss over the rows of a `Batch`."""
        batch = Batch(*tensors)
        latent = batch.image if self.vae is None else posterior(self.vae, batch.image)
        mean, std = latent.chunk(2, dim=1)
        z = self.latent_scale * (mean + std * batch.posterior_noise)

        text = batch.text if self.text_encoder is None else embedding(self.text_encoder, batch.text)
        context = text.flatten(1, 2)
        noisy = batch.a * z + batch.s * batch.noise
        prediction = self.unet(noisy, batch.timestep, context, return_dict=False)[0].float()
        error = prediction - (batch.c_z * z + batch.c_noise * batch.noise)
        loss: torch.Tensor = (batch.weight * error * error).mean()
        return loss

    def trained(self) -> dict[str, Any]:
        """The trainable parameters, by qualified name and in that order."""
        named = {qualified_name(name): p for name, p in self.named_parameters() if p.requires_grad}
        return dict(sorted(named.items()))

    def blocks(self) -> list[Any]:
        """The repeated blocks that gradients pass: the units of checkpointing and compiling."""
        parts = (part for part in (self.unet, self.text_encoder) if part is not None)
        trained = (part for part in parts if any(p.requires_grad for p in part.parameters()))
        return [m for part in trained for m in part.modules() if type(m).__name__ in _BLOCKS]


def build_model(job: Job) -> LatentDiffusion:
    base, method = job.base, job.settings.model
    parts = {"unet": load_part(base, "unet")}
    for part in ("vae", "text_encoder"):
        parts[part] = None if part in job.caching.parts else load_encoder(base, part)
    model = LatentDiffusion(**parts, latent_scale=base.latent_scale)
    for part in method.trained_parts:
        if method.train_with_lora:
            add_lora(parts[part], part, method.rank, method.alpha, job.settings.train.seed)
        else:
            for parameter in parts[part].parameters():
                parameter.requires_grad = True
    if checkpoint := job.resume_from or job.first_weights:
        fill(model.trained(), checkpoint.weights, checkpoint.folder)
    # Dropout would draw from the framework's generator, which no two layouts share.
    return model.eval()
