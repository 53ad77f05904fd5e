"""The PyTorch engine on a GPU, against itself untuned on the CPU. Run them with --gpu."""

import logging
import os

import numpy as np
import pytest
from harness import (
    DATASET,
    EAGER,
    PROMPT,
    batches_of,
    distance,
    job_for,
    latentloom,
    metrics,
    read_pictures,
    run_updates,
    write_noise_pictures,
)
from judge import is_subject

from latentloom import engines
from latentloom.adapters.trained import overlay_of
from latentloom.adapters.writing import write_for_peft

pytestmark = [pytest.mark.gpu, pytest.mark.engine("torch")]
PLAIN = (EAGER, "graph.tuned=False", "train.amp.enabled=False")
TEXT = "model.train_text_encoder=True"
METHODS = {
    "full": ("dreambooth", "train.ema.enabled=True", "train.num_accumulation_steps=2"),
    "lora": ("lora", TEXT, "optim.params.text_encoder_lr=1e-4"),
    "boft": ("boft", "model.boft_dropout=0.25", "train.activation_checkpoint.enabled=True"),
    "tokens": ("textual_inversion", "model.initializer_token=circle"),
}


@pytest.fixture
def job(families, photos):
    def on(device, recipe, *overrides, family="sd1", data=photos, **flags):
        flags |= dict(model=families / family, data=data, size=16)
        flags |= {} if recipe == "textual_inversion" else dict(prompt=PROMPT)
        flags |= dict(hardware=engines.probe("torch")) if device == "cuda" else {}
        usual = ("train.train_iter=8", "train.train_micro_batch_size=2", "optim.eps=1e-5")
        return job_for(recipe, *usual, "optim.lr=1e-3", *overrides, **flags)

    return on


@pytest.fixture
def exact_convolutions():
    import torch

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.mark.parametrize("method", METHODS)
def test_replayed_updates_match_plain_ones_and_never_wait(method, job, exact_convolutions):
    import torch

    plain, expected = run_updates(job("cpu", *METHODS[method], *PLAIN))
    tuned = job("cuda", *METHODS[method], "train.amp.enabled=False")
    engine, losses = run_updates(tuned)
    assert len(engine._replay.recordings) == 1
    np.testing.assert_allclose(losses, expected, rtol=1e-4)
    ours, theirs = engine.state(), plain.state()
    assert distance(ours.moments, theirs.moments, ".exp_avg") < 1e-4
    assert distance(ours.ema or ours.weights, theirs.ema or theirs.weights) < 1e-4

    batch = batches_of(tuned).at(range(tuned.plan.global_batch))
    for replay in (engine._replay, None):
        engine._replay = replay
        engine._stepper.steps.zero_()
        torch.cuda.set_sync_debug_mode("error")
        try:
            pending = engine.update(batch)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert pending().applied


def test_recordings_of_two_shapes_run_in_any_order(job, exact_convolutions, tmp_path):
    write_noise_pictures(tmp_path / "wide", 2, (64, 22))
    write_noise_pictures(tmp_path / "tall", 2, (22, 64))
    words, flags = ("lora", "train.train_iter=14"), dict(data=tmp_path, buckets=2)
    expected = run_updates(job("cpu", *words, *PLAIN, **flags))[1]
    engine, losses = run_updates(job("cuda", *words, "train.amp.enabled=False", **flags))
    assert len(engine._replay.recordings) == 2
    np.testing.assert_allclose(losses, expected, rtol=1e-4)


def test_fp16_trains_sdxl_and_a_recording_skips_an_overflow(job):
    words = ("lora", TEXT, "train.ema.enabled=True")
    expected = run_updates(job("cpu", *words, *PLAIN, family="sdxl"))[1]
    engine, losses = run_updates(half := job("cuda", *words, "train.amp.dtype=fp16", family="sdxl"))
    assert engine._replay.recordings
    np.testing.assert_allclose(losses, expected, rtol=0.02)

    engine._stepper.steps.fill_(4)
    before, batch = engine.state(), batches_of(half).at([0, 1])
    assert not engine.update(batch._replace(weight=batch.weight * 1e8))().applied
    after = engine.state()
    assert (after.optimizer_steps, after.loss_scale["scale"]) == (4, before.loss_scale["scale"] / 2)
    for kind in ("weights", "moments", "ema"):
        assert distance(getattr(after, kind), getattr(before, kind)) == 0


