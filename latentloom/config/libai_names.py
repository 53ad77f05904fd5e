"""Stand-ins for the LiBai and OneFlow modules that a config written for LiBai imports."""

from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from latentloom.config.datasets import DreamBoothDataset, TrainLoader, TXTDataset
from latentloom.config.lazy import LazyCall, instantiate
from latentloom.config.model import StableDiffusion
from latentloom.config.optimizer import AdamW, OptimizerParams
from latentloom.config.targets import SCHEDULES
from latentloom.system import shipped
from latentloom.system.errors import UserError

_DATASETS = {"TXTDataset": TXTDataset, "DreamBoothDataset": DreamBoothDataset}
_CONFIG_PACKAGES = {
    "configs": shipped.CONFIGS,
    "projects.Stable_Diffusion.configs": shipped.RECIPES,
}


def build_nlp_test_loader(**_: Any) -> NoReturn:
    raise UserError("Remove dataloader.test, and name held-out images in train.evaluation.data.")


def _members(get_config: Callable[[str], Any]) -> dict[str, dict[str, Any]]:
    """The members of each stand-in module, under LiBai's names."""
    config = {"LazyCall": LazyCall, "get_config": get_config, "instantiate": instantiate}
    loaders = {
        "build_nlp_train_loader": TrainLoader,
        "build_nlp_test_loader": build_nlp_test_loader,
    }
    optimizers = {"get_default_optimizer_params": OptimizerParams}
    schedules = {schedule.__name__: schedule for schedule in SCHEDULES}
    return {
        "libai.config": config,
        "libai.config.lazy": config,
        "libai.data": loaders,
        "libai.data.build": loaders,
        "libai.optim": optimizers,
        "libai.optim.build": optimizers,
        "libai.scheduler": schedules,
        "libai.scheduler.lr_scheduler": schedules,
        "projects.Stable_Diffusion.dataset": _DATASETS,
        "projects.Stable_Diffusion.modeling": {"StableDiffusion": StableDiffusion},
        "oneflow.optim": {"AdamW": AdamW},
    }


def stand_ins(get_config: Callable[[str], Any]) -> dict[str, ModuleType]:
    """Build the stand-in modules and their parents by dotted name, outside `sys.modules`."""
    modules: dict[str, ModuleType] = {}

    def module(name: str) -> ModuleType:
        if name not in modules:
            # The suffix keeps `from x import y` from falling back on a real, imported x.
            modules[name] = ModuleType(f"{name} (as latentloom provides it)")
            parent, _, child = name.rpartition(".")
            if parent:
                setattr(module(parent), child, modules[name])
        return modules[name]

    for name, members in _members(get_config).items():
        vars(module(name)).update(members)
    return modules


def known_without_import() -> dict[str, Any]:
    """Names that a config can use without an import, as the snippets in LiBai's instructions do.

    The tokenizer is only a string, because importing transformers would take seconds.
    """
    return _DATASETS | {
        "LazyCall": LazyCall,
        "build_nlp_train_loader": TrainLoader,
        "CLIPTokenizer": "transformers.CLIPTokenizer",
    }


def shipped_config(module: str) -> Path | None:
    """The shipped config that an absolute import such as `configs.common.train` names, if any."""
    for package, folder in _CONFIG_PACKAGES.items():
        if module.startswith(f"{package}."):
            parts = module.removeprefix(f"{package}.").split(".")
            file = folder.joinpath(*parts).with_suffix(".py")
            if file.is_file():
                return file
    return None
