"""Textual inversion's files: a token's rows for each text encoder."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from latentloom.errors import UserError
from latentloom.pretrained.base_model import BaseModel
from latentloom.pretrained.layout import TEXT_PARTS
from latentloom.weights.files import Array, WeightFile, write_weights
from latentloom.weights.torch_zip import write_torch_zip

_DIFFUSERS_FILES = ("learned_embeds.safetensors", "learned_embeds_2.safetensors")
# With these keys, the token is the file's name.
_A1111, _KOHYA, _XL = "string_to_param.*", "emb_params", ("clip_l", "clip_g")

Rows = Mapping[str, Array]  # [vectors, width], by text part


def is_embedding(file: WeightFile) -> bool:
    return len(file) == 1 or _A1111 in file or set(file) == set(_XL)


def read(files: Sequence[WeightFile], base: BaseModel) -> dict[str, Rows]:
    first = files[0]
    own = next((keys for keys in ([_A1111], [_KOHYA], _XL) if keys[0] in first), None)
    token = first.path.stem if own else next(iter(first))
    found = [first[key] for key in own] if own else [file[next(iter(file))] for file in files]
    arrays = [np.atleast_2d(array).astype(np.float32) for array in found]
    widths = [base.text_width(part) for part in base.text_parts]
    if [array.shape for array in arrays] != [(len(arrays[0]), width) for width in widths]:
        shapes = " and ".join(str(array.shape) for array in arrays)
        raise UserError(
            f"{first.path} was trained on another architecture: its vectors are {shapes}, and "
            f"{base.name} needs a width of {' and '.join(map(str, widths))}."
        )
    return {token: dict(zip(base.text_parts, arrays, strict=True))}


def write_for_diffusers(folder: Path, token: str, rows: Rows) -> None:
    for part, name in zip(TEXT_PARTS, _DIFFUSERS_FILES, strict=True):
        if part in rows:
            write_weights(folder / name, {token: rows[part]})


def write_for_uis(file: Path, token: str, rows: Rows, updates: int) -> None:
    """A1111's own format for a .pt file, and kohya's for safetensors."""
    arrays = list(rows.values())
    if file.suffix == ".safetensors":
        write_weights(file, dict(zip(_XL if arrays[1:] else [_KOHYA], arrays, strict=True)))
    elif arrays[1:]:
        raise UserError("The UIs read SDXL's embeddings from safetensors. Pass --out such a name.")
    else:
        content = {"string_to_token": {"*": 265}, "string_to_param": {"*": arrays[0]}}
        about = {"name": token, "step": updates, "sd_checkpoint": None, "sd_checkpoint_name": None}
        write_torch_zip(file, content | about)
