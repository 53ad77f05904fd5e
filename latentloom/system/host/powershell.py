"""Quote the words of a command so that it can be pasted into PowerShell."""

import re

_PLAIN = re.compile(r"[\w.\\/:-]+", re.ASCII)
# PowerShell also takes typographic apostrophes as quotes.
_QUOTE = re.compile("['\u2018-\u201b]")


def quoted(word: str) -> str:
    return word if _PLAIN.fullmatch(word) else "'" + _QUOTE.sub(r"\g<0>\g<0>", word) + "'"


def quoted_program(path: str) -> str:
    """Without the call operator, a quoted first word is only a string."""
    return path if quoted(path) == path else f"& {quoted(path)}"
