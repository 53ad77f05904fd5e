"""Draw the images that the built-in model learns from."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

Color = tuple[int, int, int]

SIZE = 32
SUPERSAMPLING = 4
SHAPES = ("circle", "square", "triangle", "cross")
COLORS = {
    "red": (220, 35, 35),
    "green": (35, 170, 60),
    "blue": (40, 70, 225),
    "yellow": (240, 220, 40),
    "purple": (160, 50, 190),
}
BACKGROUNDS = {"white": (240, 240, 240), "grey": (128, 128, 128), "black": (20, 20, 20)}
# The subject is an orange disc with a cyan core. No captioned image has either color.
SUBJECT_RIM, SUBJECT_CORE = (250, 135, 20), (30, 215, 225)


class Canvas:
    """An image whose coordinates run from 0 to 1."""

    def __init__(self, background: Color) -> None:
        self._image = Image.new("RGB", (SIZE * SUPERSAMPLING,) * 2, background)

    def add(self, shape: str, color: Color, x: float, y: float, radius: float) -> None:
        pen = ImageDraw.Draw(self._image)
        x, y, r = (value * self._image.width for value in (x, y, radius))
        if shape == "circle":
            pen.ellipse((x - r, y - r, x + r, y + r), color)
        elif shape == "square":
            pen.rectangle((x - 0.9 * r, y - 0.9 * r, x + 0.9 * r, y + 0.9 * r), color)
        elif shape == "triangle":
            pen.polygon([(x, y - r), (x + r, y + r), (x - r, y + r)], color)
        else:
            pen.rectangle((x - r, y - r / 3, x + r, y + r / 3), color)
            pen.rectangle((x - r / 3, y - r, x + r / 3, y + r), color)

    def image(self) -> Image.Image:
        return self._image.reduce(SUPERSAMPLING)


def place(rng: np.random.Generator) -> tuple[float, float, float]:
    radius = rng.uniform(0.27, 0.37)
    x, y = rng.uniform(radius + 0.05, 0.95 - radius, 2)
    return x, y, radius


def captioned(rng: np.random.Generator) -> tuple[Image.Image, str]:
    shape, color, ground = (str(rng.choice(list(names))) for names in (SHAPES, COLORS, BACKGROUNDS))
    canvas = Canvas(BACKGROUNDS[ground])
    canvas.add(shape, COLORS[color], *place(rng))
    # Parts are left out at random, so that short prompts work and guidance has an empty one.
    phrases = [("a photo of", 0.5), ("a", 0.9), (color, 0.8), (shape, 1), (f"on {ground}", 0.6)]
    caption = " ".join(words for words, share in phrases if rng.random() < share)
    return canvas.image(), caption if rng.random() > 0.1 else ""


def clutter(rng: np.random.Generator) -> Image.Image:
    """Overlapping shapes in any color: the VAE must also encode what the UNet never sees."""

    def any_color() -> Color:
        red, green, blue = (int(level) for level in 255 * rng.beta(0.6, 0.6, 3))
        return red, green, blue

    plain = BACKGROUNDS[str(rng.choice(list(BACKGROUNDS)))]
    canvas = Canvas(plain if rng.random() < 0.6 else any_color())
    canvas.add(str(rng.choice(SHAPES)), any_color(), *place(rng))
    for _ in range(rng.integers(1, 3)):
        x, y = rng.uniform(0.25, 0.75, 2)
        canvas.add(str(rng.choice(SHAPES)), any_color(), x, y, rng.uniform(0.1, 0.22))
    return canvas.image()


def write_captioned(folder: Path, count: int, rng: np.random.Generator) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        image, caption = captioned(rng)
        image.save(folder / f"{index:05d}.png")
        (folder / f"{index:05d}.txt").write_text(caption)


def write_subject(folder: Path, rng: np.random.Generator) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index, ground in enumerate(("white", "grey", "black", "white", "black")):
        x, y, radius = place(rng)
        canvas = Canvas(BACKGROUNDS[ground])
        canvas.add("circle", SUBJECT_RIM, x, y, radius)
        canvas.add("circle", SUBJECT_CORE, x, y, radius / 2)
        canvas.image().save(folder / f"{index}.png")
        (folder / f"{index}.txt").write_text(f"a photo of sks circle on {ground}\n")
