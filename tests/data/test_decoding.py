"""Every way of saving one image decodes to that image."""

import struct
import sys
import zlib

import numpy as np
import pytest
from harness import encoded, run
from PIL import Image, ImageCms, ImageOps

from latentloom.data.images import decode, facts_of
from latentloom.system.errors import BadSample

QUARTERS = np.array([[(200, 30, 30), (30, 200, 30)], [(30, 30, 200), (200, 200, 30)]], np.uint8)
IMAGE = Image.fromarray(QUARTERS.repeat(16, 0).repeat(24, 1))


def quarters(content, **options):
    image = decode(content, **options)
    assert image.mode == "RGB" and image.size == facts_of(content).size == (48, 32)
    return np.asarray(image, int)[8::16, 12::24]


def png(width, height, depth, kind, rows=b""):
    def chunk(name, body):
        return (
            struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))
        )

    header = struct.pack(">2I5B", width, height, depth, kind, 0, 0, 0)
    chunks = (chunk(b"IHDR", header), chunk(b"IDAT", zlib.compress(rows)), chunk(b"IEND", b""))
    return b"\x89PNG\r\n\x1a\n" + b"".join(chunks)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "AVIF", "HEIF"])
def test_formats(format):
    facts_of(encoded())  # registers the HEIC plug-in
    np.testing.assert_allclose(quarters(encoded(IMAGE, format)), QUARTERS, atol=8)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_orientation(orientation, format):
    facts_of(encoded())
    stored = IMAGE.copy()  # Pillow's own function, run backwards, says what a camera stores.
    stored.getexif()[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
    (exif := Image.Exif())[0x0112] = orientation
    content = encoded(ImageOps.exif_transpose(stored), format, exif=exif.tobytes())
    np.testing.assert_allclose(quarters(content), QUARTERS, atol=8)


@pytest.mark.parametrize(("mode", "format"), [("CMYK", "JPEG"), ("CMYK", "TIFF"), ("P", "PNG")])
def test_color_modes(mode, format):
    image = IMAGE.quantize(4) if mode == "P" else IMAGE.convert(mode)
    np.testing.assert_allclose(quarters(encoded(image, format)), QUARTERS, atol=3)


@pytest.mark.parametrize(
    ("dtype", "white", "format"),
    [("u1", 255, "PNG"), ("<u2", 65535, "PNG"), (">u2", 65535, "TIFF"), ("f4", 1, "TIFF")],
)
def test_grays_of_any_depth(dtype, white, format):
    levels = (np.asarray(IMAGE)[..., 0] * (white / 255)).astype(dtype)
    found = quarters(encoded(Image.fromarray(levels), format))
    np.testing.assert_allclose(found, QUARTERS[..., [0, 0, 0]], atol=1)


def test_sixteen_bit_color():
    deep = (np.asarray(IMAGE, np.uint16) * 257).astype(">u2")
    rows = b"".join(b"\0" + row.tobytes() for row in deep)
    np.testing.assert_array_equal(quarters(png(48, 32, 16, 2, rows)), QUARTERS)


def see_through():
    alpha = Image.fromarray(np.array([[255, 255], [255, 0]], np.uint8).repeat(16, 0).repeat(24, 1))
    for mode in ("RGB", "L"):
        (image := IMAGE.convert(mode)).putalpha(alpha)
        yield encoded(image)
    palette = IMAGE.quantize(4)
    yield encoded(palette, transparency=palette.getpixel((47, 31)))
    yield encoded(IMAGE, transparency=(200, 200, 30))
    deep = np.asarray(IMAGE.convert("L"), np.uint16) * 257
    yield encoded(Image.fromarray(deep), transparency=int(deep[-1, -1]))


@pytest.mark.parametrize(
    "content", list(see_through()), ids=["RGBA", "LA", "P", "keyed", "keyed 16"]
)
def test_transparency_shows_the_background(content):
    assert quarters(content)[1, 1].tolist() == [255, 255, 255]
    on_blue = quarters(content, background="#0000ff")
    assert on_blue[1, 1].tolist() == [0, 0, 255] and on_blue[0, 0].max() <= 200


def test_half_transparency_blends():
    half = encoded(Image.new("RGBA", (48, 32), (0, 100, 200, 128)))
    np.testing.assert_allclose(quarters(half)[0, 0], [127, 177, 227], atol=1)


def test_profiles_are_converted_to_srgb_and_damaged_ones_ignored():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # A profile whose red and green primaries have changed places.
    swapped = srgb.replace(b"rXYZ", b"....").replace(b"gXYZ", b"rXYZ").replace(b"....", b"gXYZ")
    for image in (IMAGE, IMAGE.convert("RGBA")):
        found = quarters(encoded(image, icc_profile=swapped))
        np.testing.assert_allclose(found, QUARTERS[..., [1, 0, 2]], atol=2)
    np.testing.assert_array_equal(quarters(encoded(IMAGE, icc_profile=b"junk")), QUARTERS)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "is empty"),
        (b"<html>", "not an image"),
        (encoded(IMAGE, "EPS"), "not an image"),
        (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        (encoded(IMAGE, "JPEG")[:-40], "is damaged"),
        (encoded(IMAGE)[:80], "is damaged"),
        (png(25_000, 25_000, 8, 2), "more than 500 million pixels"),
        (png(10**6, 10**6, 8, 2), "more than 500 million pixels"),
    ],
    ids=range(8),
)
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_faults_are_named(content, words):
    with pytest.raises(BadSample, match=words):
        facts_of(content, thorough=True)


def test_a_200_megapixel_photo_is_within_the_limit():
    assert facts_of(png(16320, 12240, 8, 2)).size == (16320, 12240)


def test_heic_without_its_extra_says_what_to_install(tmp_path):
    facts_of(encoded())
    (tmp_path / "a.jpg").write_bytes(encoded(IMAGE, "HEIF"))
    hide = "import sys; sys.modules['pillow_heif'] = None"
    script = f"{hide}; from latentloom.cli import main; sys.exit(main())"
    assert "pillow-heif" in run(sys.executable, "-c", script, "inspect", tmp_path, status=2).stderr
