"""The files of a diffusers folder."""

from collections.abc import Collection

TRAINABLE_PARTS = ("unet", "vae", "text_encoder")
WEIGHTED_PARTS = (*TRAINABLE_PARTS, "safety_checker")
WEIGHTLESS_PARTS = ("scheduler", "tokenizer", "feature_extractor")
INDEX = "model_index.json"


def weight_file_name(part: str, suffix: str, variant: str = "") -> str:
    """`suffix` is ".safetensors" or ".bin"; `variant` is "" or ".fp16"."""
    if part in ("unet", "vae"):
        return f"diffusion_pytorch_model{variant}{suffix}"
    return f"{'pytorch_model' if suffix == '.bin' else 'model'}{variant}{suffix}"


def best_weight_file(part: str, files: Collection[str]) -> str | None:
    """Of `files`, relative to the model's folder: full precision first, then safetensors."""
    choices = (
        f"{part}/{weight_file_name(part, suffix, variant)}"
        for variant in ("", ".fp16")
        for suffix in (".safetensors", ".bin")
    )
    return next((file for file in choices if file in files), None)


def is_description(file: str) -> bool:
    """Whether `file` is a config or vocabulary, as opposed to weights."""
    return file.endswith((".json", ".txt")) and ".index." not in file
