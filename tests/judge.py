"""Read an image of the built-in model's world from its pixels, by geometry alone."""

import numpy as np

SHAPES = ("circle", "square", "triangle", "cross")
CAPTIONED_COLORS = ("red", "green", "blue", "yellow", "purple")
PALETTE = {
    "red": (220, 35, 35),
    "green": (35, 170, 60),
    "blue": (40, 70, 225),
    "yellow": (240, 220, 40),
    "purple": (160, 50, 190),
    "orange": (250, 135, 20),
    "cyan": (30, 215, 225),
}


def _figure(image):
    """The colourful pixels (backgrounds are gray), and coordinates from -1 to 1 across them."""
    mask = np.ptp(np.asarray(image, float), axis=2) > 75
    if not 40 < mask.sum() < 0.7 * mask.size:
        return None
    axes = []
    for counts in (mask.sum(1), mask.sum(0)):
        first, last = np.flatnonzero(counts > 1)[[0, -1]]
        axes.append((np.arange(len(counts)) - (first + last) / 2) / ((last - first + 1) / 2))
    return mask, *np.meshgrid(*axes, indexing="ij")


def _color(image, region):
    if not region.any():
        return None
    middle = np.median(np.asarray(image, float)[region], axis=0)
    distances = {name: np.linalg.norm(middle - rgb) for name, rgb in PALETTE.items()}
    nearest = min(distances, key=distances.get)
    return nearest if distances[nearest] < 75 else None


def describe(image):
    """Such as "red circle", or None if the image is not of one shape."""
    if (figure := _figure(image)) is None:
        return None
    mask, y, x = figure
    box = np.maximum(abs(x), abs(y)) <= 1
    outlines = {
        "circle": np.hypot(x, y) <= 1,
        "square": box,
        "triangle": box & (abs(x) <= (y + 1) / 2),
        "cross": box & (np.minimum(abs(x), abs(y)) <= 0.36),
    }
    overlap = {name: (mask & area).sum() / (mask | area).sum() for name, area in outlines.items()}
    shape = max(overlap, key=overlap.get)
    return f"{_color(image, mask)} {shape}" if overlap[shape] > 0.65 else None


def is_subject(image):
    """An orange disc with a cyan core."""
    if (figure := _figure(image)) is None:
        return False
    radius = np.hypot(*figure[1:])
    rim, core = _color(image, (radius > 0.65) & (radius < 0.9)), _color(image, radius < 0.35)
    return (rim, core) == ("orange", "cyan")


def resembles_subject(image):
    """A warm rim around a cool core, whatever the shades."""
    if (figure := _figure(image)) is None:
        return False
    radius, warmth = np.hypot(*figure[1:]), np.asarray(image, float) @ [1, 0, -1]
    rim, core = warmth[(radius > 0.65) & (radius < 0.9)], warmth[radius < 0.35]
    return bool(core.size and np.median(rim) > 75 and np.median(core) < 0)
