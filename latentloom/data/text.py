"""Decode text and captions in the forms that editors and spreadsheets save."""

import codecs

from latentloom.system import limits

# UTF-32 comes first, because its little-endian byte order mark (BOM) starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class NotText(ValueError):
    """The message continues a sentence that starts with the file's name."""


def decode_text(content: bytes) -> str:
    """Decode Unicode text. Legacy code pages are refused: the bytes do not say which was used."""
    encoding = next((name for mark, name in _MARKS if content.startswith(mark)), None)
    try:
        text = content.decode(encoding or _unmarked(content))
    except UnicodeError as error:
        line = content.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise NotText(f"is not UTF-8 or UTF-16 text (line {line}); save it as UTF-8") from None
    # Concatenated files have a BOM in the middle, and DOS ends a file with Ctrl-Z.
    text = text.replace("\ufeff", "").rstrip("\x1a\0")
    if "\0" in text or text.startswith("{\\rtf"):
        raise NotText("is not plain text; save it as plain UTF-8")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def as_captions(value: object) -> tuple[str, ...]:
    """The captions in a file, cell or field, with line breaks kept. A list holds alternatives."""
    if isinstance(value, list | tuple):
        return tuple(caption for item in value for caption in as_captions(item))
    if isinstance(value, bytes):
        value = decode_text(value)
    if isinstance(value, dict):
        raise NotText("holds a group of fields, not a caption")
    if value is None or value != value:  # pandas writes NaN for an empty cell.
        return ()
    try:
        str(value).encode()
    except UnicodeError:
        raise NotText("holds half of a character") from None
    lines = (" ".join(line.split()) for line in str(value).split("\n"))
    return (caption,) if (caption := "\n".join(filter(None, lines))) else ()


def on_one_line(captions: tuple[str, ...], per_line: bool) -> tuple[str, ...]:
    """Each caption's lines are joined or, with `per_line`, become captions of their own."""
    if per_line:
        captions = tuple(line for caption in captions for line in caption.split("\n"))
    if (longest := max(map(len, captions), default=0)) > limits.CAPTION_CHARACTERS:
        raise NotText(
            f"has {longest:,} characters, and a caption can have {limits.CAPTION_CHARACTERS:,}"
        )
    return tuple(caption.replace("\n", " ") for caption in captions)


def _unmarked(content: bytes) -> str:
    """Guess the encoding when there is no BOM. UTF-16 has a zero byte beside each Latin letter."""
    body = content.rstrip(b"\0")
    for zeros, encoding in ((body[1::2], "utf-16-le"), (body[::2], "utf-16-be")):
        if zeros.count(0) > len(zeros) / 2:
            return encoding
    return "utf-8"
