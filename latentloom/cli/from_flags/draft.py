"""A config being built: the keys to set on top of a recipe, and notes on what was not converted."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from latentloom.config.overrides import escaped
from latentloom.system import shipped

DATASET = "dataloader.train.dataset[0]"


class Call(NamedTuple):
    """A LazyCall. `target` is a name in latentloom, or a dotted path into another package."""

    target: str
    arguments: dict[str, Any]


class Reference(str):
    """A value that refers to another config key."""


@dataclass
class Draft:
    recipe: str
    keys: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def as_python(self, script: str) -> str:
        targets = sorted({x.target for x in self.keys.values() if isinstance(x, Call)})
        own = ["LazyCall", *(target for target in targets if "." not in target)]
        recipe = f"projects.Stable_Diffusion.configs.{shipped.RECIPE_FILES[self.recipe].stem}"
        lines = [
            f"# Converted from the flags of {script}.",
            *(f"# {note}" for note in self.notes),
            "",
            *(f"import {target.partition('.')[0]}" for target in targets if "." in target),
            f"from {recipe} import dataloader, graph, model, optim, train",
            "",
            f"from latentloom import {', '.join(own)}",
            "",
            f"dataset = {DATASET}",
        ]
        # Sorting assigns a whole section before any key inside it.
        order = ("model", "dataloader", "dataset", "optim", "graph", "train")
        for key in sorted(self.keys, key=lambda key: (order.index(key.partition(".")[0]), key)):
            lines.append(f"{key} = {_literal(self.keys[key])}")
        return "\n".join([*lines, ""])


def _literal(value: Any) -> str:
    if isinstance(value, Call):
        arguments = ", ".join(f"{name}={_literal(x)}" for name, x in value.arguments.items())
        return f"LazyCall({value.target})({arguments})"
    if isinstance(value, list):
        return f"[{', '.join(map(_literal, value))}]"
    if isinstance(value, str):
        return str(value) if isinstance(value, Reference) else repr(escaped(value))
    is_special = isinstance(value, float) and not math.isfinite(value)
    return f"float('{value}')" if is_special else repr(value)
