"""Describe images with one of transformers' image-to-text models."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers
from PIL.Image import Image

from latentloom.engines.pytorch.embedder import image_processor
from latentloom.system.errors import UserError

USUAL_INSTRUCTION = "Describe this image in one sentence."


class Captioner:
    def __init__(self, name: str, device: str, instruction: str | None, max_tokens: int) -> None:
        try:
            self._processor = transformers.AutoProcessor.from_pretrained(
                name, trust_remote_code=False
            )
            if not hasattr(self._processor, "image_processor"):
                # A plain encoder and decoder name no processor, so that was only the tokenizer.
                self._processor = transformers.TrOCRProcessor(
                    image_processor(name), self._processor
                )
            self._model = transformers.AutoModelForImageTextToText.from_pretrained(
                name, dtype=torch.float32 if device == "cpu" else "auto", trust_remote_code=False
            ).to(device)
        except (OSError, ValueError, ImportError) as error:
            raise UserError(
                f"Cannot load the captioning model {name}: {str(error).strip().splitlines()[0]}\n"
                "Give --model the name or the folder of an image-to-text model."
            ) from None
        self._instruction, self._max_tokens = instruction, max_tokens
        # Tiles are for reading documents. For a caption they take many times as long.
        if hasattr(self._processor.image_processor, "do_image_splitting"):
            self._processor.image_processor.do_image_splitting = False

    @torch.no_grad()
    def __call__(self, images: Sequence[Image]) -> list[str]:
        is_chat = bool(self._processor.chat_template)
        inputs = self._conversations(images) if is_chat else self._plain(images)
        inputs = inputs.to(self._model.device, self._model.dtype)
        tokens = self._model.generate(**inputs, max_new_tokens=self._max_tokens, do_sample=False)
        # A decoder-only model repeats its input first.
        given = inputs.get("input_ids")
        if given is not None and torch.equal(tokens[:, : given.shape[1]], given):
            tokens = tokens[:, given.shape[1] :]
        return list(self._processor.batch_decode(tokens, skip_special_tokens=True))

    def _plain(self, images: Sequence[Image]) -> Any:
        text = [self._instruction] * len(images) if self._instruction else None
        return self._processor(images=list(images), text=text, return_tensors="pt")

    def _conversations(self, images: Sequence[Image]) -> Any:
        question = {"type": "text", "text": self._instruction or USUAL_INSTRUCTION}
        self._processor.tokenizer.padding_side = "left"  # Each answer must follow its question.
        return self._processor.apply_chat_template(
            [
                [{"role": "user", "content": [{"type": "image", "image": x}, question]}]
                for x in images
            ],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"padding": True},
        )
