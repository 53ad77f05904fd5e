"""Pictures in a folder, captioned by files beside them, a table or kohya's folder names."""

import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from latentloom.cache.digests import stamp_of
from latentloom.data.order import Indices
from latentloom.data.sources.interface import Reading, Record, Source
from latentloom.data.sources.listing import CAPTION_SUFFIXES
from latentloom.data.sources.tables import TABLE_NAMES, read_table
from latentloom.data.text import NotText, as_captions
from latentloom.errors import BadSample, UserError

# Up to 999 and with no leading zero, so that 2023_holiday and 01_cats are ordinary folders.
_KOHYA = re.compile(r"([1-9]\d{0,2})_(.*)")


class Entry(NamedTuple):
    name: str
    captions: tuple[str, ...]
    repeats: int


@dataclass(frozen=True)
class Folder(Source):
    root: Path
    entries: Sequence[Entry]
    problems: Sequence[str] = ()
    passed_over: Sequence[str] = ()
    kind: str = "a folder"

    def __len__(self) -> int:
        return len(self.entries)

    def read(self, index: int) -> Record:
        try:
            return Record(_read(self.name(index)), self.entries[index].captions)
        except OSError as error:
            raise BadSample(f"cannot be read ({error.strerror})") from None

    def name(self, index: int) -> str:
        return f"{self.root}/{self.entries[index].name}"

    def stamp(self, index: int) -> str | None:
        try:
            return stamp_of(self.name(index))
        except OSError:
            return None

    def shards(self) -> Sequence[Indices]:
        return [np.repeat(np.arange(len(self)), [entry.repeats for entry in self.entries])]


def read_folder(root: Path, names: list[str], pictures: list[str], reading: Reading) -> Folder:
    """`names` are all files to consider, relative to `root`, and `pictures` are among them."""
    problems: list[str] = []
    tables = [name for name in names if posixpath.basename(name).lower() in TABLE_NAMES]
    if reading.image_column and not tables:
        raise UserError(f"image_column is set, but {root} has no metadata table. Leave it out.")
    listed: dict[str, list[tuple[str, ...]]] = {}
    if reading.captioned:
        for picture, captions in _table_rows(root, tables, pictures, reading, problems):
            listed.setdefault(picture, []).append(captions)

    suffixes = [f".{reading.caption_column}"] if reading.caption_column else CAPTION_SUFFIXES
    texts = _Names(
        [name for name in names if name.lower().endswith(tuple(map(str.lower, suffixes)))]
    )
    entries, used = [], {*pictures, *tables}
    for picture in pictures:
        repeats, fallback = _kohya(root, picture)
        stems = (posixpath.splitext(picture)[0], picture)
        text = next(filter(None, (texts.find(s + end) for end in suffixes for s in stems)), None)
        used.add(text or "")
        try:
            own = reading.captioned and text and picture not in listed
            captions = as_captions(_read(f"{root}/{text}")) if own else ()
        except (NotText, OSError) as error:
            fault = f"cannot be read ({error.strerror})" if isinstance(error, OSError) else error
            problems.append(f"{root}/{text} {fault}")
            continue
        entries += [Entry(picture, c or fallback, repeats) for c in listed.get(picture, [captions])]
    kind = f"a folder with {posixpath.basename(tables[0])}" if listed else "a folder"
    return Folder(root, entries, problems, [name for name in names if name not in used], kind)


def _read(path: str) -> bytes:
    """Without pathlib, which for a small file costs more than the reading."""
    with open(path, "rb", buffering=0) as file:
        return file.read()


class _Names:
    """Finds a file however another system cased its name or composed its accents."""

    def __init__(self, names: Collection[str]) -> None:
        self._exact = set(names)
        self._loose: dict[str, str | None] = {}
        for name in names:
            key = self._loosened(name)
            self._loose[key] = None if key in self._loose else name

    def find(self, name: str) -> str | None:
        return name if name in self._exact else self._loose.get(self._loosened(name))

    @staticmethod
    def _loosened(name: str) -> str:
        return unicodedata.normalize("NFC", name).casefold()


def _table_rows(
    root: Path, tables: list[str], pictures: list[str], reading: Reading, problems: list[str]
) -> Iterator[tuple[str, tuple[str, ...]]]:
    folders = [posixpath.dirname(table) for table in tables]
    if twice := [t for t, folder in zip(tables, folders, strict=True) if folders.count(folder) > 1]:
        raise UserError(f"{root} has both {twice[0]} and {twice[1]}. Keep one.")
    known = _Names(pictures if tables else [])
    for table, folder in zip(tables, folders, strict=True):
        for row in read_table(root / table, reading, problems):
            # Only ever looked up among the folder's own files, so no row can reach outside it.
            path = posixpath.normpath(posixpath.join(folder, row.file.replace("\\", "/")))
            if picture := known.find(path.removeprefix(f"{root}/")):
                yield picture, row.captions
            else:
                problems.append(f"{row.place} names {row.file}, and there is no such picture")


def _kohya(root: Path, picture: str) -> tuple[int, tuple[str, ...]]:
    """The repeats and the fallback caption that a folder such as `10_sks dog` gives."""
    for folder in (*reversed(picture.split("/")[:-1]), root.name):
        if match := _KOHYA.fullmatch(folder):
            return int(match[1]), as_captions(match[2])
    return 1, ()
