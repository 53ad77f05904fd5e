"""The files of a diffusers folder."""

from collections.abc import Collection
from pathlib import Path

from latentloom.system.errors import UserError

INDEX, MODULAR_INDEX = "model_index.json", "modular_model_index.json"


def index_in(folder: Path) -> Path:
    """A model that has only a modular pipeline has an index of another name."""
    is_modular = (folder / MODULAR_INDEX).is_file() and not (folder / INDEX).is_file()
    return folder / (MODULAR_INDEX if is_modular else INDEX)


def config_name(component: str) -> str:
    return "scheduler_config.json" if component == "scheduler" else "config.json"


def weight_file_name(component: str, suffix: str, variant: str = "") -> str:
    """`suffix` is ".safetensors" or ".bin"; `variant` is empty or, for example, ".fp16"."""
    # Text encoders and the safety checker are transformers models, which use other file names.
    if not component.startswith(("text_encoder", "safety_checker")):
        return f"diffusion_pytorch_model{variant}{suffix}"
    return f"{'pytorch_model' if suffix == '.bin' else 'model'}{variant}{suffix}"


def best_weight_file(component: str, files: Collection[str]) -> str | None:
    """Choose among a component's files: prefer full precision, then safetensors, then unsharded."""
    choices = (
        name
        for variant in ("", ".fp16", ".bf16")
        for suffix in (".safetensors", ".bin")
        for name in (
            weight_file_name(component, suffix, variant),
            f"{weight_file_name(component, suffix)}.index{variant}.json",
            f"{weight_file_name(component, suffix, variant)}.index.json",
        )
    )
    return next((file for file in choices if file in files), None)


def weight_file_in(folder: Path, component: str) -> Path | None:
    """The component's weight file, or the index of its shards."""
    best = best_weight_file(component, [file.name for file in folder.glob("*")])
    return folder / best if best else None


def is_description(file: str) -> bool:
    """Whether `file` is a config or vocabulary, as opposed to weights."""
    return file.endswith((".json", ".txt", ".jinja", ".model")) and ".index." not in file


def require_weight_file(folder: Path, component: str) -> Path:
    if best := weight_file_in(folder, component):
        return best
    expected = weight_file_name(component, ".safetensors")
    raise UserError(f"{folder} has no {expected} or .bin. Download the model again.")
