"""A user's own onediff script: draw_with_onediff.py FOLDER. See draw_with_diffusers.py."""

import json
import sys
from pathlib import Path

import numpy as np
import oneflow as flow

import latentloom

latentloom.enable_oneflow()

from onediff import OneFlowStableDiffusionPipeline  # noqa: E402

folder = Path(sys.argv[1])
task = json.loads((folder / "task.json").read_text())
latents = flow.tensor(np.load(folder / "latents.npy"))

images = {}
for name, case in task["cases"].items():
    pipe = OneFlowStableDiffusionPipeline.from_pretrained(case["model"])
    assert pipe.safety_checker is not None
    if "lora" in case:
        pipe.unet.load_attn_procs(case["lora"])
    drawn = pipe(
        task["prompt"],
        latents=latents,
        num_inference_steps=task["steps"],
        output_type="np",
        compile_unet=case.get("graph", False),
        compile_vae=case.get("graph", False),
    )
    images[name] = drawn.images[0] * 255
np.savez(folder / "onediff.npz", **images)
