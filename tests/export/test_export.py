"""Exports, loaded by stock diffusers and by onediff, draw what the trained model draws."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import (
    ENGINE,
    PROMPT,
    ROOT,
    STOCK_PYTHON,
    latentloom,
    read_images,
    run,
    slow_on_oneflow,
    stock,
)

from latentloom.cli import main
from latentloom.system.randomness import Stream, generator
from latentloom.weights.files import WeightFile

STEPS, SEED = 4, 7
EXPORT = "model_sd_for_inference"
LORA = ("model.lora_rank=2", "model.lora_alpha=6", "optim.lr=0.2")
RUNS = {
    "full": ("dreambooth", "model.train_text_encoder=True", "optim.lr=0.003"),
    "lora": ("lora", *LORA),
    "text_lora": ("lora", *LORA, "model.train_text_encoder=True"),
}
# onediff must also load what the other engine trained and exported.
FROM_TORCH = ("full", "lora") if ENGINE == "oneflow" else ()


@pytest.fixture(scope="module")
def work(tmp_path_factory, tiny, tiny_flags):
    """The three runs, and every export of them."""
    work = tmp_path_factory.mktemp("exports")
    for name, words in RUNS.items():
        short = ("train.train_iter=6", "graph.enabled=False")
        latentloom("train", *words, *tiny_flags, *short, f"--out={work / name}")
    for name in FROM_TORCH:
        there, out = (STOCK_PYTHON, "-m", "latentloom"), work / f"torch-{name}"
        run(*there, "train", work / name / "config.yaml", "train.amp.enabled=False", "--out", out)
        run(*there, "export", out, "--format=onediff", "--out", out / "onediff")
    for name, format, *flags in [
        ("full", "onediff"),
        ("lora", "onediff"),
        ("text_lora", "onediff", "--merge"),
        ("text_lora", "diffusers", "--merge"),
    ]:
        out = f"--out={work / f'{name}-{format}'}"
        assert main(["export", str(work / name), f"--format={format}", *flags, out]) == 0
    noise = generator(SEED, Stream.GENERATION).standard_normal((1, 4, 8, 8), np.float32)
    np.save(work / "latents.npy", noise)
    return work


def write_task(work, cases):
    task = {"prompt": PROMPT, "steps": STEPS, "cases": cases}
    (work / "task.json").write_text(json.dumps(task, default=str))


@pytest.fixture(scope="module")
def drawn(work, tiny):
    peft = {"r": 2, "lora_alpha": 6}
    cases = {
        name: dict(model=tiny, checkpoint=work / name / "model_final", peft=name != "full" and peft)
        for name in RUNS
    }
    for name in FROM_TORCH:
        cases[f"torch-{name}"] = dict(cases[name], checkpoint=work / f"torch-{name}/model_final")
    cases |= {
        "base": dict(model=tiny),
        "full/folder": dict(model=work / "full" / EXPORT),
        "full/onediff format": dict(model=work / "full-onediff"),
        "lora/safetensors": dict(model=tiny, lora=work / "lora" / EXPORT),
        "lora/bin": dict(model=tiny, unet_lora=work / "lora-onediff"),
        "text_lora/safetensors": dict(model=tiny, lora=work / "text_lora" / EXPORT),
        "text_lora/merged": dict(model=work / "text_lora-diffusers"),
    }
    write_task(work, cases)
    stock("draw_with_diffusers.py", work)
    return dict(np.load(work / "diffusers.npz"))


def assert_draws(image, name, drawn, levels=0.25):
    assert np.abs(image - drawn[name]).max() < levels
    assert np.abs(image - drawn["base"]).max() > 10


def test_exports_load_in_stock_diffusers(drawn):
    exported = [case for case in drawn if "/" in case]
    assert len(exported) == 6
    for case in exported:
        assert_draws(drawn[case], case.partition("/")[0], drawn)
    assert np.abs(drawn["text_lora"] - drawn["lora"]).max() > 2


@pytest.mark.engine("oneflow")
def test_exports_load_in_onediff(work, drawn, tiny):
    # Merging an untrained LoRA gives the base model in the onediff format.
    still = ("optim.lr=0", "train.train_iter=1", "graph.enabled=False", f"--out={work / 'still'}")
    latentloom("train", work / "lora/config.yaml", *still)
    latentloom("export", work / "still", "--format=onediff", "--merge", "--out", work / "base")
    cases = {
        "torch-full/eager": dict(model=work / "torch-full/onediff"),
        "torch-lora/eager": dict(model=work / "base", lora=work / "torch-lora/onediff"),
        "full/eager": dict(model=work / "full-onediff"),
        "lora/run's folder": dict(model=work / "base", lora=work / "lora" / EXPORT),
        "lora/graph": dict(model=work / "base", lora=work / "lora-onediff", graph=True),
        "text_lora/merged": dict(model=work / "text_lora-onediff"),
    }
    write_task(work, cases)
    run(sys.executable, ROOT / "tests/scripts/draw_with_onediff.py", work)
    images = np.load(work / "onediff.npz")
    for case in cases:
        assert_draws(images[case], case.partition("/")[0], drawn)


@pytest.mark.parametrize("name", ["full", "text_lora"])
def test_generate_draws_what_stock_diffusers_draws(name, work, drawn, tiny, tmp_path):
    export = work / name / EXPORT
    model = ["--model", export] if name == "full" else ["--model", tiny, "--adapter", export]
    options = ["--prompt", PROMPT, "--steps", STEPS, "--seed", SEED - 1, "--num", 2]
    said = latentloom("generate", *model, *options, "--out", tmp_path)
    other, image = read_images(tmp_path)
    assert_draws(image, name, drawn, levels=1)
    assert (other != image).any()
    assert said.stdout.split() == sorted(map(str, tmp_path.iterdir())) and not said.stderr


@slow_on_oneflow
def test_generate_reads_all_of_a_long_prompt(tiny, tmp_path):
    for last in ("red", "blue"):
        prompt = f"--prompt={'a circle ' * 20}{last}"
        latentloom("generate", "--model", tiny, prompt, "--steps=2", "--out", tmp_path)
    first, second = read_images(tmp_path)
    assert (first != second).any()


def test_export_keeps_the_base_s_names_and_untrained_parts(work, tiny):
    export = work / "full" / EXPORT
    files = {file.relative_to(tiny) for file in tiny.rglob("*.*")}
    assert {file.relative_to(export) for file in export.rglob("*.*")} == files | {Path("README.md")}
    for file in files:
        if file.suffix == ".safetensors" and file.parts[0] in ("unet", "text_encoder"):
            assert set(WeightFile(export / file)) == set(WeightFile(tiny / file))
        else:
            assert (export / file).read_bytes() == (tiny / file).read_bytes()


@slow_on_oneflow
def test_a_bin_base_trains_to_the_same_weights(work, tiny_flags, tmp_path):
    short = ("train.train_iter=2", "graph.enabled=False", "optim.lr=1e-4", "optim.eps=1e-4")
    bases = {"bin": work / "full-onediff", "safetensors": work / "full" / EXPORT}
    for name, base in bases.items():
        latentloom(
            "train", "dreambooth", *tiny_flags, *short, "--model", base, "--out", tmp_path / name
        )
    ours, theirs = (
        WeightFile(tmp_path / name / EXPORT / "unet/diffusion_pytorch_model.safetensors")
        for name in bases
    )
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], atol=1e-6)


def test_export_refuses_what_it_cannot_honor(work, refusal, tmp_path):
    assert "trained none" in refusal("export", work / "full", "--merge", "--out=x")
    assert "--merge" in refusal("export", work / "text_lora", "--format=onediff", "--out=x")
    assert "already exists" in refusal("export", work / "full", "--out", work / "lora")
    assert "train.ema.enabled" in refusal("export", work / "full", "--ema", "--out=x")
    assert "no checkpoint" in refusal("export", work, "--out=x")
    assert "another architecture" in refusal("export", work / "full", "--model=@demo", "--out=x")
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_generate_refuses_an_adapter_that_does_not_fit(work, refusal):
    command = ("generate", "--model=@demo", "--prompt=x", "--out=x", "--adapter")
    assert "another architecture" in refusal(*command, work / "lora")
    assert "not a LoRA" in refusal(*command, work / "full/model_final/weights.safetensors")
