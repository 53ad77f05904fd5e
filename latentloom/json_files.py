"""JSON files, with a damaged one reported by name."""

import json
from pathlib import Path
from typing import Any

from latentloom.errors import UserError


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from None
    except ValueError as error:
        raise UserError(f"{file} is not valid JSON: {error}.") from None


def write_json(file: Path, content: Any) -> None:
    file.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
