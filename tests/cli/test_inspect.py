import json
import sys

import numpy as np
from harness import (
    DATASET,
    batches_of,
    encoded,
    job_for,
    latentloom,
    put,
    run,
    write_noise_images,
)
from PIL import Image

from latentloom.cli import main


def test_the_report(tmp_path, capfd):
    wide = [encoded(Image.new("RGB", (128, 64), color)) for color in ("red", "blue")]
    files = {"a.png": wide[0], "a.txt": "red " * 30, "copy.png": wide[0], "copy.txt": "x"}
    files |= {"b.png": wide[1], "small.png": encoded(), "small.txt": "x", "cut.png": wide[0][:60]}
    data, sheet = put(tmp_path / "data", files | {"clip.mov": "x"}), tmp_path / "sheet.png"
    flags = ["--size=64", "--buckets=3", "--model=@demo", f"--sheet={sheet}"]
    assert main(["inspect", str(data), *flags]) == 2
    said = capfd.readouterr()
    report = " ".join(said.out.replace(f"{data}/", "").split())
    for words in (
        "samples 4 usable",
        "buckets 64x64: 1, 88x40: 3",
        "no caption 1; text_to_image needs them b.png",
        "long captions 1 over 22 tokens, read in chunks a.png has 30",
        "duplicates 1 a.png = copy.png",
        "tiny 1 enlarged more than twice small.png is 8x8",
        "passed over 1 clip.mov",
    ):
        assert words in report
    assert "cut.png is damaged" in said.err
    colors = {color for _, color in Image.open(sheet).getcolors(10**6)}
    assert {(255, 0, 0), (0, 0, 255)} <= colors


def test_the_dump_is_what_training_sees(tmp_path):
    data = put(write_noise_images(tmp_path / "3_sks", 1), {})
    assert main(["inspect", str(data), "--size=16", "--dump", str(tmp_path / "dump")]) == 0
    (row,) = map(json.loads, (tmp_path / "dump/samples.jsonl").read_text().splitlines())
    assert (row["source"], row["caption"]) == (str(data / "0.png"), "sks")
    job = job_for("text_to_image", f"{DATASET}.center_crop=True", model="@demo", data=data, size=16)
    trained_on = (batches_of(job).at([0]).image[0].transpose(1, 2, 0) + 1) * 127.5
    np.testing.assert_allclose(Image.open(tmp_path / "dump" / row["image"]), trained_on, atol=1e-3)


def test_it_writes_neither_into_the_data_nor_over_files(photos, refusal, tmp_path):
    assert "inside the data" in refusal("inspect", photos, "--dump", photos / "dump")
    assert "already exists" in refusal("inspect", photos, "--dump", put(tmp_path, {"mine": ""}))


def test_names_that_the_locale_cannot_show(tmp_path):
    data = put(tmp_path, {"犬/é.png": encoded()})
    said = latentloom("inspect", data, LC_ALL="C", PYTHONUTF8=0, PYTHONCOERCECLOCALE=0)
    assert "1 usable" in said.stdout and "is 8x8" in said.stdout and not said.stderr


def test_it_imports_no_framework(photos):
    heavy = "{'torch', 'oneflow', 'diffusers', 'transformers'} & set(sys.modules)"
    script = f"import sys; from latentloom.cli import main; main(); print({heavy})"
    said = run(sys.executable, "-c", script, "inspect", photos, "--model=@demo").stdout
    assert "all, which suits" in said and said.endswith("set()\n")
