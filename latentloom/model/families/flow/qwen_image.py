"""The networks of Qwen-Image."""

from typing import Any

import diffusers
from torch import Tensor

from latentloom.families.flow.objective import TIMESTEPS
from latentloom.model.families.flow.base import FlowModel
from latentloom.model.families.flow.tokens import grid_of, packed, unpacked
from latentloom.model.families.flow.vaes import QwenVae
from latentloom.model.families.interface import Conditions


class QwenImageModel(FlowModel):
    transformer, vae, normalizes_text = diffusers.QwenImageTransformer2DModel, QwenVae(), True

    def predict(
        self, denoiser: Any, noisy: Tensor, timestep: Tensor, conditions: Conditions
    ) -> Tensor:
        text, shapes = (conditions["text"], conditions["text_mask"]), [[(1, *grid_of(noisy))]]
        return unpacked(denoiser(packed(noisy), *text, timestep / TIMESTEPS, shapes)[0], noisy)

    def guided(self, positive: Tensor, negative: Tensor, scale: float) -> Tensor:
        """Each token keeps the length that it has without guidance."""
        plain, guided = packed(positive), packed(super().guided(positive, negative, scale))
        lengths = plain.norm(dim=-1, keepdim=True) / guided.norm(dim=-1, keepdim=True)
        return unpacked(guided * lengths, positive)
