"""A short run on the built-in model, which both Linux and Windows train."""

import os
import shutil
from pathlib import Path

import numpy as np
from harness import EAGER, FP32, latentloom, metrics

from latentloom.runs.folder import RunFolder
from latentloom.system.shipped import DEMO_SUBJECT

STEPS = 120  # Pressing Ctrl-C on Windows takes many steps.
DEMO = "train", "lora", "--demo", f"--steps={STEPS}", EAGER, FP32, "train.checkpointer.period=10"
DEMO += ("--lr=1e-3",)  # The demo's own learning rate magnifies every difference in rounding.
PLACE = "mes modèles d'été 写真"
# Under `make test-windows`, the two systems leave their runs here for each other.
EXCHANGE = Path(os.environ["EXCHANGE"]) if "EXCHANGE" in os.environ else None


def resume_elsewhere(finished, out):
    """Copy a run as it was at an earlier checkpoint, and finish it from its saved config."""
    shutil.copytree(finished, out, ignore=shutil.ignore_patterns("model_final", "model_sd_*"))
    assert RunFolder(out).latest().steps < STEPS
    words = "train", out / "config.yaml", "--resume", "--data", DEMO_SUBJECT
    printed = latentloom(*words, cwd=out.parent).stdout
    assert "resuming after" in printed and RunFolder(out).latest().steps == STEPS
    assert os.listdir(out.parent) == [out.name]
    np.testing.assert_allclose(metrics(out), metrics(finished), rtol=0, atol=1e-4)
