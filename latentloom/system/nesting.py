"""Parse JSON and check YAML without letting a file's depth exhaust the stack or the memory."""

import json
from typing import Any

import yaml

from latentloom.system import limits


class TooDeep(ValueError):
    def __init__(self) -> None:
        super().__init__(f"it is nested more than {limits.NESTING} levels deep")


def parse_json(text: str | bytes) -> Any:
    try:
        level = [content := json.loads(text)]
    except RecursionError:
        raise TooDeep from None
    for _ in range(limits.NESTING + 1):
        groups = [
            x.values() if isinstance(x, dict) else x for x in level if type(x) in (dict, list)
        ]
        if not groups:
            return content
        level = [item for group in groups for item in group]
    raise TooDeep


def check_yaml(text: str | bytes) -> None:
    """Raise ValueError if the YAML is too deep or too large, or yaml.YAMLError if it is invalid.

    The check builds no objects, so aliases cost no memory.
    """
    values, by_anchor = 0, dict[str | None, tuple[int, int]]()
    # For each open group: its anchor, the values before it, and the deepest level within it.
    groups: list[list[Any]] = [[None, 0, 0]]
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            groups.append([event.anchor, values, len(groups)])
            by_anchor[event.anchor] = 1, limits.NESTING + 1  # A self-reference nests forever.
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, deepest = groups.pop()
            by_anchor[anchor] = values - before, deepest - len(groups) + 1
            groups[-1][2] = max(groups[-1][2], deepest)
        elif isinstance(event, yaml.AliasEvent):
            size, height = by_anchor.get(event.anchor, (1, 0))
            values += size
            groups[-1][2] = max(groups[-1][2], len(groups) - 1 + height)
        values += 1
        if groups[-1][2] > limits.NESTING:
            raise TooDeep
        if values > limits.YAML_VALUES:
            raise ValueError(f"it has more than {limits.YAML_VALUES:,} values")
