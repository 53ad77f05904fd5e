"""What the networks of the flow-matching families share."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from latentloom.families.flow import tokenizers
from latentloom.families.flow.architecture import FlowFamily
from latentloom.families.pretrained import Config
from latentloom.model.families.flow import text_encoders
from latentloom.model.families.flow.sampling import FlowPipeline
from latentloom.model.families.flow.vaes import Vae
from latentloom.model.families.interface import FamilyModel, FamilyPipeline, TextPart


class FlowModel(FamilyModel):
    """A subclass names its networks and writes `predict`. By default it has one language model."""

    base: FlowFamily
    transformer: ClassVar[Any]
    vae: ClassVar[Vae]
    normalizes_text: ClassVar[bool] = False  # whether the last hidden state passes the final norm

    @classmethod
    def from_config(cls, component: str, config: Config) -> Any:
        if component.startswith("text_encoder"):
            return text_encoders.from_config(config)
        return (cls.vae.network if component == "vae" else cls.transformer).from_config(config)

    def build(self, component: str) -> Any:
        module = super().build(component)
        if component == "text_encoder" and (states := self.base.text_layers):
            text_encoders.keep_layers(module, states[-1], self.normalizes_text)
        return module

    def drop_decoder(self, vae: Any) -> None:
        vae.decoder, vae.post_quant_conv = nn.Identity(), None

    def encode_images(self, vae: Any, pixels: Tensor) -> Tensor:
        return self.vae.encode(vae, pixels)

    def normalize(self, latents: Tensor) -> Tensor:
        """Encoding has done that, since one VAE's statistics are among its weights."""
        return latents

    def decode(self, vae: Any, latents: Tensor) -> Any:
        return self.vae.decode(vae, latents)

    def decode_in_tiles(self, vae: Any) -> None:
        self.vae.decode_in_tiles(vae, self.base.vae_factor)

    def overflow_in_fp16(self, vae: Any) -> list[Any]:
        return [vae.encoder]

    def run_text_encoder(self, component: str, encoder: Any, tokens: Tensor) -> TextPart:
        prefix, padding_id, states = self._text_settings
        whole = torch.cat([tokens.new_tensor(prefix).expand(len(tokens), -1), tokens], dim=1)
        inputs = self.text_inputs(whole)
        hidden = text_encoders.hidden_states(encoder, whole, states, padding_id, **inputs)
        return (hidden[:, len(prefix) :],)

    def text_inputs(self, tokens: Tensor) -> dict[str, Tensor]:
        """Any further arguments of the language model."""
        return {}

    @cached_property
    def _text_settings(self) -> tuple[list[int], int, tuple[int, ...]]:
        padding_id = tokenizers.load(self.base.folder_of(self.base.weightless[1])).pad_token_id
        prefix = getattr(self.base.caption_tokenizer(), "prefix", [])
        return prefix, padding_id, self.base.text_layers

    def blocks(self, module: Any) -> list[Any]:
        return [x for x in module.modules() if type(x).__name__.endswith(("Block", "coderLayer"))]

    def pipeline(
        self,
        components: Mapping[str, Any],
        safety_checker: bool,
        device: str,
        dtype: torch.dtype | None,
    ) -> FamilyPipeline:
        return FlowPipeline(self, self, components, device, dtype or torch.float32)

    # See `Sampled`.

    @property
    def embeds_guidance(self) -> bool:
        return False

    def schedule(self, latent_size: tuple[int, int], steps: int) -> dict[str, Any]:
        mu = self.base.resolution_shift.logarithm(latent_size)
        return {"sigmas": np.linspace(1, 1 / steps, steps), "mu": mu}

    def guided(self, positive: Tensor, negative: Tensor, scale: float) -> Tensor:
        return negative + scale * (positive - negative)
