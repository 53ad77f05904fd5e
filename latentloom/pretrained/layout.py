"""The files of a diffusers folder."""

from collections.abc import Collection

TEXT_PARTS = ("text_encoder", "text_encoder_2")
WEIGHTED_PARTS = ("unet", "vae", *TEXT_PARTS, "safety_checker")
WEIGHTLESS_PARTS = ("scheduler", "tokenizer", "tokenizer_2", "feature_extractor")
INDEX = "model_index.json"


def config_name(part: str) -> str:
    return "scheduler_config.json" if part == "scheduler" else "config.json"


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
