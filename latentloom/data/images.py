"""Decode a picture as a person sees it, and crop it for the model."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from latentloom.errors import UserError

CENTRE = (0.5, 0.5)


def decode(path: Path) -> Image.Image:
    """The upright RGB picture, with any transparency laid over white."""
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
        if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        known = not isinstance(error, UnidentifiedImageError)
        raise UserError(
            f"{path}: {error if known else 'not a picture that Pillow reads'}"
        ) from None


def crop(image: Image.Image, size: int, position: tuple[float, float]) -> NDArray[np.float32]:
    """Resize the short side to `size` and cut a square at `position`, from (0, 0) to (1, 1).

    The result is [3, size, size], from -1 to 1.
    """
    width, height = (side * size // min(image.size) for side in image.size)
    left, top = round(position[0] * (width - size)), round(position[1] * (height - size))
    resized = image.resize((width, height), Image.Resampling.BILINEAR)
    pixels = np.asarray(resized.crop((left, top, left + size, top + size)), np.float32)
    return pixels.transpose(2, 0, 1) / np.float32(127.5) - np.float32(1)
