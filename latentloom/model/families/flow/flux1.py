"""The networks of FLUX.1."""

from collections.abc import Sequence
from typing import Any

import diffusers
import torch
from torch import Tensor

from latentloom.families.flow.flux1 import CLIP_TOKENS, Flux1
from latentloom.families.flow.objective import TIMESTEPS
from latentloom.model.families.flow import text_encoders
from latentloom.model.families.flow.base import FlowModel
from latentloom.model.families.flow.sampling import GUIDANCE
from latentloom.model.families.flow.tokens import image_positions, packed, text_positions, unpacked
from latentloom.model.families.flow.vaes import KlVae
from latentloom.model.families.interface import Conditions, TextPart


class Flux1Model(FlowModel):
    base: Flux1
    transformer, vae = diffusers.FluxTransformer2DModel, KlVae()

    def run_text_encoder(self, component: str, encoder: Any, tokens: Tensor) -> TextPart:
        if component == "text_encoder":
            return (encoder(tokens[:, 0, :CLIP_TOKENS].contiguous()).pooler_output,)
        return (encoder(tokens[:, 0, CLIP_TOKENS:].contiguous())[0],)

    def join_text(self, parts: Sequence[TextPart]) -> Tensor:
        (pooled,), (hidden,) = parts
        return text_encoders.with_pooled(hidden, pooled)

    def predict(
        self, denoiser: Any, noisy: Tensor, timestep: Tensor, conditions: Conditions
    ) -> Tensor:
        """Training gives a guidance of 1, so that the model keeps the guidance it has learned."""
        config, chunk = denoiser.config, conditions["text"][:, 0]
        text, pooled = chunk[:, :-1], chunk[:, -1, : config.pooled_projection_dim]
        guidance = conditions.get(GUIDANCE, torch.ones_like(timestep))
        ids = image_positions(noisy, 3), text_positions(text, 3, numbered=False)
        inputs = (
            text,
            pooled,
            timestep / TIMESTEPS,
            *ids,
            guidance if config.guidance_embeds else None,
        )
        return unpacked(denoiser(packed(noisy), *inputs)[0], noisy)

    @property
    def embeds_guidance(self) -> bool:
        return self.base.embeds_guidance
