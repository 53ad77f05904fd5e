"""Train with nothing but diffusers, PEFT and torch: plain_loop.py FOLDER.

FOLDER has task.json and inputs.npz (pixels and random draws), and gets results.npz.
"""

import json
import math
import sys
from pathlib import Path

import numpy as np
import torch
from diffusers import DDPMScheduler, StableDiffusionPipeline
from peft import LoraConfig, inject_adapter_in_model
from torch.nn.functional import mse_loss

folder = Path(sys.argv[1])
task = json.loads((folder / "task.json").read_text())
inputs = {name: torch.from_numpy(x) for name, x in np.load(folder / "inputs.npz").items()}
pipe = StableDiffusionPipeline.from_pretrained(task["model"], safety_checker=None)
scheduler = DDPMScheduler.from_config(pipe.scheduler.config)

if lora := task["lora"]:
    unet_layers, text_layers = ["to_q", "to_k", "to_v", "to_out.0"], r".*(q|k|v|out)_proj"
    inject_adapter_in_model(LoraConfig(**lora, target_modules=unet_layers), pipe.unet)
    inject_adapter_in_model(LoraConfig(**lora, target_modules=text_layers), pipe.text_encoder)
trained, undecayed = {}, set()
for prefix, component in (("unet", pipe.unet), ("text_encoder.text_model", pipe.text_encoder)):
    for path, module in component.named_modules():
        for kind, parameter in module.named_parameters(recurse=False):
            if parameter.requires_grad:
                name = f"{prefix}.{path}.{kind}".replace(".default", "")
                trained[name] = parameter
                if kind == "bias" or isinstance(module, torch.nn.LayerNorm | torch.nn.GroupNorm):
                    undecayed.add(name)
                if ".lora_A." in name:
                    parameter.data.copy_(inputs[name])
optimizer = torch.optim.AdamW(
    [
        {"params": [p for n, p in trained.items() if n not in undecayed]},
        {"params": [p for n, p in trained.items() if n in undecayed], "weight_decay": 0},
    ],
    weight_decay=task["weight_decay"],
    eps=task["eps"],
)


def rate(t, base=task["lr"], total=task["steps"], warmup=task["warmup"]):
    if t < warmup:
        return 0.001 * base + (rate(warmup) - 0.001 * base) * t / warmup
    return base * (0.01 + 0.99 * (1 + math.cos(math.pi * t / total)) / 2)


prompts = task["prompts"] * task["global_batch"]
tokens = pipe.tokenizer(prompts, padding="max_length", return_tensors="pt").input_ids
losses, norms = [], []
for t in range(task["steps"]):
    noise, timesteps = inputs["noise"][t], inputs["timestep"][t].long()
    with torch.no_grad():
        posterior = pipe.vae.encode(inputs["image"][t]).latent_dist
    z = posterior.mean + posterior.std * inputs["posterior_noise"][t]
    z = z * pipe.vae.config.scaling_factor
    noisy = scheduler.add_noise(z, noise, timesteps)
    predicted = pipe.unet(noisy, timesteps, pipe.text_encoder(tokens)[0]).sample
    is_epsilon = scheduler.config.prediction_type == "epsilon"
    target = noise if is_epsilon else scheduler.get_velocity(z, noise, timesteps)
    loss = mse_loss(predicted[0::2], target[0::2])
    loss = loss + task["prior_loss_weight"] * mse_loss(predicted[1::2], target[1::2])
    loss.backward()
    norms.append(torch.nn.utils.clip_grad_norm_(trained.values(), task["clip"]).item())
    for group in optimizer.param_groups:
        group["lr"] = rate(t)
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

results = {name: parameter.detach() for name, parameter in trained.items()}
results |= {f"{name}.exp_avg": optimizer.state[p]["exp_avg"] for name, p in trained.items()}
np.savez(folder / "results.npz", losses=losses, norms=norms, **results)
