"""A second image for each image of a folder, found by name: its mask, or its reference."""

import hashlib
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from latentloom.data.images import Facts, facts_of
from latentloom.data.sources.interface import Source
from latentloom.data.sources.listing import list_images
from latentloom.data.survey import Survey
from latentloom.system.errors import BadSample, UserError, listing

Partner = tuple[Path, Facts]


def stem(name: str) -> str:
    return posixpath.splitext(name)[0].casefold()


def named_alike(folder: Path, root: Path, noun: str) -> dict[str, Path]:
    if folder.resolve().is_relative_to(root.resolve()):
        raise UserError(f"The {noun}s in {folder} would be trained on. Keep them outside --data.")
    return {stem(file.relative_to(folder).as_posix()): file for file in list_images(folder)}


def partners(
    source: Source,
    survey: Survey,
    by_stem: Mapping[str, Path],
    noun: str,
    folder: Path,
    optional: bool = False,
) -> list[Partner | None]:
    """Each sample's partner. The two are cropped together, so they must have one aspect ratio."""
    found: list[Partner | None] = []
    problems, (_, names) = [], source.files_under() or (None, ())
    for index, name in enumerate(names):
        try:
            if (file := by_stem.get(stem(name))) is None:
                if not optional:
                    raise BadSample("is missing")
                found.append(None)
                continue
            own, image = facts_of(file.read_bytes(), thorough=True), survey.facts(index).size
            if abs(own.size.width / own.size.height * image.height / image.width - 1) > 0.02:
                raise BadSample(f"is {own.size}, and the image is {image}")
            found.append((file, own))
        except BadSample as error:
            problems.append(f"the {noun} of {source.name(index)} {error}")
    if problems:
        raise UserError(
            f"Each image needs a {noun} of its name and shape in {folder}:{listing(problems)}"
        )
    return found


@dataclass(frozen=True)
class References:
    """For training an edit: the image that the model is shown, for each image that it must make."""

    each: Sequence[Partner]

    @classmethod
    def open(cls, where: str, source: Source, survey: Survey | None) -> "References":
        if not ((own_files := source.files_under()) and survey):
            raise UserError(
                "references are paired by name, so the data must be a folder of images."
            )
        by_stem = named_alike(folder := Path(where), own_files[0], "reference")
        return cls(list(filter(None, partners(source, survey, by_stem, "reference", folder))))

    @property
    def digest(self) -> bytes:
        return hashlib.sha256(b"".join(facts.digest for _, facts in self.each)).digest()

    def read(self, sample: int) -> bytes:
        try:
            return self.each[sample][0].read_bytes()
        except OSError as error:
            raise BadSample(f"has a reference that cannot be read ({error.strerror})") from None
