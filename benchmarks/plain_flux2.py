"""The baseline for FLUX.2 klein: eager diffusers and PEFT in bf16, on encoded inputs.

    python benchmarks/plain_flux2.py MODEL_FOLDER --size 256

It trains the `lora` recipe's layers with gradient checkpointing, and prints one line of JSON.
"""

import argparse
import json
import statistics
import time

import peft
import torch
from diffusers import Flux2KleinPipeline, Flux2Transformer2DModel

from latentloom.engines.pytorch.meter import peak_bytes

LAYERS = r".*\.(to_[qkv]|add_[qkv]_proj|to_out\.0|to_add_out|to_qkv_mlp_proj)|single.*\.to_out"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name, default in (("size", 1024), ("steps", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args, device = parser.parse_args(), "cuda" if torch.cuda.is_available() else "cpu"

    half = torch.bfloat16
    model = Flux2Transformer2DModel.from_pretrained(args.model, subfolder="transformer", dtype=half)
    model.to(device).enable_gradient_checkpointing()
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=4, target_modules=LAYERS))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5)
    grid = torch.randn(1, 128, args.size // 16, args.size // 16, device=device)
    text = torch.randn(1, 512, model.config.joint_attention_dim, device=device)
    ids = Flux2KleinPipeline._prepare_latent_ids(grid), Flux2KleinPipeline._prepare_text_ids(text)
    latents, seconds = grid.flatten(2).transpose(1, 2), []
    for _ in range(args.steps):
        began = time.perf_counter()
        noise, level = torch.randn_like(latents), torch.rand(1, device=device)
        with torch.autocast(device, half):
            noisy = torch.lerp(latents, noise, level).to(half)
            predicted = model(noisy, text.to(half), level, *(x.to(device) for x in ids)).sample
        (loss := (predicted.float() - (noise - latents)).square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()  # as for a progress bar
        seconds.append(time.perf_counter() - began)
    step = statistics.median(seconds[1:])
    print(json.dumps({"step_seconds": step, "peak_memory_gib": peak_bytes(device) / 2**30}))


if __name__ == "__main__":
    main()
