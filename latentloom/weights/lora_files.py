"""LoRA weights in the spellings that diffusers and LiBai use, and their sum with a base weight."""

import json
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from latentloom.errors import UserError, listing
from latentloom.weights.files import Array, WeightFile, Weights, write_weights
from latentloom.weights.names import qualified_name

DIFFUSERS_FILE = "pytorch_lora_weights.safetensors"
ATTENTION_PROCESSOR_FILE = "pytorch_lora_weights.bin"

_KEY = re.compile(
    r"(?P<module>(?:unet|text_encoder)\..+?)\."
    r"(?:lora_(?P<letter>[AB])|lora(?:_linear_layer)?\.(?P<word>down|up))\.weight"
)
_PROCESSOR_KEY = re.compile(
    r"(?:unet\.)?(.+)\.processor\.(to_(?:q|k|v|out))_lora\.(down|up)\.weight"
)


@dataclass(frozen=True)
class Lora:
    """Each adapted module's change of weight is up @ down. Any alpha is already inside `up`."""

    pairs: dict[str, tuple[Array, Array]]  # qualified module name -> (down, up)

    @classmethod
    def from_weights(cls, weights: Mapping[str, Array], scale: float, source: object) -> "Lora":
        halves: dict[str, dict[bool, Array]] = defaultdict(dict)
        unknown = []
        for name in weights:
            if match := _KEY.fullmatch(_from_processor_key(name)):
                is_up = (match["letter"] or match["word"]) in ("B", "up")
                halves[qualified_name(match["module"])][is_up] = weights[name].astype(np.float32)
            else:
                unknown.append(name)
        unknown += [f"{module} (half a pair)" for module, h in halves.items() if len(h) != 2]
        if unknown or not halves:
            raise UserError(f"{source} is not a LoRA in diffusers' format:{listing(unknown)}")
        return cls({m: (h[False], h[True] * np.float32(scale)) for m, h in halves.items()})

    @classmethod
    def read(cls, path: Path, scale: float = 1.0) -> "Lora":
        """From a file, an export or a run's folder."""
        folders = (path, path / "model_sd_for_inference")
        names = (DIFFUSERS_FILE, ATTENTION_PROCESSOR_FILE)
        candidates = [path, *(folder / name for folder in folders for name in names)]
        found = next((file for file in candidates if file.is_file()), None)
        if found is None:
            raise UserError(f"{path} is neither a LoRA file nor a folder with {DIFFUSERS_FILE}.")
        file = WeightFile(found)
        lora = cls.from_weights(file, scale, found)
        if header := file.metadata.get("lora_adapter_metadata"):
            return lora._with_alphas(json.loads(header), found)
        return lora

    def write(self, folder: Path) -> None:
        weights: Weights = {}
        for module, (down, up) in self.pairs.items():
            weights |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
        write_weights(folder / DIFFUSERS_FILE, weights)

    def write_attention_processors(self, folder: Path) -> None:
        """The older format of `unet.load_attn_procs`, which has no place for a text encoder."""
        weights: Weights = {}
        for module in self.modules_of("unet"):
            attention, _, layer = module.removeprefix("unet.").removesuffix(".0").rpartition(".")
            for half, array in zip(("down", "up"), self.pairs[module], strict=True):
                weights[f"{attention}.processor.{layer}_lora.{half}.weight"] = array
        write_weights(folder / ATTENTION_PROCESSOR_FILE, weights)

    def modules_of(self, part: str) -> list[str]:
        return [module for module in self.pairs if module.startswith(f"{part}.")]

    def merged(self, module: str, weight: Array) -> Array:
        down, up = self.pairs[module]
        if (len(up), *down.shape[1:]) != weight.shape:
            raise UserError(f"The LoRA was trained on another architecture: {module} does not fit.")
        change = up.reshape(len(up), -1) @ down.reshape(len(down), -1)
        total: Array = weight.astype(np.float32) + change.reshape(weight.shape)
        return total

    def _with_alphas(self, header: Mapping[str, object], source: Path) -> "Lora":
        """Apply the alpha that diffusers' own trainers leave in the file's header."""
        for key, value in header.items():
            if value and key.endswith((".alpha_pattern", ".use_rslora")):
                raise UserError(f"{source} sets {key}, which is not supported.")
        pairs = {}
        for module, (down, up) in self.pairs.items():
            alpha = header.get(f"{module.partition('.')[0]}.lora_alpha", len(down))
            pairs[module] = down, up * np.float32(float(str(alpha)) / len(down))
        return Lora(pairs)


def _from_processor_key(name: str) -> str:
    if match := _PROCESSOR_KEY.fullmatch(name):
        attention, layer, half = match.groups()
        return f"unet.{attention}.{layer.replace('to_out', 'to_out.0')}.lora.{half}.weight"
    return name
