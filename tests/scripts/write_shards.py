"""Write tests/fixtures/shards with each format's own writer: write_shards.py FOLDER.

Needs webdataset, datasets and mosaicml-streaming. The last does not resolve beside current
transformers: install it with --no-deps, and Brotli, python-snappy, cramjam, zstd and catalogue.
Sample i is a 16 x 8 picture of colour (20 i, 0, 200), captioned "sample i é".
"""

import io
import sys
import types
from pathlib import Path

import datasets
import webdataset
from PIL import Image

sys.modules["streaming.vision"] = types.ModuleType("streaming.vision")  # It needs torchvision.
from streaming import MDSWriter  # noqa: E402

out = Path(sys.argv[1])
pictures = [Image.new("RGB", (16, 8), (20 * i, 0, 200)) for i in range(6)]
captions = [f"sample {i} é" for i in range(6)]


def as_jpeg(picture):
    picture.save(file := io.BytesIO(), "JPEG", quality=95, optimize=True)
    return file.getvalue()


def write_mds(name, image, caption, compression=None):
    columns = {"jpg": image, "caption": caption, "height": "int32", "url": "str", "extra": "pkl"}
    with MDSWriter(
        out=str(out / name), columns=columns, compression=compression, size_limit=1900
    ) as w:
        for picture, text in zip(pictures, captions, strict=True):
            content = as_jpeg(picture) if image == "bytes" else picture
            w.write({"jpg": content, "caption": text, "height": 8, "url": "none", "extra": {1}})


write_mds("mds", "bytes", "str")
write_mds("mds_zstd_pil", "pil", "str", "zstd:3")
write_mds("mds_gz_png", "png", "json", "gz")
write_mds("mds_br_jpeg", "jpeg", "str", "br")
write_mds("mds_bz2", "bytes", "str", "bz2")
write_mds("mds_snappy", "bytes", "str", "snappy")

(out / "webdataset").mkdir()
with webdataset.ShardWriter(str(out / "webdataset/%05d.tar.gz"), maxcount=4, mtime=0) as writer:
    for i, (picture, text) in enumerate(zip(pictures, captions, strict=True)):
        sample = {"jpg": as_jpeg(picture), "txt": text, "json": {"alt": f"other {i}"}}
        writer.write({"__key__": f"{i:09d}", **sample})

others = [f"other {i}" for i in range(6)]
table = datasets.Dataset.from_dict({"image": pictures, "text": captions, "alt": others})
table.select(range(4)).to_parquet(out / "parquet/data/train-00000-of-00002.parquet")
table.select(range(4, 6)).to_parquet(out / "parquet/data/train-00001-of-00002.parquet")
table.select(range(1)).to_parquet(out / "parquet/data/test-00000-of-00001.parquet")
table.save_to_disk(out / "arrow")
