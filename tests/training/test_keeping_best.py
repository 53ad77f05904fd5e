"""`train.keep_best` on a run whose learning rate climbs until it does harm."""

import json
import shutil

from harness import EAGER, FP32, latentloom, slow_on_oneflow, stored

from latentloom import Run
from latentloom.system.json_files import read_records

WORDS = (
    *("train", "lora", "--demo", EAGER, FP32, "--steps=60", "--batch=2", "--lr=0.5"),
    *("train.warmup_iter=60", "train.scheduler=constant", "train.checkpointer.max_to_keep=1"),
    *("train.evaluation.enabled=True", "train.evaluation.eval_period=3"),
    *("train.evaluation.samples=4", "train.keep_best.enabled=True"),
    *("train.keep_best.metric=validation_loss", "train.keep_best.patience=3"),
)


@slow_on_oneflow
def test_it_keeps_the_best_checkpoint_stops_early_and_resumes_to_the_same_end(tmp_path):
    said = latentloom(*WORDS, "--nproc=2", "--out", out := tmp_path / "run").stdout
    run = Run(out)
    losses = {x["updates"]: x["loss"] for x in read_records(out / "validation.json")}
    best = min(losses, key=losses.get)
    assert 0 < best == max(losses) - 3 * 3 and len(run.metrics) == max(losses) < 60
    assert json.loads((run.best / "state.json").read_text())["updates"] == best
    assert run.checkpoints == [run.best, out / f"model_{max(losses) - 1:07d}"]
    assert "Stopped early" in said and f"Best: {run.best}, after {best} steps" in said

    lost = shutil.ignore_patterns(run.checkpoints[-1].name, "model_sd_for_inference")
    broken = shutil.copytree(out, tmp_path / "broken", ignore=lost)
    latentloom(*WORDS, "--nproc=2", "--resume", "--out", broken)
    assert stored(broken) == stored(out) and Run(broken).best.name == run.best.name
    assert (broken / "keep_best.json").read_text() == (out / "keep_best.json").read_text()
