"""Read and write JSON and JSON Lines. A damaged file raises a user error that names it."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from latentloom.system.atomic import write_text
from latentloom.system.errors import UserError, blaming
from latentloom.system.nesting import parse_json
from latentloom.system.open_files import append


def read_json(file: Path) -> Any:
    try:
        return parse_json(file.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}.") from None


def read_object(file: Path) -> dict[str, Any]:
    if not isinstance(content := read_json(file), dict):
        raise UserError(f"{file} is damaged: it does not hold a JSON object.")
    return content


def write_json(file: Path, content: Any) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8", newline="\n")


def read_records(file: Path) -> list[dict[str, Any]]:
    records = []
    for line in file.read_bytes().splitlines() if file.exists() else ():
        with suppress(ValueError):  # A killed process can leave the last line incomplete.
            if isinstance(record := parse_json(line), dict):
                records.append(record)
    return records


def add_record(file: Path, record: dict[str, Any]) -> None:
    append(file, json.dumps(record) + "\n")


def keep_records(file: Path, keep: Callable[[dict[str, Any]], bool]) -> list[dict[str, Any]]:
    with blaming(file):
        kept = list(filter(keep, read_records(file)))
    write_text(file, "".join(json.dumps(record) + "\n" for record in kept))
    return kept
