"""The names of kohya's LoRA files, which ComfyUI and A1111 read."""

from collections.abc import Iterable

from latentloom.pretrained.base_model import BaseModel
from latentloom.weights.original_names import Renaming

_TEXT_PREFIXES = {"text_encoder": ("lora_te", "lora_te1"), "text_encoder_2": ("lora_te2",)}


def kohya_names(base: BaseModel, modules: Iterable[str]) -> dict[str, list[str]]:
    """For each qualified module name, its spellings. kohya's own for this model is the first."""
    renaming, step = Renaming(base.family, "unet", base.config("unet")), -1 if base.is_xl else 1
    names = {}
    for module in modules:
        part, _, path = module.partition(".")
        if part == "unet":
            spellings = [f"lora_unet_{path}", f"lora_unet_{renaming.original(path)}"]
        else:
            spellings = [f"{prefix}_{path}" for prefix in _TEXT_PREFIXES[part]]
        names[module] = [spelling.replace(".", "_") for spelling in spellings[::step]]
    return names
