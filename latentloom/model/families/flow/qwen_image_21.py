"""The networks of Qwen-Image 2.1."""

from typing import Any

import diffusers
import torch
from torch import Tensor
from torch.nn import functional

from latentloom.families.flow.objective import TIMESTEPS
from latentloom.families.flow.qwen_image_21 import QwenImage21
from latentloom.model.families.flow.base import FlowModel
from latentloom.model.families.flow.tokens import by_text_length, grid_of, packed, unpacked
from latentloom.model.families.flow.vaes import QwenVae
from latentloom.model.families.interface import Conditions

_TOKENS_PER_SLOT = 4  # The transformer's `img_mask` has one entry for this many image tokens.


class _RgbaVae(QwenVae):
    network = diffusers.AutoencoderKLQwenImage21

    def encode(self, vae: Any, pixels: Tensor) -> Tensor:
        opaque = functional.pad(pixels, (0, 0, 0, 0, 0, 1), value=1.0)
        return super().encode(vae, opaque)


class QwenImage21Model(FlowModel):
    base: QwenImage21
    transformer, vae = diffusers.QwenImage21Transformer2DModel, _RgbaVae()

    def predict(
        self, denoiser: Any, noisy: Tensor, timestep: Tensor, conditions: Conditions
    ) -> Tensor:
        """The image's position follows the text's, so the padding is left out of that count.

        Cutting the padding off instead would compile the blocks for every length of caption.
        """
        grid, padded = grid_of(noisy, 1), conditions["text"].shape[1]
        count, places = grid[0] * grid[1], torch.arange(padded, device=noisy.device)
        slots = torch.arange(padded + count // _TOKENS_PER_SLOT, device=noisy.device) >= padded

        def alike(latents: Tensor, timestep: Tensor, text: Tensor, length: int) -> Tensor:
            def positions(rope: Any, _inputs: Any, _padded: Tensor) -> Tensor:
                is_image = torch.arange(length + count, device=text.device) >= length
                own = rope.forward([(1, *grid)], is_image, text.device)
                return torch.cat([own[places.clamp(max=length - 1)], own[length:]])

            masks = (x.expand(len(text), -1) for x in (slots, places < length))
            inputs = timestep / TIMESTEPS, [[(1, *grid)]] * len(text), *masks
            with denoiser.pos_embed.register_forward_hook(positions):
                tokens = denoiser(packed(latents, 1), text, *inputs)[0]
            return unpacked(tokens[:, -count:], latents, 1)

        return by_text_length(alike, noisy, timestep, conditions)

    def schedule(self, latent_size: tuple[int, int], steps: int) -> dict[str, Any]:
        usual, levels = super().schedule(latent_size, steps), self.base.sample_levels
        return usual | {"sigmas": levels} if len(levels) == steps else usual
