"""Recognize and name unsupported Stable Diffusion variants, which need other inputs or math."""

from collections.abc import Iterable, Mapping
from typing import Any

from latentloom.system.errors import UserError

_BY_EXTRA_CHANNELS = {
    1: "a depth-to-image model",
    3: "an upscaler",
    4: "an image-editing model, like InstructPix2Pix",
    5: "an inpainting model",
}
_BY_TENSOR = {
    "double_blocks.": "a relative of FLUX, or a part of one",
    "control_model.": "a ControlNet",
    "noise_augmentor.": "an unCLIP model",
}
_QUANTIZED = ("scaled_fp8", ".scale_weight", ".weight_scale", ".comfy_quant", ".absmax", ".SCB")
# The standard loss would train a model with any of these settings incorrectly.
_UNTRAINABLE = {
    ("unet", "time_cond_proj_dim"): "a guidance-distilled (LCM) UNet",
    ("vae", "latents_mean"): "normalized latents",
    ("vae", "latents_std"): "normalized latents",
    ("vae", "shift_factor"): "shifted latents",
}


def unsupported(model: object, what: str) -> UserError:
    return UserError(
        f"{model} is {what}. Only text-to-image models are supported, of the families in "
        "docs/recipes.md."
    )


def check_channels(model: object, inputs: int, latents: int) -> None:
    if inputs != latents:
        otherwise = f"a model with {inputs} input channels"
        raise unsupported(model, _BY_EXTRA_CHANNELS.get(inputs - latents, otherwise))


def check_tensors(model: object, names: Iterable[str]) -> None:
    for name in names:
        if what := next((what for piece, what in _BY_TENSOR.items() if piece in name), None):
            raise unsupported(model, what)
        if name.endswith(_QUANTIZED):
            raise quantized(model, name)


def quantized(model: object, evidence: str) -> UserError:
    return UserError(
        f"{model} is quantized with scales (it has {evidence}), which is not supported. Use its "
        "fp32, fp16, bf16 or plain fp8 version."
    )


def check_trainable(model: object, configs: Mapping[str, Mapping[str, Any]]) -> None:
    for (component, key), what in _UNTRAINABLE.items():
        if configs[component].get(key):
            raise UserError(f"{model} cannot be trained: it has {what} ({key} in its {component}).")
