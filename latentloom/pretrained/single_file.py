"""A .safetensors or .ckpt checkpoint, read in place as if it were a diffusers folder."""

import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from latentloom.errors import UserError
from latentloom.pretrained import hub, layout
from latentloom.pretrained.usage import Prediction, Usage
from latentloom.weights.files import Array, Shape, StoredWeights, WeightFile, Weights
from latentloom.weights.names import published_name
from latentloom.weights.original_names import TEXT_PREFIXES, Renaming

# Whose configs and tokenizer a file borrows. diffusers borrows from the same.
USUAL_CONFIGS = {
    "sd1": "stable-diffusion-v1-5/stable-diffusion-v1-5",
    "sd2": "stabilityai/stable-diffusion-2-1",
    "sdxl": "stabilityai/stable-diffusion-xl-base-1.0",
}
# Empty tensors by which the image UIs know these two settings.
V_MARK, ZERO_SNR_MARK = "v_pred", "ztsnr"
PREDICTION_KEY = "modelspec.prediction_type"
_PREDICTIONS: dict[str, Prediction] = {"v": "v_prediction", "epsilon": "epsilon"}
_JOINED = re.compile(r"(.+\.attn)\.in_proj_(weight|bias)")
_VAE_ATTENTION = re.compile(r".+\.attn_1\.(q|k|v|proj_out)\.weight")


def describe(path: Path, usage: Usage) -> tuple[Path, Usage]:
    """The folder with the file's configs, and `usage` with what the file itself says."""
    file = WeightFile(path)
    family = _family(file)
    said = "v" if V_MARK in file else file.metadata.get(PREDICTION_KEY, "")
    usage = dataclasses.replace(
        usage,
        prediction_type=usage.prediction_type or _PREDICTIONS.get(said),
        zero_terminal_snr=usage.zero_terminal_snr or ZERO_SNR_MARK in file,
    )
    if family == "sd2" and not (usage.prediction_type or usage.base_config):
        raise UserError(
            f"{path} does not say what it predicts. Set prediction_type: v_prediction for "
            "Stable Diffusion 2 at 768 px, or epsilon for its base models at 512 px."
        )
    source = usage.base_config or USUAL_CONFIGS[family]
    try:
        folder = hub.locate(source, weights=False)
    except UserError as error:
        raise UserError(
            f"{path} holds no configs or tokenizer. Set base_config to a diffusers model of the "
            f"same architecture, whose weights are not needed. {error}"
        ) from None
    return folder, usage


class Part(StoredWeights):
    """One part's tensors, under their published names and in their published shapes."""

    def __init__(self, path: Path, family: str, part: str, config: Mapping[str, Any]) -> None:
        self.path, self._file = path, WeightFile(path)
        if (own := _family(self._file)) != family:
            raise UserError(f"{path} is an {own} model, and its base_config is for {family}.")
        renaming = Renaming(family, part, config)
        self._origins: dict[str, tuple[str, int | None]] = {}  # the tensor, and which third of it
        for key in self._file:
            if not key.startswith(renaming.prefix):
                continue
            name = key.removeprefix(renaming.prefix)
            joined = _JOINED.fullmatch(name)
            pieces = [f"{joined[1]}.{x}_proj.{joined[2]}" for x in "qkv"] if joined else [name]
            for third, piece in enumerate(pieces):
                published = renaming.published(piece)
                # OpenCLIP's leftovers, such as the last layer that Stable Diffusion 2 never runs.
                if published != piece or not renaming.is_open_clip:
                    self._origins[published_name(part, published)] = key, third if joined else None
        if part == layout.TEXT_PARTS[0]:
            self._origins.pop("text_projection.weight", None)

    def __getitem__(self, name: str) -> Array:
        return self._published(name, self._file[self._origins[name][0]])

    def shapes(self) -> dict[str, Shape]:
        stored = self._file.shapes()
        return {
            name: self._published(name, np.broadcast_to(0, stored[key])).shape
            for name, (key, _) in self._origins.items()
        }

    def __contains__(self, name: object) -> bool:
        return name in self._origins

    def __iter__(self) -> Iterator[str]:
        return iter(self._origins)

    def __len__(self) -> int:
        return len(self._origins)

    def _published(self, name: str, array: Array) -> Array:
        key, third = self._origins[name]
        if third is not None:
            return np.split(array, 3)[third]
        if _VAE_ATTENTION.fullmatch(key):
            return array.reshape(array.shape[:2])
        return array.T if key.endswith(".text_projection") else array


def in_original_layout(weights: Mapping[str, Array], renaming: Renaming) -> Weights:
    """The reverse of `Part`."""
    arrays = {renaming.prefix + renaming.original(name): weights[name] for name in weights}
    for key in list(arrays):
        if _VAE_ATTENTION.fullmatch(key):
            arrays[key] = arrays[key][:, :, None, None]
        elif key.endswith(".text_projection"):
            arrays[key] = arrays[key].T
        elif query := re.fullmatch(r"(.+\.attn)\.q_proj\.(\w+)", key):
            thirds = [arrays.pop(f"{query[1]}.{x}_proj.{query[2]}") for x in "qkv"]
            arrays[f"{query[1]}.in_proj_{query[2]}"] = np.concatenate(thirds)
    return arrays


def _family(file: WeightFile) -> str:
    for (family, _), prefix in TEXT_PREFIXES.items():
        if any(key.startswith(prefix) for key in file):
            return family
    raise UserError(
        f"{file.path} is not a whole checkpoint of Stable Diffusion 1.x, 2.x or XL: it has none of "
        "their text encoders. A LoRA goes to --adapter, or to model.lora_weights."
    )
