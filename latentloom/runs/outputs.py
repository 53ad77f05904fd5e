"""How to recognize each thing that latentloom writes into a run's folder."""

from pathlib import Path

from latentloom.families.registry import families
from latentloom.system.ownership import Output, starts_with


def _has_our_card(folder: Path) -> bool:
    return b"latentloom" in (folder / "README.md").read_bytes()


def _names_our_classes(file: Path) -> bool:
    return b"_target_: latentloom." in file.read_bytes()


# A checkpoint is recognized by its file names alone, because a damaged one is still ours.
CHECKPOINT = Output(
    "a checkpoint",
    members=r"state\.json|(weights|optimizer|ema)(-\d{5}-of-\d{5})?\.safetensors"
    r"|\.partial-.*",
)
CONFIG = Output("a saved config", _names_our_classes)
SCORES = Output("a list of scores", starts_with(rb'{\s+"best": .*"scores": '))


def export() -> Output:
    """How to recognize an export. Its subfolders may be components of any installed family."""
    names = "|".join({x for family in families() for x in (*family.weighted(), *family.weightless)})
    return Output(
        "an export",
        _has_our_card,
        members=r"README\.md|model_index\.json|pytorch_lora_weights\.(safetensors|bin)"
        r"|learned_embeds(_2)?\.safetensors"
        rf"|({names})/([^/]+\.(json|txt)|(diffusion_pytorch_|adapter_)?model\.safetensors)",
    )
