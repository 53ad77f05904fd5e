"""Every name under which a trainer may have stored a layer's adapter."""

from collections.abc import Iterable

from latentloom.families.pretrained import PretrainedModel
from latentloom.families.stable_diffusion.original_names import Renaming

_COMFY = "text_encoders_{}_transformer_"
_PREFIXES = {
    "unet": ("unet_", "lora_unet_", "lycoris_", "diffusion_model_", "model_diffusion_model_", ""),
    "text_encoder": (
        *("text_encoder_", "lora_te_", "lora_te1_", "clip_l_"),
        *map(_COMFY.format, ("clip_l", "clip_h")),
    ),
    "text_encoder_2": ("text_encoder_2_", "lora_te2_", "clip_g_", _COMFY.format("clip_g")),
}


class Spellings:
    """Dots and underscores count alike, since kohya's names turn the one into the other."""

    def __init__(self, base: PretrainedModel, modules: Iterable[str]) -> None:
        renaming = Renaming(base.family, "unet", base.config("unet"))
        self._modules: dict[str, str] = {}
        for module in modules:
            component, _, path = module.partition(".")
            other = (
                renaming.original(path) if component == "unet" else path.removeprefix("text_model.")
            )
            for prefix in _PREFIXES[component]:
                self._modules |= {_flat(prefix + own): module for own in (path, other)}

    def module(self, name: str) -> str | None:
        """The qualified name of the layer that `name` means."""
        return self._modules.get(_flat(name))


def _flat(name: str) -> str:
    return name.replace(".", "_")
