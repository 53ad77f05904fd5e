"""Line charts as inline SVG."""

import math
from collections.abc import Sequence
from html import escape
from typing import NamedTuple

import numpy as np

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 520, 240, 64, 20, 12, 36
MOST_POINTS = 600


class Line(NamedTuple):
    points: Sequence[tuple[float, float]]
    style: str = "main"  # a class of the page's style sheet
    has_dots: bool = False


def binned(points: Sequence[tuple[float, float]], most: int) -> list[tuple[float, float]]:
    """Split the points into at most `most` bins, and return the mean of each."""
    stretches = np.array_split(np.array(points), min(most, len(points))) if points else []
    return [(float(x), float(y)) for x, y in (stretch.mean(axis=0) for stretch in stretches)]


def chart(title: str, lines: Sequence[Line], from_zero: bool = True) -> str:
    """Return the chart as HTML, or "" if there are no points."""
    lines = [line._replace(points=binned(line.points, MOST_POINTS)) for line in lines]
    if not (points := [point for line in lines for point in line.points]):
        return ""
    xs, ys = zip(*points, strict=True)
    x_ticks = _ticks(0, max(xs), least_step=1)
    y_ticks = _ticks(min(0, *ys) if from_zero else min(ys), max(ys))

    def across(x: float) -> float:
        return round(LEFT + (WIDTH - LEFT - RIGHT) * x / x_ticks[-1], 1)

    def down(y: float) -> float:
        return round(
            TOP + (HEIGHT - TOP - BOTTOM) * (y_ticks[-1] - y) / (y_ticks[-1] - y_ticks[0]), 1
        )

    marks = [f'<text x="{(WIDTH + LEFT) / 2}" y="{HEIGHT - 2}" text-anchor="middle">steps</text>']
    for y in y_ticks:
        marks.append(f'<path class="grid" d="M{LEFT} {down(y)}H{WIDTH - RIGHT}"/>')
        marks.append(f'<text x="{LEFT - 6}" y="{down(y) + 4}" text-anchor="end">{y:.4g}</text>')
    marks += [
        f'<text x="{across(x)}" y="{HEIGHT - 20}" text-anchor="middle">{x:.0f}</text>'
        for x in x_ticks
    ]
    for line in lines:
        places = [(across(x), down(y)) for x, y in line.points]
        path = " ".join(f"{x},{y}" for x, y in places)
        marks.append(f'<polyline class="{line.style}" points="{path}"/>')
        if line.has_dots or len(places) == 1:
            marks += [f'<circle cx="{x}" cy="{y}" r="3"/>' for x, y in places]
    name = escape(title)
    svg = (
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{name}">{"".join(marks)}</svg>'
    )
    return f"<figure><figcaption>{name}</figcaption>{svg}</figure>"


def _ticks(low: float, high: float, least_step: float = 0) -> list[float]:
    """Round tick values that enclose the range."""
    rough = max((high - low or abs(high) or 1) / 5, least_step)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(low / step)
    return [n * step for n in range(first, max(first + 1, math.ceil(high / step - 1e-9)) + 1)]
