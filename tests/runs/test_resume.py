"""Stop anywhere, continue exactly."""

import os
import shutil
import signal

import numpy as np
import pytest
from harness import (
    DATASET,
    EAGER,
    ENGINE,
    ROOT,
    STOCK_PYTHON,
    Started,
    have_ended,
    latentloom,
    metrics,
    put,
    run,
    slow,
    slow_on_oneflow,
    steps_logged,
    stored,
    zero,
)

from latentloom.runs.checkpoint import Checkpoint
from latentloom.runs.folder import RunFolder
from latentloom.system import shipped
from latentloom.weights.files import WeightFile

EMA = ("train.ema.enabled=True", "train.ema.decay=0.6")
SAVE_OFTEN = ("train.checkpointer.period=3", "train.checkpointer.max_to_keep=2")
METHODS = {
    # One is compiled where that takes seconds. benchmarks/kills.py can compile any.
    "full": ("dreambooth", *EMA, "optim.lr=1e-3", f"graph.enabled={ENGINE == 'oneflow'}"),
    "lora": ("lora", "model.train_text_encoder=True", EAGER),
}
SAVINGS = {
    "quantized-offloaded": ("lora", "model.frozen_precision=nf4", "train.offload.enabled=True"),
    "bf16-8bit-fused": (
        *("dreambooth", *EMA, "--optimizer=adamw8bit", "model.trained_precision=bf16"),
        *("train.fused_backward=True", "optim.params.clip_grad_max_norm=None"),
    ),
    "int8": ("lora", "model.frozen_precision=int8", "model.train_text_encoder=True"),
    "fp8": ("boft", "model.frozen_precision=fp8"),
    "bf16": ("dreambooth", "model.trained_precision=bf16"),
    "bf16-factored": ("dreambooth", "--optimizer=adafactor", "model.trained_precision=bf16"),
}


def freeze_in_a_save(job, out):
    """Stop the rank, and keep it stopped if it was caught with a checkpoint half written."""
    if not list(out.glob(".partial-checkpoint/*")):
        return False
    os.kill(job.ranks[0], signal.SIGSTOP)
    if not (caught := (out / ".partial-checkpoint").exists()):
        os.kill(job.ranks[0], signal.SIGCONT)
    return caught


@slow_on_oneflow
@pytest.mark.parametrize("method", METHODS)
def test_a_killed_run_ends_with_the_same_bytes(method, tiny_flags, tmp_path):
    words = ("train", *METHODS[method], *tiny_flags, *SAVE_OFTEN, "train.train_iter=40", "--resume")
    unbroken, out = tmp_path / "unbroken", tmp_path / "killed"
    latentloom(*words, "--out", unbroken)
    moments = [
        lambda job: steps_logged(out) >= 5,
        lambda job: steps_logged(out) >= 12 and freeze_in_a_save(job, out),
    ]
    if ENGINE == "torch":
        moments = [lambda job: job.ranks, *moments, lambda job: steps_logged(out) >= 29]
    for moment in moments:
        job = Started(*words, "--out", out)
        job.wait_until(lambda: moment(job), pause=0.002)  # noqa: B023
        for pid in (victims := [job.pid, *job.ranks]):
            os.kill(pid, signal.SIGKILL)
        assert job.finish(-signal.SIGKILL) and have_ended(victims)
    assert "resuming after" in latentloom(*words, "--out", out).stdout
    assert metrics(out, "iteration") == list(range(40)) and metrics(out) == metrics(unbroken)
    assert len(stored(out)) >= 4 and stored(out) == stored(unbroken)
    assert sorted(os.listdir(out)) == sorted(os.listdir(unbroken))


@pytest.mark.engine("torch")
@pytest.mark.parametrize("saving", [*[*SAVINGS][:2], *map(slow, [*SAVINGS][2:])])
def test_a_killed_run_that_saves_memory_ends_with_the_same_bytes(saving, tiny_flags, tmp_path):
    """Only the killed run generates samples, which must change nothing either."""
    words = "train", *SAVINGS[saving], *tiny_flags, *SAVE_OFTEN, EAGER, "--steps=14", "--resume"
    latentloom(*words, "--out", unbroken := tmp_path / "unbroken")
    words += "--sample-prompt=a", "train.samples.steps=1", "train.samples.period=4"
    job = Started(*words, "--out", out := tmp_path / "killed")
    job.wait_until(lambda: steps_logged(out) >= 5, pause=0.002)
    for pid in (victims := [job.pid, *job.ranks]):
        os.kill(pid, signal.SIGKILL)
    assert job.finish(-signal.SIGKILL) and have_ended(victims) and steps_logged(out) < 14
    assert "resuming after" in latentloom(*words, "--out", out).stdout
    assert metrics(out) == metrics(unbroken) and stored(out) == stored(unbroken)


