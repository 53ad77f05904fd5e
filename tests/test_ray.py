"""Ray Train, always in a network that has only a loopback."""

import json

import numpy as np
import psutil
import pytest
from harness import EAGER, Started, have_ended, latentloom, metrics, stored, updates_logged

pytestmark = pytest.mark.engine("torch")
RAY = "--launcher=ray", "--nproc=2"


@pytest.fixture
def words(tiny_flags):
    steps = "train.train_iter=12", "train.checkpointer.period=3", "train.global_batch_size=2"
    return "train", "lora", *tiny_flags, *steps, EAGER


def family(job):
    return psutil.Process(job.pid).children(recursive=True)


def workers(processes):
    return [p for p in processes if "RayTrainWorker" in " ".join(p.cmdline())]


def test_a_killed_worker_changes_nothing(words, sealed, cache, tmp_path):
    out = tmp_path / "ray"
    job = Started(*words, *RAY, "--out", out, **sealed)
    job.wait_until(lambda: updates_logged(out) >= 4)
    daemons = family(job)
    listening = [c for p in daemons for c in p.net_connections() if c.status == "LISTEN"]
    workers(daemons)[1].kill()
    said = job.finish().stdout
    assert "Ray has replaced its workers. Restart 1" in said and "update 12/12" in said
    assert "New in the cache: latents" in said and "pid=" not in said + job.stderr
    assert have_ended([process.pid for process in daemons])
    print(listening)

    latentloom(*words, "--nproc=2", "--out", tmp_path / "unbroken")
    latentloom(*words, "--out", tmp_path / "alone")
    assert stored(out) == stored(tmp_path / "unbroken")
    np.testing.assert_allclose(metrics(out), metrics(tmp_path / "alone"), atol=1e-4)

    index = json.loads((out / "checkpoint_manager_snapshot.json").read_text())
    last = index["latest_checkpoint_result"]
    assert last["checkpoint_dir_name"] == "model_final"
    assert (last["metrics"]["updates"], last["metrics"]["loss"]) == (12, metrics(out)[-1])
