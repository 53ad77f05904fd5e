"""Loss masks, from an image's alpha channel, a file beside the image, or a separate folder."""

import hashlib
import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from latentloom.data.images import decode, decode_alpha, facts_of
from latentloom.data.sources.interface import Source
from latentloom.data.sources.listing import list_files, list_images
from latentloom.data.survey import Survey
from latentloom.data.views import View
from latentloom.system.errors import BadSample, UserError, listing
from latentloom.weights.files import Array

ALPHA, MASKLABEL = "alpha", "masklabel"


def is_a_folder(masks: str | None) -> bool:
    """Whether `masks` names a folder. A real folder called "masklabel" wins over the keyword."""
    return bool(masks) and masks != ALPHA and (masks != MASKLABEL or os.path.isdir(MASKLABEL))


@dataclass(frozen=True)
class Masks:
    # One mask file for each sample. If `files` is None, the alpha channel is the mask.
    files: Sequence[Path | None] | None = None
    digest: bytes = b""

    @classmethod
    def open(cls, where: str, source: Source, survey: Survey | None) -> "Masks":
        if where == ALPHA:
            return cls()
        if not ((own_files := source.files_under()) and survey):
            raise UserError(f"A folder of masks needs a folder of images. Use masks={ALPHA}.")
        (root, names), is_beside = own_files, not is_a_folder(where)
        folder = root if is_beside else Path(where)
        if not is_beside and folder.resolve().is_relative_to(root.resolve()):
            raise UserError(f"The masks in {folder} would be trained on. Keep them outside --data.")
        by_stem = _labeled(folder) if is_beside else _named_alike(folder)
        files: list[Path | None] = []
        problems, digest = [], hashlib.sha256()
        for index, name in enumerate(names):
            try:
                if (file := by_stem.get(_stem(name))) is None:
                    if not is_beside:
                        raise BadSample("is missing")
                    files.append(None)  # As in OneTrainer, the whole image then counts.
                    digest.update(b"whole")
                    continue
                mask, image = facts_of(file.read_bytes(), thorough=True), survey.facts(index).size
                if abs(mask.size.width / mask.size.height * image.height / image.width - 1) > 0.02:
                    raise BadSample(f"is {mask.size}, and the image is {image}")
                files.append(file)
                digest.update(mask.digest)
            except BadSample as error:
                problems.append(f"the mask of {source.name(index)} {error}")
        if problems:
            raise UserError(
                f"Each image needs a mask of its name and shape in {folder}:{listing(problems)}"
            )
        return cls(files, digest.digest())

    def weights(self, source: Source, sample: int, view: View, factor: int) -> Array:
        """The white (or opaque) fraction of each latent pixel, as [1, height, width]."""
        if self.files is None:
            mask = decode_alpha(source.read(sample).image)
        elif (file := self.files[sample]) is None:
            mask = Image.new("L", view.scaled, 255)
        else:
            try:
                mask = decode(file.read_bytes(), "black").convert("L")
            except OSError as error:
                raise BadSample(f"has a mask that cannot be read ({error.strerror})") from None
        return np.asarray(view.cut(mask).reduce(factor), np.float32)[None] / np.float32(255)


def _named_alike(folder: Path) -> dict[str, Path]:
    return {_stem(file.relative_to(folder).as_posix()): file for file in list_images(folder)}


def _labeled(folder: Path) -> dict[str, Path]:
    names = [name for name in list_files(folder) if name.lower().endswith(f"-{MASKLABEL}.png")]
    if not names:
        raise UserError(f"masks={MASKLABEL}, and {folder} has no file such as a-{MASKLABEL}.png.")
    return {_stem(name).removesuffix(f"-{MASKLABEL}"): folder / name for name in names}


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0].casefold()
