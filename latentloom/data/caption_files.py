"""Decide which of a folder's images get a caption file, and under which name."""

import posixpath
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from latentloom.data.sources.captions import Captions, Unusable
from latentloom.data.sources.interface import Reading
from latentloom.data.sources.listing import is_image, list_files
from latentloom.system.errors import UserError


@dataclass
class CaptionFiles:
    wanted: dict[Path, Path] = field(default_factory=dict)  # the caption file for each image
    kept: int = 0  # images whose captions stay
    problems: list[str] = field(default_factory=list)


def caption_files(folder: Path, overwrite: bool) -> CaptionFiles:
    """An image has a caption if training would find one, in any format. An empty file counts."""
    names = list_files(folder) if folder.is_dir() else []
    if not (images := [name for name in names if is_image(folder, name)]):
        raise UserError(f"{folder} is not a folder with images.")
    captions, found = Captions(folder, names, images, Reading(), None), CaptionFiles()
    stems = Counter(_stem(image).casefold() for image in images)
    for image in images:
        try:
            place = captions.of(image)[0].place
        except Unusable as error:
            found.problems.append(str(error))
            continue
        # a.jpg and a.png would share a.txt, so they get a.jpg.txt and a.png.txt.
        is_shared = stems[_stem(image).casefold()] > 1
        is_text = place.lower().endswith(".txt")
        file = Path(place) if is_text else folder / f"{image if is_shared else _stem(image)}.txt"
        if place and not overwrite:
            found.kept += 1
        elif image in captions.listed:
            found.problems.append(f"{image} has its caption in {place}, which training reads first")
        elif is_shared and not file.name.casefold().startswith(Path(image).name.casefold()):
            found.problems.append(f"{image} shares {file.name} with another image")
        else:
            found.wanted[folder / image] = file
    return found


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0]
