"""The networks of Krea 2."""

from typing import Any

import diffusers
import torch
from torch import Tensor

from latentloom.families.flow.objective import TIMESTEPS
from latentloom.model.families.flow.base import FlowModel
from latentloom.model.families.flow.tokens import image_positions, packed, text_positions, unpacked
from latentloom.model.families.flow.vaes import QwenVae
from latentloom.model.families.interface import Conditions

_DISTILLED_MU = 1.15


class Krea2Model(FlowModel):
    transformer, vae = diffusers.Krea2Transformer2DModel, QwenVae()

    def predict(
        self, denoiser: Any, noisy: Tensor, timestep: Tensor, conditions: Conditions
    ) -> Tensor:
        text = conditions["text"].unflatten(2, (denoiser.config.num_text_layers, -1))
        positions = torch.cat([text_positions(text, 3, numbered=False), image_positions(noisy, 3)])
        inputs = text, timestep / TIMESTEPS, positions, conditions["text_mask"]
        return unpacked(denoiser(packed(noisy), *inputs)[0], noisy)

    def schedule(self, latent_size: tuple[int, int], steps: int) -> dict[str, Any]:
        usual = super().schedule(latent_size, steps)
        return usual | {"mu": _DISTILLED_MU} if self.base.is_distilled else usual
