"""What LiBai's own instructions have their readers paste and run."""

import shutil
import sys

import pytest
from harness import EAGER, ROOT, latentloom, put, read_images, run

from latentloom import engines, load_config
from latentloom.cli import main
from latentloom.config.files import resolve
from latentloom.config.settings import check
from latentloom.system import shipped
from latentloom.system.devices import Hardware

PASTED = """
dataloader.train = LazyCall(build_nlp_train_loader)(
    dataset=[
        LazyCall(%s, tokenizer=CLIPTokenizer, tokenizer_pretrained_folder=["a/b", "tokenizer"])
    ]
)
train.update(dict(amp=dict(enabled=True), zero_optimization=dict(enabled=True, stage=2)))
"""
SCRIPT = """
import numpy
import oneflow as flow
flow.mock_torch.enable()
from onediff import OneFlowStableDiffusionPipeline
pipe = OneFlowStableDiffusionPipeline.from_pretrained(%r, use_auth_token=True, revision="fp16")
%s
noise = flow.tensor(numpy.random.default_rng(0).normal(size=(1, 4, 8, 8)), dtype=flow.float32)
drawn = pipe("a", latents=noise, num_inference_steps=2, compile_unet=False, compile_vae=False)
drawn.images[0].save(%r)
"""


@pytest.mark.parametrize("recipe", ["text_to_image", "dreambooth", "prior_preservation", "lora"])
def test_the_loader_s_block_can_be_pasted_into_a_recipe(recipe, tmp_path):
    file = (
        shutil.copytree(shipped.RECIPES, tmp_path / "configs") / shipped.RECIPE_FILES[recipe].name
    )
    dataset = 'DreamBoothDataset)(instance_data_root="/dog", instance_prompt="x"'
    dataset = 'TXTDataset)(foloder_name="/dog"' if recipe == "text_to_image" else dataset
    file.write_text(file.read_text() + PASTED % dataset)
    assert check(resolve(load_config(file))).dataloader.train.dataset[0].path == "/dog"


def test_train_sh_without_a_count_of_processes(tmp_path):
    script = "bash", ROOT / "tools/train.sh", "train_net.py", "configs/lora_config.py"
    said = run(*script, "--demo", "--dry-run", cwd=tmp_path, PYTHON=sys.executable).stdout
    assert "x ranks 1 " in said


def test_auto_takes_every_gpu(monkeypatch, capfd, tmp_path):
    monkeypatch.setattr(engines, "probe", lambda *_: Hardware("cuda", "a GPU", gpus=3))
    assert main(["train", "lora", "--demo", "--dry-run", "--nproc=auto", f"--out={tmp_path}"]) == 0
    assert "3 x a GPU" in capfd.readouterr().out


@pytest.mark.engine("oneflow")
def test_its_inference_scripts_need_no_import_of_latentloom(tmp_path):
    short = "--demo", EAGER, "train.train_iter=3", "optim.lr=0.01"
    for recipe in ("dreambooth", "lora"):
        latentloom("train", recipe, *short, "--out", tmp_path / recipe)
    full = "dreambooth/model_sd_for_inference/"
    lora = 'pipe.unet.load_attn_procs("lora/model_sd_for_inference/")'
    put(tmp_path, {"a.py": SCRIPT % (full, "", "a.png"), "b.py": SCRIPT % (full, lora, "b.png")})
    for script in ("a.py", "b.py"):
        run(sys.executable, script, cwd=tmp_path)
    plain, adapted = read_images(tmp_path)
    assert plain.std() > 0 and (plain != adapted).any()


@pytest.mark.engine("oneflow")
def test_the_hook_does_nothing_until_the_mock_is_enabled():
    script = "import sys, oneflow, transformers\n"
    script += "print([name for name in sys.modules if name.startswith('latentloom')])"
    assert (
        run(sys.executable, "-c", script).stdout.splitlines()[-1] == "['latentloom_oneflow_hook']"
    )
