"""Find the pictures and captions in a folder."""

import codecs
import os
from collections.abc import Iterator
from pathlib import Path

from latentloom.errors import UserError, listing

# HEIC and AVIF count even where Pillow cannot read them: they are then named, not passed over.
IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".tif", ".tiff", ".avif", ".heic"}


def list_images(folder: Path) -> list[Path]:
    return [file for file in _files(folder) if file.suffix.lower() in IMAGE_SUFFIXES]


def list_captioned(folder: Path) -> list[tuple[Path, str]]:
    """Each picture with the text of the .txt file that shares its stem."""
    texts = {file.with_suffix(""): file for file in _files(folder) if file.suffix.lower() == ".txt"}
    found, problems = [], []
    for image in list_images(folder):
        text = texts.get(image.with_suffix(""))
        if text is None:
            problems.append(f"{image} has no {image.stem}.txt")
            continue
        try:
            found.append((image, _read_caption(text)))
        except (UnicodeError, OSError):
            problems.append(f"{text} is not readable as UTF-8 text")
    if problems:
        raise UserError(
            "Every picture needs a caption file. Fix these, or train on one prompt with the "
            f"dreambooth recipe:{listing(problems)}"
        )
    return found


def _files(folder: Path) -> Iterator[Path]:
    """All files below `folder` but system litter, in an order that every machine agrees on."""
    for parent, folders, files in os.walk(folder):
        folders[:] = sorted(name for name in folders if not _is_litter(name))
        yield from (Path(parent, name) for name in sorted(files) if not _is_litter(name))


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _read_caption(file: Path) -> str:
    content = file.read_bytes()
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return " ".join(content.decode("utf-16" if wide else "utf-8-sig").split())
