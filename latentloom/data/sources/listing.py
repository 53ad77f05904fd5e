"""List a folder's files in the same order on every machine, and tell images from the rest."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from latentloom.data.images import looks_like_image
from latentloom.system import limits
from latentloom.system.errors import UserError

# A file with one of these suffixes counts as an image even if it cannot be decoded, so that it is
# reported as a problem instead of being ignored.
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".avif", ".heic", ".heif", ".jxl"),
)
CAPTION_SUFFIXES = (".txt", ".caption")
# OneTrainer's masks and conditioning images
_LABELS = ("-masklabel.png", "-condlabel.png")
_NEVER_IMAGES = (*CAPTION_SUFFIXES, ".json", ".npz", ".bak", ".part", ".crdownload", "~")
_LITTER = {"__macosx", "thumbs.db", "ehthumbs.db", "desktop.ini", "icon\r", "@eadir"}
_LITTER |= {"$recycle.bin", "system volume information", "lost+found", "__pycache__"}
_HELD_OUT = ("test", "validation", "valid", "val", "eval", "dev")


def is_litter(name: str) -> bool:
    """Whether any file or folder in the relative path `name` is hidden or is system clutter."""
    return any(
        (part.startswith((".", "~$")) and part not in (".", ".."))
        or part.endswith(":zone.identifier")
        or part in _LITTER
        for part in name.lower().split("/")
    )


def list_files(folder: Path) -> list[str]:
    """The relative paths of all files under `folder`, following links to folders."""
    return list(_walk(str(folder), "", frozenset(), Counter()))


def path_in(folder: Path, name: str) -> str:
    """The full path of one of `list_files`, as the system writes it. `Path` would be slower."""
    return f"{folder}/{name}".replace("/", os.sep)


def is_label(name: str) -> bool:
    return name.lower().endswith(_LABELS)


def is_image(folder: Path, name: str) -> bool:
    if name.lower().endswith(IMAGE_SUFFIXES + _NEVER_IMAGES):
        return name.lower().endswith(IMAGE_SUFFIXES) and not is_label(name)
    if not (folder / name).is_file():
        return False
    try:
        with (folder / name).open("rb") as file:
            return looks_like_image(file.read(16))
    except OSError:
        return False


def list_images(folder: Path) -> list[Path]:
    names = list_files(folder) if folder.is_dir() else []
    return [folder / name for name in names if is_image(folder, name)]


def in_split(names: Sequence[str], split: str | None, where: object) -> list[str]:
    """The files of `split`. The default is all files, minus held-out splits if `train` exists."""
    if split:
        if chosen := [name for name in names if split.lower() in _labels(name)]:
            return chosen
        raise UserError(f"{where} has no split {split!r}: no folder or shard is named for it.")
    if not any("train" in _labels(name) for name in names):
        return list(names)
    return [n for n in names if "train" in _labels(n) or _labels(n).isdisjoint(_HELD_OUT)]


def _labels(name: str) -> set[str]:
    """A file's folders, and for a shard such as test-00001.parquet the words of its name."""
    *folders, file = name.lower().split("/")
    words = re.split(r"[^a-z]+", file) if re.search(r"\.(parquet|arrow|tar|tgz)\b", file) else ()
    return {*folders, *words}


def _walk(
    folder: str, prefix: str, ancestors: frozenset[str], visits: Counter[str]
) -> Iterator[str]:
    if (real := os.path.realpath(folder)) in ancestors:
        return
    visits[real] += 1
    if len(ancestors) > limits.NESTING:
        raise UserError(f"{folder} is more than {limits.NESTING} folders deep in the data.")
    if visits[real] > limits.PATHS_TO_A_FOLDER:
        raise UserError(
            f"Links in the data lead to {real} in more than {limits.PATHS_TO_A_FOLDER} ways. To "
            "repeat a folder, start its name with the count, as in 10_dog."
        )
    with os.scandir(folder) as scan:
        entries = sorted((entry.is_dir(), entry.name) for entry in scan)
    for is_folder, name in entries:
        if is_litter(name):
            continue
        if is_folder:
            yield from _walk(f"{folder}/{name}", f"{prefix}{name}/", ancestors | {real}, visits)
        else:
            yield prefix + name
