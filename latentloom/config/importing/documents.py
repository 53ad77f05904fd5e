"""Read the TOML, JSON and text files of other trainers, which are often written on Windows."""

import codecs
import os
import sys
from pathlib import Path
from typing import Any

from latentloom.system.errors import UserError
from latentloom.system.nesting import parse_json

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

SUFFIXES = (".toml", ".json")
BACKSLASHES = "In TOML, write a path that has backslashes in 'single quotes', or use / instead."


def read_text(file: Path) -> str:
    try:
        content = file.read_bytes()
        is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return content.decode("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeError:
        raise UserError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


def read_document(file: Path) -> Any:
    """The content of a JSON file, or else of a TOML file."""
    text, is_json = read_text(file), file.suffix.lower() == ".json"
    try:
        return parse_json(text) if is_json else tomllib.loads(text)
    except RecursionError:
        raise UserError(f"{file} is nested too deeply.") from None
    except ValueError as error:
        hint = f" {BACKSLASHES}" if "\\" in text and not is_json else ""
        kind = "JSON" if is_json else "TOML"
        raise UserError(f"{file} is not valid {kind}: {error}.{hint}") from None


def read_table(file: Path) -> dict[str, Any]:
    if not isinstance(content := read_document(file), dict):
        raise UserError(f"{file} must hold settings by name, not a {type(content).__name__}.")
    return content


def native_path(path: str) -> str:
    """Read backslashes as separators, unless a file here really has one in its name."""
    return path if os.path.exists(path) else path.replace("\\", "/")


def find_file(path: str, folder: Path) -> Path | None:
    """A file that a config in `folder` names. Files that moved together are found beside it."""
    places = os.path.expanduser(path), folder / path, folder / Path(path).name
    return next((Path(place) for place in places if os.path.isfile(place)), None)
