"""The fast paths keep the maths, nothing compiles twice, and the benchmark adds up."""

import json

import numpy as np
import pytest
from harness import (
    EAGER,
    PROMPT,
    batches_of,
    distance,
    job_for,
    latentloom,
    run_updates,
    thorough,
    write_noise_pictures,
)

from latentloom import engines
from latentloom.benchmark.architectures import ARCHITECTURES

pytestmark = pytest.mark.engine("torch")
TEXT = "model.train_text_encoder=True"
METHODS = {
    "full": ("dreambooth", TEXT, "train.ema.enabled=True"),
    "lora": ("lora", TEXT),
    "wide-lora": ("lora", "model.adapter_layers=[transformer,resnet]"),
    "boft": ("boft", "model.boft_dropout=0.5"),
    "tokens": ("textual_inversion", "model.initializer_token=circle"),
    **{kind: ("boft", f"model.adapter={kind}") for kind in ("dora", "loha", "lokr", "oft")},
}


@pytest.fixture
def job(tiny, photos):
    def of(method, *overrides, **flags):
        recipe, *words = METHODS[method]
        flags = dict(model=tiny, data=photos, prompt=f"{PROMPT} <subject>", size=16) | flags
        usual = ("train.amp.enabled=False", "train.train_iter=3", "optim.lr=0.01", "optim.eps=1e-5")
        return job_for(recipe, *words, *usual, *overrides, **flags)

    return of


def assert_same_gradients(tuned, plain, engine=None):
    """By their running mean: in the first update, a LoRA's down matrix has none."""
    ours, theirs = (run_updates(*x)[0].state().moments for x in ((tuned, engine), (plain,)))
    assert distance(ours, theirs, ".exp_avg") < 1e-4


@pytest.mark.parametrize("method", METHODS)
def test_tuned_gradients_are_plain_ones(method, job, families):
    words, model = (EAGER, "optim.lr=1e-3"), families / "sd1"
    plain = job(method, *words, "graph.tuned=False", model=model)
    assert_same_gradients(job(method, *words, model=model), plain)


@pytest.mark.parametrize("backend", ["aot_eager", thorough("torch", "inductor")])
def test_compiled_and_recomputed_boft_has_the_plain_gradients(backend, job):
    """test_same_losses.py compiles full training and LoRA."""
    from latentloom.engines.pytorch.blocks import compile_blocks

    engine = engines.create(
        made := job("boft", EAGER, "train.activation_checkpoint.enabled=True"), 0
    )
    compile_blocks(engine.model.blocks(), backend, debug=-1, fullgraph=True)
    assert_same_gradients(made, job("boft", EAGER, "graph.tuned=False"), engine)


def test_frozen_convolutions_are_packed_and_projections_joined(job):
    import torch

    def operators(*overrides):
        engine = engines.create(made := job("lora", EAGER, *overrides), 0)
        with torch.profiler.profile() as profile:
            engine.update(batches_of(made).at([0]))
        return {event.key: event.count for event in profile.key_averages()}

    tuned, plain = operators(), operators("graph.tuned=False")
    assert tuned["latentloom::packed_convolution"] > 20
    assert tuned["aten::convolution_backward"] < plain["aten::convolution_backward"] / 2
    assert tuned["aten::linear"] < plain["aten::linear"]


@pytest.mark.parametrize(
    "method",
    [
        "full",
        "lora",
        "boft",
        "tokens",
        "oft",
        *(thorough("torch", x) for x in ("dora", "loha", "lokr")),
    ],
)
def test_nothing_compiles_after_a_bucket_s_first_update(method, job, tmp_path):
    import torch
    from torch._dynamo.testing import CompileCounter

    from latentloom.engines.pytorch.blocks import compile_blocks

    write_noise_pictures(tmp_path / "wide", 2, (64, 22))
    write_noise_pictures(tmp_path / "tall", 2, (22, 64))
    made = job(method, "train.train_iter=10", data=tmp_path, buckets=2)
    engine, batches, seen = (
        engines.create(made.replanned(compiled=False), 0),
        batches_of(made),
        set(),
    )
    torch.compiler.reset()
    compile_blocks(
        engine.model.blocks(), counter := CompileCounter(), debug=-1, fullgraph=method != "dora"
    )
    for batch in (batches.at([update]) for update in range(10)):
        with torch.compiler.set_stance("fail_on_recompile" if batch.shapes in seen else "default"):
            assert engine.update(batch)().applied
        seen.add(batch.shapes)
    assert len(seen) == 2 and counter.frame_count >= 4
    assert method == "dora" or counter.frame_count < 2 * len(engine.model.blocks())  # They share.


@pytest.mark.parametrize("method", METHODS)
def test_no_pass_reads_a_tensor_on_the_host(method, job, families):
    """On a GPU that would wait, and no CUDA graph could hold it."""
    import torch
    from torch.utils._python_dispatch import TorchDispatchMode

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
            seen.add(operator)
            return operator(*args, **kwargs or {})

    made, seen = job(method, EAGER, "graph.tuned=False", model=families / "sdxl"), set()
    model, batch = engines.create(made, 0).model, batches_of(made).at([0]).map(torch.tensor)
    with Watch():
        model(*batch).backward()
    reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    waits = {str(operator) for operator in seen if reads & set(operator.tags)}
    assert len(seen) > 20 and waits <= {"aten.index.Tensor"}  # by integers, which is no read


@pytest.mark.parametrize(
    ("name", "published"), [("sd15", 859_520_964), ("sd2", 865_910_724), ("sdxl", 2_567_463_684)]
)
def test_the_benchmark_s_unets_have_the_published_sizes(name, published):
    import torch

    with torch.device("meta"):
        shapes = engines.meter("torch").shapes("unet", ARCHITECTURES[name].parts["unet"])
    assert sum(map(np.prod, shapes.values())) == published


def test_the_benchmark_reports_the_real_loop(tiny, tmp_path):
    flags = ("--size=16", "--batch=4", "--micro-batch=1", "--nproc=2", "--ema", "--steps=2")
    file = tmp_path / "figures.json"
    said = latentloom("benchmark", "--model", tiny, *flags, EAGER, "--json", file, cwd=tmp_path)
    figures = json.loads(file.read_text())
    assert "4 = micro batch 1 x ranks 2 x accumulation 2" in said.stdout and "EMA" in said.stdout
    assert figures["images_per_second"] == pytest.approx(4 / figures["step_seconds"])
    assert 0 < figures["share_of_matrix_rate"] < 1 and 0.1 < figures["peak_memory_gib"] < 4
    assert "images a second" in said.stdout and list(tmp_path.iterdir()) == [file]


def test_the_break_even_step_is_where_the_totals_cross(job, monkeypatch):
    from latentloom.benchmark import timing

    seconds = {"cold": [62, 3, 2, 2, 2], "warm": [12, 2, 2], "eager": [5, 4, 4, 4, 4]}
    device = dict(flops_per_image=10, matrix_rate=20, peak_bytes=2**30)
    monkeypatch.setattr(
        timing, "_timed", lambda job, _, name, **__: timing.Timing(job, seconds[name], device)
    )
    figures = timing.measure(job("lora"), None, steady_only=False)
    assert (figures["compile_cold_seconds"], figures["compile_warm_seconds"]) == (61, 10)
    assert 61 + 2 * figures["break_even_step"] == 1 + 4 * figures["break_even_step"]
    assert figures["share_of_matrix_rate"] == 0.25
