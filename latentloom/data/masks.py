"""Masks for the loss: a picture's own alpha, or a picture of the same name in another folder."""

import hashlib
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from latentloom.data.images import decode, decode_alpha, facts_of
from latentloom.data.sources.folder import Folder
from latentloom.data.sources.interface import Source
from latentloom.data.sources.listing import list_images
from latentloom.data.survey import Survey
from latentloom.data.views import View
from latentloom.errors import BadSample, UserError, listing
from latentloom.weights.files import Array

ALPHA = "alpha"


@dataclass(frozen=True)
class Masks:
    files: Sequence[Path] | None = None  # one for each sample, or None for its alpha
    digest: bytes = b""

    @classmethod
    def open(cls, where: str, source: Source, survey: Survey | None) -> "Masks":
        if where == ALPHA:
            return cls()
        if not (isinstance(source, Folder) and survey):
            raise UserError(f"A folder of masks needs a folder of pictures. Use masks={ALPHA}.")
        folder = Path(where)
        if folder.is_relative_to(source.root):
            raise UserError(f"The masks in {folder} would be trained on. Keep them outside --data.")
        by_stem = {_stem(file.relative_to(folder).as_posix()): file for file in list_images(folder)}
        files, problems, digest = [], [], hashlib.sha256()
        for index, entry in enumerate(source.entries):
            try:
                if (file := by_stem.get(_stem(entry.name))) is None:
                    raise BadSample("is missing")
                mask, picture = facts_of(file.read_bytes(), thorough=True), survey.facts(index).size
                if (
                    abs(mask.size.width / mask.size.height * picture.height / picture.width - 1)
                    > 0.02
                ):
                    raise BadSample(f"is {mask.size}, and the picture is {picture}")
                files.append(file)
                digest.update(mask.digest)
            except BadSample as error:
                problems.append(f"the mask of {source.name(index)} {error}")
        if problems:
            raise UserError(
                f"Each picture needs a mask of its name and shape in {folder}:{listing(problems)}"
            )
        return cls(files, digest.digest())

    def weights(self, source: Source, sample: int, view: View, factor: int) -> Array:
        """[1, height, width] in latents: the share of each that is white, or opaque."""
        if self.files is None:
            mask = decode_alpha(source.read(sample).image)
        else:
            try:
                mask = decode(self.files[sample].read_bytes(), "black").convert("L")
            except OSError as error:
                raise BadSample(f"has a mask that cannot be read ({error.strerror})") from None
        return np.asarray(view.cut(mask).reduce(factor), np.float32)[None] / np.float32(255)


def _stem(name: str) -> str:
    return posixpath.splitext(name)[0].casefold()
