"""That each feature of the OneFlow engine is in the compiled graph."""

import dataclasses
import math
import os
import pickle
import sys
import zipfile

import numpy as np
import pytest
from harness import PROMPT, batches_of, job_for, on_two_ranks, run

from latentloom import engines

pytestmark = pytest.mark.engine("oneflow")


def inspect_graphs(jobs):
    """Runs on each rank. The plans are forced: `make_plan` gives a CPU neither ZeRO nor AMP."""
    rank, found = int(os.environ["RANK"]), {}
    for name, job in jobs.items():
        engine = engines.create(job, rank)
        batch = batches_of(job).at([rank])
        found[name] = facts = {}
        if job.plan.zero_stage:  # It compiles on a CPU, but would abort at its first step.
            graph = engine.compile(batch.map(engine._placement.rows))
        else:
            facts["loss"] = engine.step(batch)().loss
            (graph,) = engine.graphs.values()
            state = engine.state()
            facts["loss_scale"] = state.loss_scale
            facts["moment"] = np.linalg.norm(state.moments["unet.conv_in.weight.exp_avg"])
        ops = graph._compiled_graph_proto.net.op
        facts["checkpointed_share"] = sum("checkpointing" in op.name.lower() for op in ops)
        variables = [op.variable_conf for op in ops if op.name.startswith("model.unet")]
        sizes = [
            (math.prod(v.shape.dim), "S" in "".join(v.nd_sbp)) for v in variables if v.shape.dim
        ]
        facts["split_share"] = sum(n for n, split in sizes if split) / sum(n for n, _ in sizes)
    return found


@pytest.fixture(scope="module")
def graphs(tiny, photos, tmp_path_factory):
    def job(recompute=False, **plan):
        flags = dict(model=tiny, data=photos, prompt=PROMPT, size=16, ranks=2)
        overrides = (
            f"train.activation_checkpoint.enabled={recompute}",
            f"train.cache.enabled={not recompute}",
        )
        made = job_for("dreambooth", *overrides, **flags)
        return dataclasses.replace(made, plan=dataclasses.replace(made.plan, **plan))

    jobs = {"plain": job(), "amp": job(recompute=True, precision="fp16")}
    jobs |= {stage: job(zero_stage=stage) for stage in (1, 2, 3)}
    return on_two_ranks(inspect_graphs, jobs, tmp_path_factory.mktemp("graphs"))


@pytest.mark.slow
@pytest.mark.parametrize("stage", [1, 2, 3])
def test_zero_splits_the_graph_s_variables(stage, graphs):
    assert graphs["plain"]["split_share"] == 0
    assert graphs[stage]["split_share"] > 0.7  # OneFlow leaves small variables whole.


@pytest.mark.slow
def test_activation_checkpointing_adds_recomputation(graphs):
    assert graphs["plain"]["checkpointed_share"] == 0 < graphs["amp"]["checkpointed_share"]


@pytest.mark.slow
def test_the_loss_scale_is_saved_and_leaves_the_gradient_alone(graphs):
    assert graphs["plain"]["loss_scale"] is None
    assert graphs["amp"]["loss_scale"] == {"scale": 2**16, "good_steps": 1}
    for fact in ("loss", "moment"):
        assert graphs["amp"][fact] == pytest.approx(graphs["plain"][fact], rel=1e-4)


def test_enable_oneflow_must_come_before_diffusers():
    script = "import diffusers, latentloom; latentloom.enable_oneflow()"
    assert "before importing diffusers" in run(sys.executable, "-c", script, status=1).stderr


def test_a_user_s_script_loads_no_code_from_a_lora_file(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with zipfile.ZipFile(file := tmp_path / "pytorch_lora_weights.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"x": Payload()}))
    script = f"import latentloom; latentloom.enable_oneflow(); import torch; torch.load('{file}')"
    assert "only plain tensors" in run(sys.executable, "-c", script, status=1).stderr
    assert not (tmp_path / "ran").exists()


CHECK_KERNELS = """
import os
import numpy as np
from latentloom.engines.oneflow.placement import flow

rng = np.random.default_rng(0)
for rows, inner, columns in [(1, 7, 3), (77, 768, 320), (513, 321, 1031)]:
    a, b = (rng.standard_normal(s, np.float32) for s in [(rows, inner), (inner, columns)])
    exact = np.einsum("ij,jk", a.astype(float), b.astype(float))  # without any BLAS
    np.testing.assert_allclose((flow.tensor(a) @ flow.tensor(b)).numpy(), exact, atol=3e-4)
print(os.environ.get("OPENBLAS_CORETYPE"), os.environ["ONEFLOW_ENABLE_ONEDNN_OPTS"])
"""


def test_the_chosen_matrix_kernel_is_right_and_a_user_s_choice_is_kept(monkeypatch):
    for name in ("OPENBLAS_CORETYPE", "ONEFLOW_ENABLE_ONEDNN_OPTS"):
        monkeypatch.delenv(name, raising=False)
    ours = run(sys.executable, "-c", CHECK_KERNELS, OPENBLAS_VERBOSE=2)
    if np.core._multiarray_umath.__cpu_features__["AVX2"]:
        assert ours.stdout.endswith("Haswell 0\n") and "Core: Haswell" in ours.stderr
    own = dict(OPENBLAS_CORETYPE="Nehalem", ONEFLOW_ENABLE_ONEDNN_OPTS=1)
    assert run(sys.executable, "-c", CHECK_KERNELS, **own).stdout.endswith("Nehalem 1\n")
