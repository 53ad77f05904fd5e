"""The scoring models: DINO's class token, or CLIP's projections."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL.Image import Image

from latentloom.system.errors import UserError
from latentloom.weights.files import Array


class Embedder:
    def __init__(self, name: str, device: str) -> None:
        self._name, self._device = name, device
        try:
            self._model = transformers.AutoModel.from_pretrained(name).float().to(self._device)
            self._is_clip = hasattr(self._model, "get_text_features")
            if self._is_clip:
                self._tokenizer = transformers.AutoTokenizer.from_pretrained(name)
            self._prepare = image_processor(name)
        except (OSError, ValueError) as error:
            raise UserError(
                f"Cannot load the scoring model {name}: {str(error).splitlines()[0]}\n"
                "Give --dino or --clip (train.keep_best.dino or clip while training) another name "
                "or a folder, or none to go without."
            ) from None

    @torch.no_grad()
    def images(self, images: Sequence[Image]) -> Array:
        pixels = self._prepare(list(images), return_tensors="pt").pixel_values.to(self._device)
        if self._is_clip:
            return _unit(self._model.get_image_features(pixel_values=pixels).pooler_output)
        return _unit(self._model(pixel_values=pixels).last_hidden_state[:, 0])

    @torch.no_grad()
    def texts(self, texts: Sequence[str]) -> Array:
        if not self._is_clip:
            raise UserError(f"{self._name} has no text encoder. Pass --clip a CLIP model.")
        length = self._model.config.text_config.max_position_embeddings
        options = {
            "padding": True,
            "truncation": True,
            "max_length": length,
            "return_tensors": "pt",
        }
        tokens = self._tokenizer(list(texts), **options).to(self._device)
        return _unit(self._model.get_text_features(**tokens).pooler_output)


def image_processor(name: str) -> Any:
    """Use the Pillow backend, so that scores do not depend on whether torchvision is installed."""
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    return AutoImageProcessor.from_pretrained(name, backend="pil")


def _unit(vectors: torch.Tensor) -> Array:
    return np.asarray(torch.nn.functional.normalize(vectors).cpu())
