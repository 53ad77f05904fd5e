"""Aspect ratio buckets: a few shapes of about the same area, chosen to minimize cropping."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentloom.data.images import Size

WIDEST = 4  # The most extreme aspect ratio is 4:1.


def choose_shapes(sizes: NDArray[Any], side: int, most: int, multiple: int = 8) -> list[Size]:
    """At most `most` shapes, from tall to wide, for images whose `sizes` are [n, 2]."""
    candidates = _candidates(side, multiple)
    counts = np.bincount(nearest(sizes, candidates), minlength=len(candidates))
    aspects = _aspects(np.array(candidates))
    distance = np.abs(aspects[:, None] - aspects)
    kept = np.flatnonzero(counts).tolist()

    def crop_without(dropped: int) -> float:
        others = [index for index in kept if index != dropped]
        # Rounding makes a tie break the same way on every machine.
        return round(float(counts @ distance[:, others].min(axis=1)), 6)

    while len(kept) > most:
        kept.remove(min(kept, key=crop_without))
    return [candidates[index] for index in kept]


def nearest(sizes: NDArray[Any], shapes: Sequence[Size]) -> NDArray[np.intp]:
    """For each size, the index in `shapes` of the nearest aspect ratio."""
    aspects = _aspects(np.array(shapes))
    borders = np.round((aspects[1:] + aspects[:-1]) / 2, 9)
    return np.searchsorted(borders, np.round(_aspects(sizes), 9))


def _candidates(side: int, multiple: int) -> list[Size]:
    # It is 64 for sides of 512 px or more, as in other trainers.
    step = max(multiple, min(64, side // 8) // multiple * multiple)
    wide = []
    for width in range(side + step, math.isqrt(WIDEST * side * side) + 1, step):
        height = side + (side * side // width - side) // step * step
        if width <= WIDEST * height:
            wide.append(Size(width, height))
    return [*(Size(h, w) for w, h in reversed(wide)), Size(side, side), *wide]


def _aspects(sizes: NDArray[Any]) -> NDArray[np.float64]:
    return np.asarray(np.log(sizes[:, 0] / sizes[:, 1]))
