"""Read the flags of kohya's scripts."""

import argparse
from typing import Any, NoReturn

from latentloom.config.importing.kohya.table import FLAGS
from latentloom.system.errors import UserError


class StrictParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{self.prog}: {message}.")


def parse(source: str, words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """The flags that were given, and the names of those that the scripts do not have."""
    parser = StrictParser(source, add_help=False)
    forms: dict[type, Any] = {bool: {"action": "store_true"}, list: {"nargs": "*"}}
    for name, option in FLAGS.items():
        parser.add_argument(f"--{name}", default=argparse.SUPPRESS, **forms.get(option.kind, {}))
    parsed, unknown = parser.parse_known_args(words)
    # Give only the flags' names, because their values may be secrets.
    names = [word.partition("=")[0] for word in unknown if word.startswith("--")]
    if unknown and not names:
        raise UserError(f"{source}: a value follows no flag. A value with spaces needs quotes.")
    return vars(parsed), names
