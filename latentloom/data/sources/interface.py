"""What every layout of data looks like to the rest of the program."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from latentloom.data.order import Indices
from latentloom.system.errors import UserError

CAPTION_COLUMNS = ("text", "caption", "txt", "prompt", "captions", "description")
IMAGE_COLUMNS = ("image", "jpg", "jpeg", "png", "webp", "img")


@dataclass(frozen=True)
class Reading:
    """How to read a source. These are a dataset's and its loader's keys of the same names."""

    captioned: bool = True  # False where one prompt stands for all captions
    split: str | None = None
    image_column: str | None = None
    caption_column: str | None = None
    caption_per_line: bool = False
    shuffle_shards: int = 8
    shard_cache_gb: float = 50.0


class Record(NamedTuple):
    image: bytes
    captions: tuple[str, ...]


class Source(ABC):
    """Numbered samples. It is pickled for each rank, and read by several threads."""

    kind: str  # for people: "a folder", "3 tar shards"
    problems: Sequence[str] = ()  # samples that were found unusable, and are not numbered
    passed_over: Sequence[str] = ()  # files that are neither samples nor system litter

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> Record:
        """Raises BadSample."""

    @abstractmethod
    def name(self, index: int) -> str: ...

    @abstractmethod
    def stamp(self, index: int) -> str | None:
        """Text that changes if the image does, without reading it. None if nothing does."""

    def shards(self) -> Sequence[Indices]:
        """An epoch's samples, repeats included, in groups that are best read together."""
        return [range(len(self))]


def find_column(columns: Iterable[str], chosen: str | None, usual: Sequence[str]) -> str | None:
    """The column called `chosen`, or else the first of `usual`, however its name is typed."""
    by_name = {_plain(column): column for column in columns}
    wanted = [_plain(chosen)] if chosen else map(_plain, usual)
    return next((by_name[name] for name in wanted if name in by_name), None)


def no_column(where: object, key: str, chosen: str | None, columns: Iterable[str]) -> UserError:
    wanted = f"column {chosen!r}" if chosen else key.replace("_", " ")
    return UserError(
        f"{where} has no {wanted}. Set the dataset's {key} to one of: {', '.join(columns)}."
    )


def _plain(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold())) or name
