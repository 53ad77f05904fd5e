"""Reject subclasses of config classes that define methods which would never be called.

Config classes only describe a run, so nothing calls a subclass's `forward` or `__getitem__`.
"""

import inspect
from typing import Any

from latentloom.system.errors import UserError


def refuse_unused_methods(description: object) -> None:
    """A subclass may change defaults, override existing methods, and add helpers for them."""
    kinds = type(description).__mro__
    ours = next(kind for kind in kinds if kind.__module__.partition(".")[0] == "latentloom")
    members = (vars(kind).items() for kind in kinds if kind not in ours.__mro__)
    functions = {name: f for own in members for name, x in own if (f := _function(x))}
    called = set(dir(ours))
    for _ in functions:
        called |= {n for name in called & set(functions) for n in functions[name].__code__.co_names}
    if unused := sorted(set(functions) - called, key=lambda name: (name != "forward", name)):
        raise UserError(
            f"{kinds[0].__name__} defines {', '.join(unused[:5])}, which would never be called: "
            f"{ours.__name__} only describes a run, and latentloom builds the model and reads the "
            "data itself. Use its keys instead."
        )


def _function(member: Any) -> Any:
    function = getattr(member, "fget", None) or getattr(member, "__func__", member)
    return function if inspect.isfunction(function) else None
