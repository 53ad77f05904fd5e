"""The networks of Z-Image."""

from typing import Any

import diffusers
import torch
from torch import Tensor

from latentloom.families.flow.objective import TIMESTEPS
from latentloom.model.families.flow.base import FlowModel
from latentloom.model.families.flow.tokens import by_text_length
from latentloom.model.families.flow.vaes import KlVae
from latentloom.model.families.interface import Conditions


class ZImageModel(FlowModel):
    transformer, vae = diffusers.ZImageTransformer2DModel, KlVae()

    def predict(
        self, denoiser: Any, noisy: Tensor, timestep: Tensor, conditions: Conditions
    ) -> Tensor:
        """This transformer's time runs from noise to image, and so does its velocity."""

        def alike(latents: Tensor, timestep: Tensor, text: Tensor, length: int) -> Tensor:
            frames, time = (
                list(latents[:, :, None].contiguous()),
                (TIMESTEPS - timestep) / TIMESTEPS,
            )
            return -torch.stack(denoiser(frames, time, list(text[:, :length]))[0]).squeeze(2)

        return by_text_length(alike, noisy, timestep, conditions)