@pytest.mark.engine("torch")
def test_another_frozen_precision_is_another_run(tiny_flags, tmp_path, refusal):
    words = "train", "lora", *tiny_flags, EAGER, "--steps=1", "--resume", f"--out={tmp_path}/run"
    latentloom(*words, "model.frozen_precision=int8")
    assert "model.frozen_precision was 'int8' and is now None" in refusal(*words)


@slow_on_oneflow
@pytest.mark.parametrize("layout", [(), slow(zero(2))], ids=["replicated", "sharded"])
def test_three_ranks_resume_to_the_same_bytes(layout, tiny_flags, tmp_path):
    """Three is the fewest whose sum of gradients depends on its order."""
    words = "train", "dreambooth", *tiny_flags, *SAVE_OFTEN, *layout, EAGER, "optim.lr=1e-3"
    words += "train.train_iter=5", "train.num_accumulation_steps=2", "--nproc=3", "--resume"
    latentloom(*words, "--out", unbroken := tmp_path / "unbroken")
    unfinished = shutil.ignore_patterns("model_final", "model_sd_for_inference")
    out = shutil.copytree(unbroken, tmp_path / "resumed", ignore=unfinished)
    assert "resuming after 3" in latentloom(*words, "--out", out).stdout
    assert metrics(out) == metrics(unbroken) and stored(out) == stored(unbroken)


@pytest.fixture(scope="module")
def layouts(tiny_flags, tmp_path_factory):
    """One run with an EMA, on one rank and with ZeRO on two, keeping every checkpoint."""
    words = ("train", "dreambooth", *tiny_flags, *EMA, EAGER, "optim.lr=1e-3", "optim.eps=1e-5")
    words += (
        "train.train_micro_batch_size=None",
        "train.global_batch_size=2",
        "train.train_iter=6",
    )
    words += ("train.checkpointer.period=1", "train.checkpointer.max_to_keep=None")
    words += ("train.amp.enabled=False", *zero(3))
    folders = {ranks: tmp_path_factory.mktemp("layout") for ranks in (1, 2)}
    for ranks, out in folders.items():
        latentloom(*words, f"--nproc={ranks}", f"train.ema.on_cpu={ranks == 1}", "--out", out)
    return folders


@pytest.fixture
def halfway(layouts, tmp_path):
    def copy(ranks=1):
        out = shutil.copytree(layouts[ranks], tmp_path / "run")
        for name in ("model_0000003", "model_0000004", "model_final", "model_sd_for_inference"):
            shutil.rmtree(out / name)
        return out, ("train", out / "config.yaml", "--out", out, "--resume")

    return copy


@pytest.mark.parametrize(
    ("saved_on", "resumed_on"), [(2, 1), pytest.param(1, 2, marks=slow_on_oneflow)]
)
def test_a_checkpoint_resumes_on_other_ranks(saved_on, resumed_on, layouts, halfway):
    out, resume = halfway(saved_on)
    assert "resuming after 3" in latentloom(*resume, f"--nproc={resumed_on}").stdout
    assert metrics(out) == pytest.approx(metrics(layouts[saved_on]), rel=1e-4)
    ours, theirs = (Checkpoint.open(f / "model_final") for f in (out, layouts[saved_on]))
    for name in theirs.weights:
        np.testing.assert_allclose(ours.weights[name], theirs.weights[name], atol=1e-5)
        np.testing.assert_allclose(ours.ema[name], theirs.ema[name], atol=1e-5)


@pytest.mark.engine("torch")
def test_each_rank_saves_only_its_shard(layouts):
    whole = (layouts[1] / "model_final/optimizer.safetensors").stat().st_size
    pieces = list(layouts[2].glob("model_final/optimizer-*-of-00002.safetensors"))
    assert [file.stat().st_size for file in pieces] == pytest.approx([whole / 2] * 2, rel=0.15)


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_ema_is_that_of_diffusers(ranks, layouts):
    from diffusers.training_utils import EMAModel

    oracle, name = EMAModel([], decay=0.6), "unet.conv_in.weight"
    checkpoints = list(map(Checkpoint.open, RunFolder(layouts[ranks]).checkpoints()))
    expected = 0
    for step, checkpoint in enumerate(checkpoints, start=1):
        decay = oracle.get_decay(step)
        expected = decay * expected + (1 - decay) * checkpoint.weights[name]
        np.testing.assert_allclose(checkpoint.ema[name], expected, atol=1e-7)
    assert step == 6 and np.abs(expected - checkpoint.weights[name]).max() > 1e-5


