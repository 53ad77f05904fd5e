"""The files of a diffusers folder."""

from collections.abc import Collection
from pathlib import Path

TEXT_PARTS = ("text_encoder", "text_encoder_2")
WEIGHTED_PARTS = ("unet", "vae", *TEXT_PARTS, "safety_checker")
WEIGHTLESS_PARTS = ("scheduler", "tokenizer", "tokenizer_2", "feature_extractor")
INDEX = "model_index.json"


def config_name(part: str) -> str:
    return "scheduler_config.json" if part == "scheduler" else "config.json"


def weight_file_name(part: str, suffix: str, variant: str = "") -> str:
    """`suffix` is ".safetensors" or ".bin"; `variant` is "" or such as ".fp16"."""
    if part in ("unet", "vae"):
        return f"diffusion_pytorch_model{variant}{suffix}"
    return f"{'pytorch_model' if suffix == '.bin' else 'model'}{variant}{suffix}"


def best_weight_file(part: str, files: Collection[str]) -> str | None:
    """Of the names in a part's folder: full precision first, then safetensors, then unsharded."""
    choices = (
        name
        for variant in ("", ".fp16", ".bf16")
        for suffix in (".safetensors", ".bin")
        for name in (
            weight_file_name(part, suffix, variant),
            f"{weight_file_name(part, suffix)}.index{variant}.json",
            f"{weight_file_name(part, suffix, variant)}.index.json",
        )
    )
    return next((file for file in choices if file in files), None)


def weight_file_in(folder: Path, part: str) -> Path | None:
    """The part's weights, or the index of their shards."""
    best = best_weight_file(part, [file.name for file in folder.glob("*")])
    return folder / best if best else None


def is_description(file: str) -> bool:
    """Whether `file` is a config or vocabulary, as opposed to weights."""
    return file.endswith((".json", ".txt")) and ".index." not in file
