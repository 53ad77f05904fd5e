"""The model families that are installed, and which of them a model belongs to."""

import functools
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

from latentloom.families import hub, layout
from latentloom.families.flow import (
    flux1,
    flux2,
    flux3,
    krea2,
    qwen_image,
    qwen_image_21,
    sd3,
    z_image,
)
from latentloom.families.overrides import ModelOverrides
from latentloom.families.pretrained import PretrainedModel
from latentloom.families.stable_diffusion import members
from latentloom.system.errors import UserError, blaming
from latentloom.system.json_files import read_object

Family = type[PretrainedModel]
BUILT_IN: tuple[Family, ...] = (
    members.StableDiffusion1,
    members.StableDiffusion2,
    members.StableDiffusionXL,
    sd3.StableDiffusion3,
    flux1.Flux1,
    flux2.Flux2Klein,
    z_image.ZImage,
    krea2.Krea2,
    qwen_image.QwenImage,
    flux3.Flux3Klein,
    qwen_image_21.QwenImage21,
)
# Families register by entry point, because a function call would not reach every rank's process.
ENTRY_POINTS = "latentloom.families"


@functools.cache
def families() -> tuple[Family, ...]:
    """Other packages' families come first, so that they can claim a built-in family's models."""
    return *map(_load, entry_points(group=ENTRY_POINTS)), *BUILT_IN


def family_named(name: str) -> Family:
    if found := next((family for family in families() if family.family == name), None):
        return found
    raise UserError(f"No model family is called {name!r}. Install the package that provides it.")


def find_model(
    name: str,
    revision: str | None = None,
    overrides: ModelOverrides | None = None,
    *,
    weights: bool = True,
) -> PretrainedModel:
    """Find a model in a folder, in a single file or on the hub.

    With `weights=False`, only its configs are downloaded.
    """
    overrides, file = overrides or ModelOverrides(), None
    weighted = sorted({x for family in families() for x in family.weighted()}) if weights else ()
    folder = found = hub.locate(name, revision, weighted)
    commit = None if hub.is_local(name) else found.name
    if found.is_file():
        file, (folder, overrides) = found, _describe_file(found, overrides)
    elif overrides.base_config:
        raise UserError(f"{name} has its own configs. base_config is for a single file.")
    if not (commit or name.startswith("@")):
        name = str(found)
    if not layout.index_in(folder).is_file():
        raise UserError(
            f"{overrides.base_config or name} has no {layout.INDEX}, so it is not a whole "
            "diffusers model. Give a base model; a LoRA goes to --adapter."
        )
    with blaming(f"A config in {folder}"):
        model = _family_of(name, folder)(name, commit, folder, overrides, file).checked()
    if weights or commit is None:
        model.require_weights()
    return model


def _describe_file(path: Path, overrides: ModelOverrides) -> tuple[Path, ModelOverrides]:
    for family in sorted(families(), key=lambda family: family.explains_other_files):
        if description := family.describe_file(path, overrides):
            return description
    raise _unsupported(path, "of an unknown family")


def _family_of(name: str, folder: Path) -> Family:
    index = read_object(layout.index_in(folder))
    for family in families():
        if family.recognizes(folder, index):
            return family
    raise _unsupported(name, f"a {index.get('_class_name')}")


def _unsupported(model: object, what: str) -> UserError:
    *others, last = (family.title for family in families())
    return UserError(
        f"{model} is {what}. Only text-to-image models of {', '.join(others)} and {last} are "
        "supported."
    )


def _load(entry: EntryPoint) -> Family:
    try:
        family = entry.load()
    except (ImportError, AttributeError) as error:
        raise UserError(
            f"The model family {entry.value} is installed and cannot be imported ({error}). "
            "Repair or uninstall its package."
        ) from None
    if not (isinstance(family, type) and issubclass(family, PretrainedModel)):
        raise UserError(f"The model family {entry.value} is not a subclass of PretrainedModel.")
    return family
