"""What a config written for LiBai gets when it imports LiBai or OneFlow."""

from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

import latentloom
from latentloom import shipped

_SCHEDULES = [name for name in latentloom.__all__ if name.startswith("Warmup")]
_LOADER_NAMES = {"build_nlp_train_loader": "TrainLoader"}
_OPTIMIZER_NAMES = {"get_default_optimizer_params": "OptimizerParams"}
_CONFIG_NAMES = {name: name for name in ("LazyCall", "get_config", "instantiate")}
# module -> {its name: latentloom's name}
_MODULES: dict[str, dict[str, str]] = {
    "libai.config": _CONFIG_NAMES,
    "libai.config.lazy": _CONFIG_NAMES,
    "libai.data": _LOADER_NAMES,
    "libai.data.build": _LOADER_NAMES,
    "libai.optim": _OPTIMIZER_NAMES,
    "libai.optim.build": _OPTIMIZER_NAMES,
    "libai.scheduler": {name: name for name in _SCHEDULES},
    "libai.scheduler.lr_scheduler": {name: name for name in _SCHEDULES},
    "projects.Stable_Diffusion.dataset": {n: n for n in ("TXTDataset", "DreamBoothDataset")},
    "projects.Stable_Diffusion.modeling": {"StableDiffusion": "StableDiffusion"},
    "oneflow.optim": {"AdamW": "AdamW"},
}
_CONFIG_PACKAGES = {
    "configs": shipped.CONFIGS,
    "projects.Stable_Diffusion.configs": shipped.RECIPES,
}


def build_nlp_test_loader(**_: Any) -> NoReturn:
    raise latentloom.UserError(
        "Remove dataloader.test, and name held-out pictures in train.evaluation.data."
    )


def stand_ins() -> dict[str, ModuleType]:
    """Fresh modules by dotted name, parents included. They never enter `sys.modules`."""
    modules: dict[str, ModuleType] = {}

    def module(name: str) -> ModuleType:
        if name not in modules:
            # The suffix keeps `from x import y` from falling back on a real, imported x.
            modules[name] = ModuleType(f"{name} (as latentloom provides it)")
            parent, _, child = name.rpartition(".")
            if parent:
                setattr(module(parent), child, modules[name])
        return modules[name]

    for name, members in _MODULES.items():
        vars(module(name)).update({old: getattr(latentloom, new) for old, new in members.items()})
    for name in ("libai.data", "libai.data.build"):
        vars(modules[name]).update(build_nlp_test_loader=build_nlp_test_loader)
    return modules


def known_without_import() -> dict[str, Any]:
    """What LiBai's instructions paste into a recipe. Importing transformers would take seconds."""
    own = {n: getattr(latentloom, n) for n in ("LazyCall", "TXTDataset", "DreamBoothDataset")}
    loader = {"build_nlp_train_loader": latentloom.TrainLoader}
    return own | loader | {"CLIPTokenizer": "transformers.CLIPTokenizer"}


def shipped_config(module: str) -> Path | None:
    """The file that an absolute import such as `configs.common.train` means, if it is ours."""
    for package, folder in _CONFIG_PACKAGES.items():
        if module.startswith(f"{package}."):
            file = folder.joinpath(*module.removeprefix(f"{package}.").split(".")).with_suffix(
                ".py"
            )
            if file.is_file():
                return file
    return None
