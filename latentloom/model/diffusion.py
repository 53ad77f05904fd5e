"""Stable Diffusion as one module whose output is the training loss."""

from typing import Any

import torch
from torch import nn

from latentloom.data.batches import Batch
from latentloom.job import Job
from latentloom.model.lora import add_lora
from latentloom.model.parts import fill, load_parts
from latentloom.weights.names import qualified_name

# By class name: their modules moved between the two stacks' releases.
_UNET_BLOCKS = ("ResnetBlock2D", "BasicTransformerBlock")
_TEXT_BLOCKS = ("CLIPEncoderLayer",)


class LatentDiffusion(nn.Module):
    def __init__(self, unet: Any, vae: Any, text_encoder: Any, latent_scale: float) -> None:
        super().__init__()
        self.unet, self.vae, self.text_encoder = unet, vae, text_encoder
        self.latent_scale = latent_scale
        del vae.decoder, vae.post_quant_conv

    def forward(self, *tensors: torch.Tensor) -> torch.Tensor:
        """The mean loss over the rows of a `Batch`."""
        batch = Batch(*tensors)
        moments = self.vae.quant_conv(self.vae.encoder(batch.pixels)).float()
        mean, log_variance = moments.chunk(2, dim=1)
        std = (log_variance.clamp(-30, 20) / 2).exp()
        z = self.latent_scale * (mean + std * batch.posterior_noise)

        text = self.text_encoder(batch.tokens, return_dict=False)[0]
        noisy = batch.a * z + batch.s * batch.noise
        prediction = self.unet(noisy, batch.timestep, text, return_dict=False)[0].float()
        error = prediction - (batch.c_z * z + batch.c_noise * batch.noise)
        loss: torch.Tensor = (batch.weight * error * error).mean()
        return loss

    def trained(self) -> dict[str, Any]:
        """The trainable parameters, by qualified name and in that order."""
        named = {qualified_name(name): p for name, p in self.named_parameters() if p.requires_grad}
        return dict(sorted(named.items()))

    def blocks(self) -> list[Any]:
        """The repeated blocks that gradients pass: the units of checkpointing and compiling."""
        text_is_trained = any(p.requires_grad for p in self.text_encoder.parameters())
        kinds = _UNET_BLOCKS + (_TEXT_BLOCKS if text_is_trained else ())
        modules = [*self.unet.modules(), *self.text_encoder.modules()]
        return [module for module in modules if type(module).__name__ in kinds]


def build_model(job: Job) -> LatentDiffusion:
    base, method = job.base, job.settings.model
    parts = load_parts(base)
    model = LatentDiffusion(**parts, latent_scale=base.latent_scale)
    wanted = {"unet": True, "text_encoder": method.train_text_encoder, "vae": method.train_vae}
    for part in filter(wanted.get, parts):
        if method.train_with_lora:
            add_lora(parts[part], part, method.rank, method.alpha, job.settings.train.seed)
        else:
            for parameter in parts[part].parameters():
                parameter.requires_grad = True
    if checkpoint := job.resume_from or job.first_weights:
        fill(model.trained(), checkpoint.weights, checkpoint.folder)
    # Dropout would draw from the framework's generator, which no two layouts share.
    return model.eval()
