"""Write a safetensors file one tensor at a time. The library's writer needs them all in memory."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from latentloom.weights.files import Array, Shape

Layout = tuple[np.dtype[Any], Shape]


class LazyArrays(Mapping[str, Array]):
    """Arrays whose types and shapes are known, and that are fetched only when they are read."""

    def __init__(self, layouts: Mapping[str, Layout], read: Callable[[str], Array]) -> None:
        self.layouts, self._read = layouts, read

    def __getitem__(self, name: str) -> Array:
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self.layouts

    def __iter__(self) -> Iterator[str]:
        return iter(self.layouts)

    def __len__(self) -> int:
        return len(self.layouts)


def layouts_of(arrays: Mapping[str, Array]) -> Mapping[str, Layout]:
    if isinstance(arrays, LazyArrays):
        return arrays.layouts
    return {name: (array.dtype, array.shape) for name, array in arrays.items()}


def stream_safetensors(path: Path, arrays: Mapping[str, Array]) -> None:
    layouts = layouts_of(arrays)
    # The widest types come first, so that every tensor is aligned.
    names = sorted(layouts, key=lambda name: (-layouts[name][0].itemsize, name))
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        dtype, shape = layouts[name]
        start, end = end, end + math.prod(shape) * dtype.itemsize
        code = "BOOL" if dtype.kind == "b" else f"{dtype.kind.upper()}{8 * dtype.itemsize}"
        header[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    try:
        with path.open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            for name in names:
                file.write(np.ascontiguousarray(arrays[name]).data)
    except OSError as error:  # A failed write does not name its file.
        raise OSError(error.errno, error.strerror, str(path)) from None
