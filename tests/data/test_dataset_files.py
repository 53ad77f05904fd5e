"""Every file in a dataset is used or named."""

import io
import json
import shutil
from functools import partial

import numpy as np
import pytest
from harness import (
    DATASET,
    batches_of,
    captions_of,
    corpus_of,
    encoded,
    job_for,
    numbered_tar,
    put,
    tar_of,
)
from PIL import Image

from latentloom import UserError
from latentloom.data import images
from latentloom.data.sources import storage

PNG = encoded()


def warnings_for(recipe, data, *overrides, **flags):
    return "\n".join(
        job_for(recipe, *overrides, model="@demo", data=data, size=32, **flags).plan.warnings
    )


def test_onetrainer_s_masks_are_never_samples(tmp_path):
    (half := Image.new("L", (8, 8))).paste(255, (0, 0, 4, 8))
    files = {"a.png": PNG, "b.png": PNG, "a-masklabel.png": encoded(half), "a-condlabel.png": PNG}
    data = put(tmp_path / "data", files)
    shard = put(tmp_path, {"x.tar": tar_of(files)}) / "x.tar"
    assert len(corpus_of(data, captioned=False)) == len(corpus_of(shard, captioned=False)) == 2
    said = warnings_for("lora", data, prompt="x")
    assert "a-masklabel.png" in said and "masks=masklabel" in said

    job = job_for(
        "lora", f"{DATASET}.masks=masklabel", model="@demo", data=data, prompt="x", size=32
    )
    assert job.corpus.passed_over == [f"{data}/a-condlabel.png"]
    assert sorted(batches_of(job).at([0, 1]).weight.mean((1, 2, 3))) == pytest.approx(
        [0.5, 1], abs=0.01
    )


def test_jpeg_xl_is_read_or_its_package_is_named(tmp_path, monkeypatch):
    import pillow_jxl  # noqa: F401

    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(6, 9, 3), dtype=np.uint8))
    image.save(file := io.BytesIO(), "JXL", lossless=True)
    assert images.decode(file.getvalue()).tobytes() == image.tobytes()
    assert len(corpus_of(put(tmp_path / "with", {"a.jxl": file.getvalue()}), captioned=False)) == 1
    monkeypatch.setattr(images, "_readable_formats", lambda: ("PNG",))
    with pytest.raises(UserError, match=r"a\.jxl is JPEG XL, which needs"):
        corpus_of(put(tmp_path / "without", {"a.jxl": file.getvalue()}), captioned=False)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"a.json": {"caption": "a dog", "width": 8}}, ["a dog"]),
        ({"a.png.json": {"text": ["a dog", "rex"]}}, ["a dog", "rex"]),
        ({"a.json": {"caption": "a dog", "tags": "grass, sun"}}, ["a dog, grass, sun"]),
        ({"a.json": "a dog"}, ["a dog"]),
        ({"meta_cap.json": {"a": {"caption": "a dog", "tags": "sun"}}}, ["a dog, sun"]),
        ({"meta.json": {"C:\\data\\img\\A.PNG": {"tags": "sun"}}, "other.json": [1]}, ["sun"]),
        (
            {"meta.json": {"/content/a.png": {"caption": "a dog", "train_resolution": [8, 8]}}},
            ["a dog"],
        ),
    ],
)
def test_captions_in_json(files, expected, tmp_path):
    put(tmp_path, {"a.png": PNG} | {name: json.dumps(x) for name, x in files.items()})
    assert captions_of(corpus_of(tmp_path)) == expected
    assert captions_of(corpus_of(put(tmp_path, {"a.txt": "its own"}))) == ["its own"]


def test_kohya_s_metadata_files_that_disagree_need_a_choice(tmp_path):
    files = {f"meta_{x}.json": json.dumps({"a": {"caption": x}}) for x in ("cap", "clean")}
    with pytest.raises(UserError, match=r"meta_cap\.json and meta_clean\.json"):
        corpus_of(put(tmp_path, files | {"img/a.png": PNG}))
    assert captions_of(corpus_of(tmp_path / "meta_clean.json")) == ["clean"]


def test_train_names_what_it_passes_over(tmp_path):
    folder = put(tmp_path / "folder", {"a.png": PNG, "a.txt": "a dog", "b.psd": "x", "c.txt": "x"})
    said = warnings_for("lora", folder, prompt="x")
    assert "--prompt replaces them" in said and "b.psd" in said and "c.txt" in said
    assert "a.txt" not in said and "--prompt" not in warnings_for("text_to_image", folder)
    shards = put(tmp_path / "shards", {"0.tar": numbered_tar([0]), "1.zip": "x"})
    said = warnings_for("lora", shards, prompt="x")
    assert "1.zip" in said and "replaces any captions" in said


def test_a_caption_of_several_lines(tmp_path):
    files = {"a.png": PNG, "a.txt": "a dog\r\n\r\nrex  asleep\n"}
    folder, shard = put(tmp_path / "data", files), put(tmp_path, {"x.tar": tar_of(files)}) / "x.tar"
    for data in (folder, shard):
        assert captions_of(corpus_of(data)) == ["a dog rex asleep"]
        assert captions_of(corpus_of(data, caption_per_line=True)) == ["a dog", "rex asleep"]
    assert "caption_per_line=True" in warnings_for("text_to_image", folder)
    assert "lines" not in warnings_for("text_to_image", folder, f"{DATASET}.caption_per_line=True")


@pytest.mark.parametrize("moment", ["before", "after"])
def test_deleting_the_cache_while_a_shard_unpacks_spoils_no_sample(
    moment, tmp_path, cache, monkeypatch
):
    import gzip

    from latentloom.data.sources import tar

    calls = []

    def interrupted(*arguments):
        calls.append(delete := partial(shutil.rmtree, cache) if len(calls) % 2 == 0 else None)
        delete and moment == "before" and delete()
        storage.decompress(*arguments)
        delete and moment == "after" and delete()

    monkeypatch.setattr(tar, "decompress", interrupted)
    corpus = corpus_of(put(tmp_path, {"0.tar.gz": gzip.compress(numbered_tar(range(3)))}))
    shutil.rmtree(cache)
    source = corpus.subsets[0].images.source
    source.__setstate__(source.__getstate__())  # as a rank gets it, with no shard open
    assert captions_of(corpus) == ["0", "1", "2"] and len(calls) == 4


def test_other_json_beside_an_image_is_no_caption(tmp_path):
    corpus = corpus_of(put(tmp_path, {"1_dog/a.png": PNG, "1_dog/a.json": "[0, 0, 8, 8]"}))
    assert captions_of(corpus) == ["dog"] and corpus.passed_over == [f"{tmp_path}/1_dog/a.json"]