def test_an_update_that_cannot_be_recorded_runs_as_usual(job, caplog):
    expected = run_updates(job("cpu", "lora", *PLAIN))[1]
    engine = engines.create(tuned := job("cuda", "lora"), 0)
    engine.model.unet.conv_out.register_forward_hook(lambda _, __, y: y * bool(y.isfinite().all()))
    with caplog.at_level(logging.INFO):
        np.testing.assert_allclose(run_updates(tuned, engine)[1], expected, rtol=0.02)
    assert "No CUDA graphs: recording failed" in caplog.text and not engine._replay.recordings


@pytest.mark.parametrize(
    "override",
    [
        *(f"model.adapter={kind}" for kind in ("dora", "loha", "lokr", "oft")),
        "optim._target_=torch.optim.Adamax",
    ],
)
def test_other_adapters_and_optimisers_train_in_bf16(override, job):
    expected = run_updates(job("cpu", "lora", override, *PLAIN))[1]
    np.testing.assert_allclose(run_updates(job("cuda", "lora", override))[1], expected, rtol=0.02)


def test_peft_with_its_cuda_extension_reads_two_butterfly_factors(job, families, tmp_path):
    import torch
    from diffusers import UNet2DConditionModel
    from peft import PeftModel

    engine, _ = run_updates(trained := job("cpu", "boft", "optim.lr=0.05", *PLAIN))
    (adapter,) = overlay_of(trained.settings.model, engine.weights(), "").adapters
    write_for_peft(tmp_path, adapter, trained.settings.model, None)
    unet = UNet2DConditionModel.from_pretrained(families / "sd1/unet").cuda()
    inputs = torch.randn(1, 4, 8, 8), torch.ones(1), torch.randn(1, 5, 16)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        engine.model.rotations()
        theirs = PeftModel.from_pretrained(unet, tmp_path / "unet")(*(x.cuda() for x in inputs))
        torch.testing.assert_close(
            theirs[0].cpu(), engine.model.unet(*inputs)[0], atol=1e-4, rtol=0
        )


def test_the_demo_is_learnt_and_watched(tmp_path):
    watch = (
        f"--sample-prompt={PROMPT}",
        "train.evaluation.enabled=True",
        "train.samples.period=999",
    )
    said = latentloom(
        "train", "dreambooth", "--demo", *watch, f"--out={tmp_path}", cold=True
    ).stdout
    assert "bf16" in said and "No CUDA graphs" not in said and said.count("Validation loss") == 2
    draw = ("--num=16", "--steps=20", "--guidance=3", f"--prompt={PROMPT}", f"--out={tmp_path}/x")
    latentloom("generate", f"--model={tmp_path}/model_sd_for_inference", *draw, cold=True)
    assert np.mean(list(map(is_subject, read_pictures(tmp_path / "x")))) >= 0.75


def test_a_deterministic_run_resumes_to_the_same_bytes(tmp_path):
    words = ("train", "dreambooth", "--demo", "train.deterministic=True", "train.ema.enabled=True")
    words += ("train.train_iter=12", "train.checkpointer.period=5", f"{DATASET}.flip=True")
    latentloom(*words, f"--out={tmp_path}", cold=True)
    losses = metrics(tmp_path)
    os.rename(tmp_path / "model_final", unbroken := tmp_path / "unbroken")
    os.rename(tmp_path / "model_0000009", tmp_path / "set_aside")
    latentloom(*words, f"--out={tmp_path}", "--resume", cold=True)
    assert metrics(tmp_path) == losses
    for file in unbroken.glob("*.safetensors"):
        assert file.read_bytes() == (tmp_path / "model_final" / file.name).read_bytes()
