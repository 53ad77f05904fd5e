"""The networks of Stable Diffusion 3 and 3.5."""

from collections.abc import Sequence
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from latentloom.families.flow.flux1 import CLIP_TOKENS
from latentloom.families.pretrained import Config
from latentloom.model.families.clip import penultimate_and_pooled
from latentloom.model.families.flow import text_encoders
from latentloom.model.families.flow.base import FlowModel
from latentloom.model.families.flow.vaes import KlVae
from latentloom.model.families.interface import Conditions, TextPart


class StableDiffusion3Model(FlowModel):
    transformer, vae = diffusers.SD3Transformer2DModel, KlVae()

    @classmethod
    def from_config(cls, component: str, config: Config) -> Any:
        if component in ("text_encoder", "text_encoder_2"):
            return text_encoders.from_config(config, with_projection=True)
        return super().from_config(component, config)

    def run_text_encoder(self, component: str, encoder: Any, tokens: Tensor) -> TextPart:
        number = self.base.text_encoders.index(component)
        ids = tokens[:, 0].tensor_split([CLIP_TOKENS, 2 * CLIP_TOKENS], dim=1)[number].contiguous()
        return penultimate_and_pooled(encoder, ids) if number < 2 else (encoder(ids)[0],)

    def join_text(self, parts: Sequence[TextPart]) -> Tensor:
        *clips, (t5,) = parts
        hidden, pooled = (torch.cat(pair, dim=-1) for pair in zip(*clips, strict=True))
        hidden = nn.functional.pad(hidden, (0, t5.shape[-1] - hidden.shape[-1]))
        return text_encoders.with_pooled(torch.cat([hidden, t5], dim=1), pooled)

    def predict(
        self, denoiser: Any, noisy: Tensor, timestep: Tensor, conditions: Conditions
    ) -> Tensor:
        chunk = conditions["text"][:, 0]
        text, pooled = chunk[:, :-1], chunk[:, -1, : denoiser.config.pooled_projection_dim]
        velocity: Tensor = denoiser(noisy, text, pooled, timestep)[0]
        return velocity

    def schedule(self, latent_size: tuple[int, int], steps: int) -> dict[str, Any]:
        return {"num_inference_steps": steps, "mu": super().schedule(latent_size, steps)["mu"]}