def test_the_ema_is_exported(layouts, tmp_path):
    latentloom("export", layouts[2], "--ema", "--out", tmp_path)
    exported = WeightFile(tmp_path / "unet/diffusion_pytorch_model.safetensors")
    for name, average in Checkpoint.open(layouts[2] / "model_final").ema.items():
        np.testing.assert_array_equal(exported[name.removeprefix("unet.")], average)


@slow_on_oneflow
def test_a_truncated_checkpoint_is_passed_over(layouts, halfway, refusal):
    out, resume = halfway()
    os.truncate(out / "model_0000002/optimizer.safetensors", 10_000)
    os.truncate(out / "model_0000001/state.json", 10)
    put(out, {"last_checkpoint": "model_0000002"})
    said = latentloom(*resume).stdout
    assert "Going back to model_0000000" in said and "optimizer.safetensors" in said
    assert metrics(out) == metrics(layouts[1]) and stored(out) == stored(layouts[1])
    for file in out.glob("model_*/weights.safetensors"):
        file.unlink()
    assert "No checkpoint in" in refusal(*resume)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("optim.lr=0.5", "optim.lr was 0.001 and is now 0.5"),
        ("optim.betas=(0.5,0.9)", "optim.betas was [0.9, 0.999]"),
        ("train.train_iter=9", "steps was 6 and is now 9"),
        ("train.global_batch_size=4", "train.global_batch_size was 2"),
        ("train.scheduler.alpha=0.5", "train.scheduler.alpha was 0.01"),
        ("train.ema.enabled=False", "train.ema.enabled was True"),
        ("--prompt=other", "instance_prompt was"),
        (f"{DATASET}.flip=True", "flip was False"),
        (f"--data={shipped.DEMO_SUBJECT}", "(3 samples then, 5 now)"),
        ("--model=@demo", "and is now @demo"),
        ("model.train_with_lora=True", "trained other parameters"),
        ("--allow-change=optim.rate", "does not compare"),
    ],
)
def test_a_change_is_named_and_refused(change, words, halfway, refusal):
    assert words in refusal(*halfway()[1], change)


def test_an_edited_image_is_noticed_and_moved_inputs_are_not(
    halfway, photos, tiny, refusal, tmp_path
):
    data, model = (shutil.copytree(f, tmp_path / f.name) for f in (photos, tiny))
    harmless = (f"--data={data}", f"--model={model}", "train.log_period=7", "graph.debug=0")
    resume = (*halfway()[1], *harmless, "train.cache.enabled=False", "--dry-run")
    assert "Resuming although" not in latentloom(*resume).stdout
    shutil.copy(data / "0.png", data / "1.png")
    assert "--allow-change 'data'" in refusal(*resume)


@slow_on_oneflow
def test_a_finished_run_can_be_made_longer(layouts, tmp_path):
    out = shutil.copytree(layouts[1], tmp_path / "run")
    longer = ("train.train_iter=8", "--resume", "--allow-change=updates", "--out", out)
    assert "although steps was 6" in latentloom("train", out / "config.yaml", *longer).stdout
    assert metrics(out)[:6] == metrics(layouts[1]) and metrics(out, "iteration") == list(range(8))
    assert [Checkpoint.open(f).steps for f in RunFolder(out).checkpoints()] == list(range(1, 9))


@pytest.mark.engine("oneflow")
def test_weights_move_to_the_other_engine(layouts, tmp_path):
    final = layouts[1] / "model_final"
    still = ("optim.lr=0", "train.train_iter=1", f"train.load_weight={final}", "--out", tmp_path)
    run(STOCK_PYTHON, "-m", "latentloom", "train", layouts[1] / "config.yaml", *still)
    np.testing.assert_equal(
        *(dict(Checkpoint.open(f).weights) for f in (final, tmp_path / "model_final"))
    )


def test_a_checkpoint_of_format_1_resumes_exports_and_reports(tmp_path):
    out = shutil.copytree(ROOT / "tests/fixtures/format_1", tmp_path / "run")
    unbroken = metrics(out)
    resume = (
        "train",
        out / "config.yaml",
        "--resume",
        "--out",
        out,
        "--data",
        shipped.DEMO_SUBJECT,
    )
    assert "resuming after 2" in latentloom(*resume).stdout
    assert metrics(out) == pytest.approx(unbroken, rel=1e-4)
    latentloom("export", out, "--ema", "--out", tmp_path / "ema")
    assert (tmp_path / "ema/pytorch_lora_weights.safetensors").exists()
    latentloom("report", out)
    assert "<svg" in (out / "report.html").read_text()
