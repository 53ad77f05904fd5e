"""The networks of FLUX 3 klein."""

from typing import Any

import diffusers
import torch
from torch import Tensor

from latentloom.families.flow.objective import TIMESTEPS
from latentloom.families.flow.tokenizers import PADDING
from latentloom.model.families.flow.base import FlowModel
from latentloom.model.families.flow.tokens import (
    by_text_length,
    image_positions,
    packed,
    text_positions,
    unpacked,
)
from latentloom.model.families.flow.vaes import Flux2Vae
from latentloom.model.families.interface import Conditions


class Flux3Model(FlowModel):
    transformer, vae = diffusers.Flux3Transformer2DModel, Flux2Vae()

    def build(self, component: str) -> Any:
        module = super().build(component)
        if component == self.base.denoiser:
            del module.mode_blocks["image_cond"]  # An eighth of the weights, which never run.
        return module

    def text_inputs(self, tokens: Tensor) -> dict[str, Tensor]:
        """The model was trained with all padding at position 1."""
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return {"position_ids": positions.where(tokens != PADDING, 1)}

    def predict(
        self, denoiser: Any, noisy: Tensor, timestep: Tensor, conditions: Conditions
    ) -> Tensor:
        def alike(latents: Tensor, timestep: Tensor, text: Tensor, length: int) -> Tensor:
            text = text[:, :length].contiguous()
            ids = image_positions(latents, 4) / 2, text_positions(text, 4, numbered=True)
            return unpacked(denoiser(packed(latents), text, timestep / TIMESTEPS, *ids)[0], latents)

        return by_text_length(alike, noisy, timestep, conditions)
