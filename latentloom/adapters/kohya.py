"""The names of kohya's LoRA files, which ComfyUI and A1111 read."""

from collections.abc import Iterable

from latentloom.families.pretrained import PretrainedModel
from latentloom.families.stable_diffusion.original_names import Renaming


def kohya_names(base: PretrainedModel, modules: Iterable[str]) -> dict[str, str]:
    """By qualified module name. For SDXL's UNet, kohya uses the original names."""
    renaming, names = Renaming(base.family, "unet", base.config("unet")), {}
    for module in modules:
        component, _, path = module.partition(".")
        if component == "unet":
            name = f"lora_unet_{renaming.original(path) if base.is_xl else path}"
        else:
            name = f"lora_te{base.text_encoders.index(component) + 1 if base.is_xl else ''}_{path}"
        names[module] = name.replace(".", "_")
    return names
