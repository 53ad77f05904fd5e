"""Decode an image as a viewer would show it. The format is detected from the file's content."""

import functools
import hashlib
import importlib
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from latentloom.system.errors import BadSample

PIXEL_LIMIT = 500_000_000  # The largest multi-shot cameras write 400 million.
DIGEST_BYTES = 16
# This is only a subset of Pillow's formats, because some of the others run external programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF", "JXL")
_JPEG_XL = (b"\xff\x0a", b"\0\0\0\x0cJXL \r\n")
_HEIF_BRANDS = (b"ftyphei", b"ftyphev", b"ftypmif", b"ftypmsf")
_PNG_METADATA = (b"eXIf", b"Raw profile type exif", b"XML:com.adobe.xmp")
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class Size(NamedTuple):
    width: int
    height: int

    def __str__(self) -> str:
        return f"{self.width}x{self.height}"


class Facts(NamedTuple):
    digest: bytes  # a hash of the file's bytes
    size: Size  # after applying the EXIF orientation


def looks_like_image(start: bytes) -> bool:
    """Judge by a file's first 16 bytes. TIFF is left out, as camera raw files start like it."""
    return (
        start.startswith((b"\xff\xd8\xff", b"\x89PNG", b"GIF8", _JPEG_XL[1]))
        or start[8:12] == b"WEBP"
        or start[4:].startswith((b"ftypavi", *_HEIF_BRANDS))
    )


def facts_of(content: bytes, thorough: bool = False) -> Facts:
    """The file's digest and the size in its header. `thorough` also checks that it decodes."""
    with _opened(content) as image:
        size = Size(*image.size)
        # Pillow already reports a TIFF's upright size, and rotates the TIFF while loading it.
        if image.format != "TIFF" and _orientation(image, content) in (5, 6, 7, 8):
            size = Size(size.height, size.width)
    if thorough:
        decode(content, at_least=1)
    return Facts(hashlib.sha256(content).digest()[:DIGEST_BYTES], size)


def decode(content: bytes, background: str = "white", at_least: int | None = None) -> Image.Image:
    """The upright image in sRGB. A JPEG may be downscaled, but no side below `at_least`."""
    with _opened(content) as image:
        if at_least:
            image.draft(None, (at_least, at_least))
        image.load()
        turn, profile = _UPRIGHT.get(_orientation(image, content)), image.info.get("icc_profile")
        colors, alpha = _split_alpha(_to_8_bits(image))
        rgb = _to_srgb(colors, profile)
        if alpha:
            rgb = Image.composite(rgb, Image.new("RGB", rgb.size, background), alpha)
        return rgb if turn is None else rgb.transpose(turn)


def decode_alpha(content: bytes) -> Image.Image:
    """The upright image's opacity."""
    with _opened(content) as image:
        image.load()
        turn = _UPRIGHT.get(_orientation(image, content))
        alpha = _split_alpha(_to_8_bits(image))[1] or Image.new("L", image.size, 255)
        return alpha if turn is None else alpha.transpose(turn)


@functools.cache
def _readable_formats() -> tuple[str, ...]:
    with suppress(ImportError):
        importlib.import_module("pillow_heif").register_heif_opener()
    with suppress(ImportError):
        importlib.import_module("pillow_jxl")
    Image.init()
    # Pillow's own limit refuses a 200-megapixel phone's photos.
    Image.MAX_IMAGE_PIXELS = PIXEL_LIMIT
    warnings.filterwarnings("ignore", module=r"PIL\.(Image|TiffImagePlugin|JpegImagePlugin)")
    return tuple(name for name in _FORMATS if name in Image.OPEN)


@contextmanager
def _opened(content: bytes) -> Iterator[Image.Image]:
    try:
        image = Image.open(io.BytesIO(content), formats=_readable_formats())
        if image.width * image.height > PIXEL_LIMIT:
            raise Image.DecompressionBombError
        yield image
    except Image.DecompressionBombError:
        raise BadSample(f"has more than {PIXEL_LIMIT // 10**6} million pixels") from None
    except UnidentifiedImageError:
        raise BadSample(_why_unknown(content)) from None
    except (BadSample, MemoryError):
        raise
    except Exception as error:  # Each decoder has its own errors for a damaged file.
        raise BadSample(f"is damaged ({error})") from None


def _why_unknown(content: bytes) -> str:
    if content[4:].startswith(_HEIF_BRANDS) and "HEIF" not in _readable_formats():
        return "is HEIC, which needs `pip install pillow-heif`"
    if content.startswith(_JPEG_XL) and "JXL" not in _readable_formats():
        return "is JPEG XL, which needs `pip install pillow-jxl-plugin`"
    if content.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer; run `git lfs pull`"
    return "is not an image in a known format" if content else "is empty"


def _orientation(image: Image.Image, content: bytes) -> int:
    # Pillow would decode a whole PNG just to look for metadata at the end of the file.
    if image.format == "PNG" and not any(mark in content for mark in _PNG_METADATA):
        return 1
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, TypeError):  # Viewers ignore damaged metadata too.
        return 1


def _to_8_bits(image: Image.Image) -> Image.Image:
    """Reduce high-bit-depth grayscale, which `convert` would clip to white.

    Pillow reduces high-bit-depth color images itself.
    """
    if not image.mode.startswith(("I", "F")):
        return image
    levels = np.asarray(image)
    white = 1 if image.mode == "F" else 65535
    if not 0 <= levels.min() <= levels.max() <= white:
        raise BadSample(f"has levels outside 0 to {white}; save it with 8 or 16 bits")
    gray = Image.fromarray(np.rint(levels * np.float32(255 / white)).astype(np.uint8))
    if "transparency" in image.info:
        gray.putalpha(Image.fromarray(levels != image.info["transparency"]))
    return gray


def _split_alpha(image: Image.Image) -> tuple[Image.Image, Image.Image | None]:
    if not image.has_transparency_data:
        return image.convert("RGB") if image.mode == "P" else image, None
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    both = image.convert(f"{mode}A")
    return both.convert(mode), both.getchannel("A")


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile and (transform := _transform(profile, image.mode)):
        return transform.apply(image)
    return image if image.mode == "RGB" else image.convert("RGB")


@functools.lru_cache(maxsize=16)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None if the ICC profile is damaged or is for another mode. Browsers ignore those too."""
    try:
        source, srgb = ImageCms.ImageCmsProfile(io.BytesIO(profile)), ImageCms.createProfile("sRGB")
        # Threads share the transform, and its one-pixel cache is not thread-safe.
        return ImageCms.buildTransform(source, srgb, mode, "RGB", flags=ImageCms.Flags.NOCACHE)
    except (OSError, ImageCms.PyCMSError):
        return None
