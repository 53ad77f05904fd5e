"""Each command on a finished run, in a folder whose name has spaces and accents."""

import base64
import io
import json
import shutil
import sysconfig
import urllib.request

import numpy as np
import pytest
from demo_runs import DEMO, EXCHANGE, PLACE, resume_elsewhere
from harness import PROMPT, Started, latentloom, press_ctrl_c, put, read_images, run
from PIL import Image
from serving_samples import address_of

from latentloom.system.shipped import DEMO_SUBJECT
from latentloom.weights.files import WeightFile

pytestmark = pytest.mark.engine("torch")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Under Wine, this is a run that Linux began."""
    out = tmp_path_factory.mktemp("runs") / PLACE / "run"
    resume_elsewhere(EXCHANGE / "linux", out) if EXCHANGE else latentloom(*DEMO, "--out", out)
    return out


def test_inspect_names_a_broken_file_whatever_the_code_page(tmp_path):
    photos = put(
        shutil.copytree(DEMO_SUBJECT, tmp_path / PLACE),
        {"壊れた é.png": "no image"},
    )
    script = shutil.which("latentloom", path=sysconfig.get_path("scripts"))
    done = run(script, "inspect", photos, "--size=32", "--sheet", photos.parent / "é.png", status=2)
    assert "壊れた é.png" in done.stdout + done.stderr and Image.open(photos.parent / "é.png").width


def test_export_and_report(trained):
    latentloom(
        "export", trained, "--format=kohya", "--out", file := trained.parent / "é.safetensors"
    )
    assert any(WeightFile(file)[name].any() for name in WeightFile(file) if "lora_up" in name)
    latentloom("report", trained)
    assert "<svg" in (trained / "report.html").read_text("utf-8")


def test_serve_gives_the_image_of_generate_and_stops_on_ctrl_c(trained):
    adapter, out = trained / "model_sd_for_inference", trained.parent / "images"
    flags = "--model=@demo", "--adapter", adapter, "--prompt", PROMPT, "--out", out
    latentloom("generate", *flags, "--seed=7", "--steps=3", "--guidance=4")
    server = Started("serve", "--model=@demo", "--port=0", f"--adapter=mine={adapter}")
    try:
        address = f"http://{address_of(server)}"
        body = json.dumps(dict(model="mine", prompt=PROMPT, seed=7, steps=3, guidance=4)).encode()
        url, headers = f"{address}/v1/images/generations", {"Content-Type": "application/json"}
        client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        answer = json.load(client.open(urllib.request.Request(url, body, headers)))
        image = Image.open(io.BytesIO(base64.b64decode(answer["data"][0]["b64_json"])))
        assert np.array_equal([image], read_images(out))
        assert client.open(f"{address}/page.js").headers.get_content_type() == "text/javascript"
        press_ctrl_c(server.pid)
        assert "Traceback" not in server.finish(130, timeout=60).stderr
    finally:
        server.kill()


@pytest.mark.windows
@pytest.mark.parametrize(
    ("flag", "name"),
    [
        ("--engine=oneflow", "The OneFlow engine"),
        ("--nproc=2", "Training on several GPUs or machines"),
        ("--launcher=ray", "--launcher ray"),
        ("graph.backend=onnxruntime", "graph.backend=onnxruntime"),
    ],
)
def test_what_needs_linux_is_refused_by_name(flag, name, refusal):
    assert f"{name} does not work on Windows" in refusal("train", "lora", "--demo", flag)


def test_a_backslash_in_a_config_gets_a_remedy(refusal, tmp_path):
    put(tmp_path, {"config.py": 'path = "C:\\Users\\me"'})
    assert 'Write a Windows path as r"C:' in refusal("train", "config.py")
