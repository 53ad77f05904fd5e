"""Follow a run whose folder was moved between Windows and another system."""

from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from typing import Any

from latentloom.config.overrides import escaped
from latentloom.system import host


def at_new_place(content: dict[Any, Any], file: Path) -> Any:
    """Point the paths under the run's old folder at the folder that now holds its config.

    Otherwise the other system's path would be read as a relative one, and start a new run there.
    """
    train = content.get("train")
    stored = train.get("output_dir") if isinstance(train, dict) else None
    if file.name != "config.yaml" or not isinstance(stored, str):
        return content
    old = (PurePosixPath if host.IS_WINDOWS else PureWindowsPath)(stored)
    if not old.is_absolute() or Path(stored).is_absolute():
        return content
    return _rebased(content, old, Path(escaped(str(file.absolute().parent))))


def _rebased(node: Any, old: PurePath, new: Path) -> Any:
    if isinstance(node, dict):
        return {name: _rebased(value, old, new) for name, value in node.items()}
    if isinstance(node, list):
        return [_rebased(item, old, new) for item in node]
    if isinstance(node, str) and (path := type(old)(node)).is_relative_to(old):
        return str(new.joinpath(*path.relative_to(old).parts))
    return node
