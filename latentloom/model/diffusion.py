"""Stable Diffusion as one module whose output is the training loss."""

import math
from typing import Any

import torch
from torch import nn

from latentloom.data.batches import Batch
from latentloom.families.pretrained import PretrainedModel
from latentloom.families.stable_diffusion.names import qualified_name
from latentloom.model.boft import Rotations
from latentloom.model.encoders import conditions, embedding, posterior

# By class name: their modules moved between the two stacks' releases.
_BLOCKS = ("ResnetBlock2D", "BasicTransformerBlock", "CLIPEncoderLayer")


class LatentDiffusion(nn.Module):
    """An encoder is None where the batch brings its output from the cache."""

    def __init__(
        self,
        components: dict[str, Any],
        rotations: Rotations | None,
        base: PretrainedModel,
        trains_text: bool,
    ) -> None:
        super().__init__()
        self.unet: Any = components["unet"]
        self.vae: Any = components.get("vae")
        self.text_encoder: Any = components.get("text_encoder")
        self.text_encoder_2: Any = components.get("text_encoder_2")
        self.rotations = rotations
        self.latent_scale, self.pooled_width = base.latent_scale, base.pooled_width
        self.trains_text = trains_text

    def forward(self, *tensors: torch.Tensor | None) -> torch.Tensor:
        """The mean loss over the rows of a `Batch`."""
        batch = Batch(*tensors)
        if self.rotations is not None:
            self.rotations(None if batch.kept is None else batch.kept.mean(0))
        latent = batch.image if self.vae is None else posterior(self.vae, batch.image)
        mean, std = latent.chunk(2, dim=1)
        z = self.latent_scale * (mean + std * batch.posterior_noise)

        encoders = [e for e in (self.text_encoder, self.text_encoder_2) if e is not None]
        text = embedding(encoders, batch.text) if encoders else batch.text
        context, pooled = conditions(text, self.pooled_width)
        extra = {"added_cond_kwargs": {"text_embeds": pooled, "time_ids": batch.sizes}}
        noisy = batch.a * z + batch.s * batch.noise
        prediction = self.unet(
            noisy, batch.timestep, context, return_dict=False, **({} if pooled is None else extra)
        )[0]
        error = prediction.float() - (batch.c_z * z + batch.c_noise * batch.noise)
        loss: torch.Tensor = (batch.weight * error * error).mean()
        return loss

    def trained(self) -> dict[str, Any]:
        """The trainable parameters, by their names in a checkpoint and in that order."""
        named = {self.stored_name(n): p for n, p in self.named_parameters() if p.requires_grad}
        return dict(sorted(named.items()))

    def stored_name(self, path: str) -> str:
        if self.rotations is not None and path.startswith("rotations."):
            return self.rotations.names[path.removeprefix("rotations.")]
        return qualified_name(path.replace(".default", ""))  # PEFT's name for its one adapter

    def blocks(self) -> list[Any]:
        """The repeated blocks that gradients pass: the units of checkpointing and compiling."""
        text = (self.text_encoder, self.text_encoder_2) if self.trains_text else ()
        components = (component for component in (self.unet, *text) if component is not None)
        return [
            m
            for component in components
            for m in component.modules()
            if type(m).__name__ in _BLOCKS
        ]

    def costliest_blocks(self, share: float) -> list[Any]:
        """Those whose activations are largest: the narrowest, which see the most pixels."""

        def order(block: Any) -> tuple[bool, int]:
            width = min(p.shape[0] for p in block.parameters() if p.ndim == 1)
            return type(block).__name__ == "CLIPEncoderLayer", width

        blocks = sorted(self.blocks(), key=order)
        return blocks[: math.ceil(share * len(blocks))]
