"""Draw from exports with stock diffusers: draw_with_diffusers.py FOLDER.

FOLDER has task.json and latents.npy, and gets diffusers.npz, with an image for each case.
"""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from diffusers import StableDiffusionPipeline
from peft import LoraConfig, inject_adapter_in_model
from safetensors.torch import load_file

folder = Path(sys.argv[1])
task = json.loads((folder / "task.json").read_text())
latents = torch.from_numpy(np.load(folder / "latents.npy"))


def put_checkpoint(pipe, checkpoint, lora):
    """The trained model itself: the checkpoint's tensors, in PEFT's layers for a LoRA."""
    weights = load_file(f"{checkpoint}/weights.safetensors")
    for prefix, component in (
        ("unet.", pipe.unet),
        ("text_encoder.text_model.", pipe.text_encoder),
    ):
        own = {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}
        if lora and own:
            layers = [name.removesuffix(".lora_A.weight") for name in own if ".lora_A." in name]
            inject_adapter_in_model(LoraConfig(**lora, target_modules=layers), component)
            own = {name.replace(".weight", ".default.weight"): v for name, v in own.items()}
        assert not component.load_state_dict(own, strict=False).unexpected_keys


images = {}
for name, case in task["cases"].items():
    pipe = StableDiffusionPipeline.from_pretrained(case["model"])
    assert pipe.safety_checker is not None
    if "checkpoint" in case:
        put_checkpoint(pipe, case["checkpoint"], case.get("peft"))
    if "lora" in case:
        pipe.load_lora_weights(case["lora"])
    if "unet_lora" in case:
        pipe.unet.load_lora_adapter(case["unet_lora"], prefix=None, use_safetensors=False)
    drawn = pipe(
        task["prompt"], latents=latents, num_inference_steps=task["steps"], output_type="np"
    )
    images[name] = drawn.images[0] * 255
np.savez(folder / "diffusers.npz", **images)
