"""The form for a new run: its fields, and the `train` command that it stands for."""

import inspect
import json
import re
from collections.abc import Iterator
from typing import Any

from pydantic import BaseModel

import latentloom
from latentloom import demo
from latentloom.config.files import load_config, resolve
from latentloom.config.lazy import TARGET
from latentloom.config.overrides import escaped
from latentloom.studio.workspace import Workspace, checked_name
from latentloom.system.errors import UserError
from latentloom.system.shipped import DEMO_MODEL_NAME, RECIPE_FILES

FLAGS = (
    *("trigger", "prompt", "class-data", "class-prompt", "sample-prompt", "size", "steps"),
    *("epochs", "lr", "rank", "batch", "optimizer", "lr-scheduler", "vram"),
)
# The first four name code, and the form's main fields set the others.
_NOT_OFFERED = {TARGET, "function", "source", "tokenizer", "output_dir", "model_path"}
_NOT_OFFERED |= {"folder_name", "foloder_name", "instance_data_root"}
# Any other text might be a path, and is checked as one.
_TEXT = re.compile(r"(prompts?|trigger|_token|templates|wandb_\w+)$")


class FieldError(UserError):
    def __init__(self, field: str, message: object) -> None:
        super().__init__(str(message))
        self.field = field


class RunForm(BaseModel):
    recipe: str
    model: str
    data: str
    name: str
    flags: dict[str, str] = {}
    keys: dict[str, str] = {}

    def arguments(self, workspace: Workspace) -> list[str]:
        offered, field = keys_of(self.recipe, self.model), "data"
        try:
            if not self.data:
                raise UserError("Choose a dataset.")
            data = workspace.label(workspace.dataset(self.data))
            field = "model"
            if not self.model:
                raise UserError("Name a model on the Hugging Face Hub, a folder or a file.")
            _check_place(self.model, workspace)
            field = "name"
            workspace.resolve(out := f"output/{checked_name(self.name)}")
            model = "--demo" if self.model == DEMO_MODEL_NAME else f"--model={self.model}"
            words = ["train", self.recipe, model, f"--data={data}", f"--out={out}"]
            for field, text in self.flags.items():
                if field not in FLAGS:
                    raise UserError(f"The studio has no setting {field}.")
                words += [f"--{field}={_checked(field, text, workspace)}"] * bool(text)
            for field, text in self.keys.items():
                if field not in offered:
                    raise UserError(f"The studio cannot set {field}.")
                words += [f"{field}={_literal(field, text, workspace)!r}"] if text else []
        except UserError as error:
            raise FieldError(field, error) from None
        return words

    def blamed_field(self, message: str) -> str | None:
        """The field that an error of `train` is about, if the message names one."""
        given = {key: re.escape(key) for key, text in self.keys.items() if text}
        given |= {flag: f"--{flag}" for flag in FLAGS}
        given |= {"name": "--out", "model": "--model|no model", "data": "--data|The data"}
        found = {x: re.search(rf"({pattern})(?![\w-])", message) for x, pattern in given.items()}
        places = {field: match.start() for field, match in found.items() if match}
        return min(places, key=places.__getitem__, default=None)


def keys_of(recipe: str, model: str) -> dict[str, Any]:
    """Every key that the form offers, with the recipe's value."""
    if recipe not in RECIPE_FILES:
        raise FieldError("recipe", f"There is no recipe {recipe!r}.")
    config = load_config(recipe)
    if model == DEMO_MODEL_NAME:
        demo.apply(config)
    return dict(_leaves(resolve(config), ""))


def _leaves(node: dict[str, Any], path: str) -> Iterator[tuple[str, Any]]:
    # A config leaves out the arguments that it does not change.
    unset = {}
    if kind := getattr(latentloom, node.get(TARGET, "").removeprefix("latentloom."), None):
        for name, parameter in inspect.signature(kind).parameters.items():
            if name not in node and _is_plain(parameter.default):
                unset[name] = parameter.default
    for name, value in (node | unset).items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{path}{name}.")
        elif isinstance(value, list) and value and isinstance(value[0], dict):
            yield from _leaves(value[0], f"{path}{name}[0].")
        elif name not in _NOT_OFFERED:
            yield path + name, value


def _is_plain(value: object) -> bool:
    return value is None or isinstance(value, str | int | float)


def _literal(key: str, text: str, workspace: Workspace) -> Any:
    """A number, a text or a list of them, and so never a group of keys, which could name code."""
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = {"True": True, "False": False, "None": None}.get(text, text)
    items = value if isinstance(value, list) else [value]
    if not all(map(_is_plain, items)):
        raise UserError('Give a number, a text, or a list such as ["a", "b"].')
    items = [escaped(_checked(key, x, workspace)) if isinstance(x, str) else x for x in items]
    return items if isinstance(value, list) else items[0]


def _checked(field: str, text: str, workspace: Workspace) -> str:
    if "\0" in text:
        raise UserError("A setting cannot have a null character.")
    if text and not _TEXT.search(field):
        _check_place(text, workspace)
    return text


def _check_place(text: str, workspace: Workspace) -> None:
    """A name on the hub passes, as it reads like a path under the first folder."""
    if re.search(r"[{*?]", text):
        raise UserError("The studio takes no patterns. Name a folder or a file.")
    if workspace.resolve(text).is_dir():
        workspace.dataset(text)
