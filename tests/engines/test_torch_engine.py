"""That each feature of the PyTorch engine is really on. Losses are in test_same_losses.py."""

import dataclasses
import os

import numpy as np
import pytest
from harness import PROMPT, batches_of, job_for, latentloom, on_two_ranks, put, slow

from latentloom import UserError, engines

pytestmark = pytest.mark.engine("torch")


@pytest.fixture
def build(tiny, photos):
    def engine_and_batch(*overrides, recipe="dreambooth", precision="fp32"):
        flags = dict(model=tiny, data=photos, prompt=PROMPT, size=16)
        job = job_for(recipe, "graph.enabled=False", "optim.lr=1e-4", *overrides, **flags)
        # The plan keeps a CPU without native support in fp32, but it can emulate either type.
        job = job.replanned(precision=precision)
        return engines.create(job, 0), batches_of(job).at([0])

    return engine_and_batch


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_amp_computes_in_half_precision_and_keeps_fp32_weights(precision, build):
    exact, batch = build()
    mixed, _ = build(precision=precision)
    seen = set()
    mixed.model.unet.conv_out.register_forward_hook(lambda _, __, out: seen.add(str(out.dtype)))
    for _ in range(3):
        assert mixed.step(batch)().loss == pytest.approx(exact.step(batch)().loss, 0.03)
    assert seen == {"torch.bfloat16" if precision == "bf16" else "torch.float16"}
    assert {weight.dtype for weight in mixed.state().weights.values()} == {np.dtype(np.float32)}


def test_an_fp16_overflow_skips_the_step_and_halves_the_scale(build):
    engine, batch = build(precision="fp16")
    before = {name: p.detach().clone() for name, p in engine.model.trained().items()}
    engine.step(batch._replace(weight=batch.weight * 1e6))()
    state = engine.state()
    assert (state.optimizer_steps, state.loss_scale["scale"]) == (0, 2**15)
    assert all(np.array_equal(state.weights[name], weight) for name, weight in before.items())


@pytest.mark.parametrize("recipe", ["dreambooth", "lora"])
def test_activation_checkpointing_saves_fewer_tensors(recipe, build):
    import torch

    def saved(enabled):
        engine, batch = build(f"train.activation_checkpoint.enabled={enabled}", recipe=recipe)
        kept = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            engine.step(batch)()
        return len(kept)

    assert saved(True) < saved(False) / 2


def test_without_a_compiler_it_warns_and_runs_eagerly(tiny_flags, tmp_path):
    words = ("train", "lora", *tiny_flags, "train.train_iter=1", f"--out={tmp_path}")
    said = latentloom(*words, late=dict(CXX="/no/compiler")).stdout
    assert "torch, eager" in said and "warning: Running eagerly" in said and "Done." in said


def share_held(tensors):
    tensors = list(tensors)
    local = [x.to_local() if hasattr(x, "to_local") else x for x in tensors]
    return sum(x.numel() for x in local) / sum(x.numel() for x in tensors)


def measure_shares(job):
    """Runs on each rank: how much of the optimizer's state and of the frozen weights it holds."""
    rank = int(os.environ["RANK"])
    engine = engines.create(job, rank)
    batch = batches_of(job).at([rank])
    engine.step(batch)()
    shares = [
        share_held(engine._stepper.optimizer.state().values()),
        share_held(p for p in engine.model.parameters() if not p.requires_grad),
    ]
    # In fp16, an overflow on one rank must make every rank skip the step.
    engine.step(batch._replace(weight=batch.weight * (1e8 if rank else 1)))()
    return shares, engine.state().optimizer_steps


@pytest.mark.parametrize(
    ("stage", "shares"),
    [slow(0, [1, 1]), slow(2, [0.5, 1]), (3, [0.5, 0.5])],
)
def test_zero_shards_what_it_says_under_fp16(stage, shares, tiny, photos, tmp_path):
    flags = dict(model=tiny, data=photos, prompt=PROMPT, size=16, ranks=2)
    job = job_for("lora", "graph.enabled=False", **flags)
    plan = dataclasses.replace(job.plan, zero_stage=stage, precision="fp16")
    found = on_two_ranks(measure_shares, dataclasses.replace(job, plan=plan), tmp_path)
    assert found == (pytest.approx(shares, abs=0.02), 1)


def test_gaudi_is_found_through_intel_s_module(monkeypatch, tmp_path):
    """A stand-in with the two documented calls. It shows our wiring, and nothing about a Gaudi."""
    content = "is_available = lambda: True\ndevice_count = lambda: 8\n"
    monkeypatch.syspath_prepend(put(tmp_path, {"stand_in/torch/hpu.py": content}))
    monkeypatch.setattr("latentloom.engines.pytorch.hardware.HABANA", "stand_in")
    found = engines.probe("torch")
    assert (found.device, found.gpus) == ("hpu", 8)
    plan = job_for("lora", model="@demo", data="@synthetic:1", prompt="x", hardware=found).plan
    assert (plan.precision, plan.compiled) == ("bf16", True)
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    with pytest.raises(UserError, match="lazy mode"):
        engines.probe("torch")
