"""BOFT, textual inversion and the training options give the same run on OneFlow as on PyTorch."""

import pickle
import sys

import numpy as np
import pytest
from harness import (
    DATASET,
    EAGER,
    ROOT,
    STOCK_PYTHON,
    distance,
    latentloom,
    metrics,
    run,
    slow_on_oneflow,
)

pytestmark = pytest.mark.engine("oneflow")
TEXT = "model.train_text_encoder=True"
USUAL = ("train.train_iter=4", "train.amp.enabled=False", "optim.lr=0.003", "optim.eps=1e-5")
USUAL += ("train.cache.enabled=True", "train.min_snr_gamma=5", "train.noise_offset=0.1")
OPTIONS = ("model.lora_dropout=0.3", "train.loss.kind=huber", "train.multires_noise.iterations=3")
# The first three are compiled on OneFlow.
CASES = {
    "boft": ("boft", TEXT, "model.boft_dropout=0.5", "train.num_accumulation_steps=2"),
    "tokens": ("textual_inversion", "model.initializer_token=circle", "model.num_vectors=2"),
    "options": ("lora", *OPTIONS, "train.max_timestep=500", "model.adapter_layers=[to_k,conv1]"),
    "wide-lora": ("lora", "model.adapter_layers=[transformer,resnet]", "model.clip_skip=2"),
    "pretraining": ("dreambooth", "model.from_scratch=True", f"{DATASET}.masks=alpha"),
}


@pytest.fixture(scope="module")
def results(tiny, families, photos, tmp_path_factory):
    def on(python, compiled):
        jobs, file = {}, tmp_path_factory.mktemp("engine") / "results.pickle"
        for name, words in CASES.items():
            model = families / "sd2" if name == "wide-lora" else tiny
            flags = dict(model=model, data=photos, prompt="a <subject>", size=16)
            jobs[name] = (*words, *USUAL, *[EAGER] * (name not in compiled)), flags
        file.write_bytes(pickle.dumps(jobs))
        run(python, ROOT / "tests/scripts/train_in_process.py", file, file)
        return pickle.loads(file.read_bytes())

    return on(sys.executable, list(CASES)[:3]), on(STOCK_PYTHON, [])


@pytest.mark.parametrize("case", CASES)
def test_the_losses_and_weights_agree(case, results):
    (losses, weights), (expected_losses, expected_weights) = (result[case] for result in results)
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-4)
    assert distance(weights, expected_weights) < 1e-4
    assert case != "boft" or distance(weights, expected_weights, ".boft_R") < 1e-3


@slow_on_oneflow
def test_boft_on_two_ranks(results, tiny_flags, tmp_path):
    spread = ("--nproc=2", "train.num_accumulation_steps=1", EAGER, "--prompt=a <subject>")
    latentloom("train", *CASES["boft"], *USUAL, *tiny_flags, *spread, "--out", tmp_path)
    np.testing.assert_allclose(metrics(tmp_path), results[1]["boft"][0], rtol=1e-4)
