"""Each mistake ends with status 2 and its remedy, before any weights load or files are written."""

import json
import shutil
import socket

import pytest
from harness import ENGINE, ROOT, write_noise_images

from latentloom.system.shipped import DEMO_MODEL

DEMO, BOFT, TOKENS = (("train", r, "--demo") for r in ("dreambooth", "boft", "textual_inversion"))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["train"], "Name a config file or a recipe"),
        (["train", "dreamboot"], "text_to_image, dreambooth"),
        (["train", "dreambooth"], "Pass --data"),
        (["train", "text_to_image"], "Pass --data"),
        (["train", "dreambooth", "--data", ROOT / "docs"], "Pass --prompt"),
        (
            ["train", ROOT / "tests/libai_style/instance_config.py"],
            "/nowhere, which is not a folder",
        ),
        (["train", "text_to_image", "--demo", "--prompt=x"], "--prompt does not apply"),
        (["train", "prior_preservation", "--demo", "--class-prompt="], "Pass --class-prompt"),
        (["train", "prior_preservation", "--demo", "--class-data=a/b/c"], "no folder can be made"),
        (["train", "lora", "--demo", "model.train_vae=True"], "cannot hold a VAE"),
        ([*DEMO, "--class-data=typo", "--class-prompt=x"], "typo, which is not a folder"),
        ([*DEMO, "--data=.", "--out=/nowhere"], "has no images"),
        ([*DEMO, "--data=."], "is inside the data"),
        ([*DEMO, "--data=some/images"], "HF_HUB_OFFLINE is set"),
        ([*DEMO, "--data=nothing://here"], "Protocol not known"),
        ([*DEMO, "--data=s3://me:secret@bucket"], "holds a token or a password"),
        ([*DEMO, "--allow-change=optim.lr"], "Add --resume"),
        ([*DEMO, "dataloader.train.dataset[0].keep_tokens=1"], "needs shuffle_tags"),
        ([*DEMO, "dataloader.train.dataset[0].background=nocolour"], "background"),
        ([*DEMO, "train.train_micro_batch_size=auto"], "train_micro_batch_size=auto"),
        ([*DEMO, "--model=./missing"], "no model './missing'"),
        ([*DEMO, "--model=."], "has no model_index.json"),
        ([*DEMO, "--model", ROOT / "README.md"], "Cannot read weights from"),
        ([*DEMO, "--model=some/model"], "HF_HUB_OFFLINE is set"),
        ([*DEMO, "--size=30"], "multiple of 8 for this model's VAE, and 30 is not. Try --size 32"),
        ([*DEMO, "--nproc=2", "train.global_batch_size=9"], "batch sizes conflict"),
        ([*DEMO, "--nproc=0"], "--nproc must be at least 1"),
        ([*DEMO, "--prompt", "a", "photo"], "a value with spaces needs quotes"),
        ([*DEMO, "--engine", "torch" if ENGINE == "oneflow" else "oneflow"], "is not installed"),
        ([*DEMO, "--eval-only", "--overwrite"], "Leave --overwrite out"),
        ([*DEMO, "optim._target_=fractions.Fraction"], "an optimizer"),
        ([*DEMO, "model.clip_skip=9"], "skips the whole text encoder"),
        ([*DEMO, "model.zero_terminal_snr=True", "model.prediction_type=epsilon"], "v_prediction"),
        ([*DEMO, "optim.params.text_encoder_lr=1e-5"], "text_encoder_lr"),
        ([*DEMO, "optim._target_=torch.optim.SGD", "optim.momentun=0.9"], "optim"),
        ([*DEMO, "train.evaluation.data=."], "needs train.evaluation.enabled"),
        ([*DEMO, "--sample-prompt=x", "train.samples.steps=1000"], "steps must be below"),
        ([*BOFT, "model.boft_block_size=6"], "do not divide"),
        ([*BOFT, "model.boft_block_size=4", "model.boft_block_num=4"], "Give only one"),
        ([*BOFT, "model.adapter_layers=[resnet]"], "linear layers only"),
        ([*BOFT, "model.adapter_layers=[to_z]"], "'to_z' matches no layer"),
        ([*TOKENS, "--prompt=a dog"], "nothing would be learned"),
        ([*TOKENS, "model.initializer_token=zebra", "model.num_vectors=1"], "or more vectors"),
        ([*TOKENS, "model.train_with_lora=True"], "the new token alone"),
        (["benchmark", "--steps=0"], "--steps must be at least 1"),
        (["report", "."], "holds no run"),
        ([*DEMO, "train.load_weight=."], "is not a checkpoint"),
        (["generate", "--model=missing/", "--prompt=x", "--out=x"], "no model 'missing/'"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_mistakes(arguments, words, refusal, tmp_path):
    assert words in refusal(*arguments)
    assert not list(tmp_path.iterdir())


def test_a_port_in_use(refusal, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        monkeypatch.setenv("PORT", port := str(server.getsockname()[1]))
        assert f"Cannot use port {port}" in refusal(*DEMO, "--nproc=2")


def test_every_broken_image_is_named(refusal, tmp_path):
    data = write_noise_images(tmp_path / "data", 2)
    (data / "cut.png").write_bytes((data / "0.png").read_bytes()[:200])
    (data / "empty.jpg").touch()
    message = refusal(*DEMO, "--data", data)
    assert "cut.png" in message and "empty.jpg" in message and "0.png" not in message


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        (
            "model_index.json",
            {"text_encoder_2": ["transformers", "CLIPTextModel"]},
            "of the families",
        ),
        ("unet/config.json", {"in_channels": 9}, "Only text-to-image"),
        ("scheduler/scheduler_config.json", {"prediction_type": "sample"}, "prediction_type"),
        ("unet/diffusion_pytorch_model.safetensors", None, "unet has no diffusion_pytorch_model"),
        ("tokenizer/vocab.json", None, "neither vocab.json"),
    ],
)
def test_a_model_that_cannot_be_trained(file, change, words, refusal, tmp_path):
    file = shutil.copytree(DEMO_MODEL, tmp_path / "model") / file
    if change:
        file.write_text(json.dumps(json.loads(file.read_text()) | change))
    else:
        file.unlink()
    assert words in refusal(*DEMO, "--model=model")


@pytest.mark.parametrize(
    ("flag", "words"),
    [("--num=0", "num must be"), ("--scale=2", "no adapter"), ("--size=20", "multiple of 8")],
)
def test_mistakes_in_generate(flag, words, refusal):
    assert words in refusal("generate", "--model=@demo", "--prompt=x", "--out=x", flag)
