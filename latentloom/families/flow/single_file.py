"""A transformer as one file under its original names, as ComfyUI's users have it."""

from pathlib import Path

import numpy as np

from latentloom.families.flow.renaming import Renaming
from latentloom.system.errors import UserError
from latentloom.weights.files import Array, Layout, StoredWeights, WeightFile
from latentloom.weights.lazy import Derivation, derived

_PREFIXES = "model.diffusion_model.", "diffusion_model.", ""
_SCALES = "weight_scale", "scale_weight"  # of a weight in fp8
# These say how ComfyUI would quantize the activations, or belong to formats that are not read.
_HINTS = "input_scale", "scale_input", "comfy_quant", "scaled_fp8"
_UNREAD = "weight_scale_2", "absmax", "SCB", "qweight"


def prefix_of(file: WeightFile, mark: str) -> str | None:
    """What precedes the transformer's names, if the file has the tensor `mark`."""
    return next((prefix for prefix in _PREFIXES if prefix + mark in file), None)


class TransformerFile(StoredWeights):
    """The transformer's tensors under diffusers' names."""

    def __init__(self, path: Path, mark: str, renaming: Renaming) -> None:
        self.path, file = path, WeightFile(path)
        prefix, layouts, own = prefix_of(file, mark) or "", file.layouts(), {}
        for key in (key for key in file if key.startswith(prefix)):
            layer, _, kind = key.rpartition(".")
            scales = [
                f"{layer}.{x}" for x in _SCALES if kind == "weight" and f"{layer}.{x}" in file
            ]
            is_packed = kind == "weight" and layouts[key][0].kind in "iu"
            if is_packed or kind in _UNREAD or any(np.prod(layouts[x][1]) > 1 for x in scales):
                raise UserError(
                    f"{path} is quantized in a way that is not supported (see {key}). Use its bf16 "
                    "or fp8 version, and set frozen_precision to save memory."
                )
            if kind not in (*_SCALES, *_HINTS):
                own[key.removeprefix(prefix)] = Derivation([key, *scales[:1]], _scaled)
        self._tensors = derived(derived(file, own), renaming.from_original(own))
        self._names = self._tensors.keys()

    def layouts(self) -> dict[str, Layout]:
        return dict(self._tensors.layouts())

    def __getitem__(self, name: str) -> Array:
        return self._tensors[name]


def _scaled(weight: Array, scale: Array | None = None) -> Array:
    return weight if scale is None else np.multiply(weight, scale.item(), dtype=np.float32)
