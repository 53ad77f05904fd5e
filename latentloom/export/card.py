"""The model card: what was trained, and the code that loads it. It names no local path."""

import os
import re
from pathlib import Path

import yaml

from latentloom.config.model import NAMES, StableDiffusion
from latentloom.runs.checkpoint import Checkpoint
from latentloom.runs.identity import family_of, method_of

FILE = "README.md"


def prompts_of(checkpoint: Checkpoint) -> list[str]:
    return [text for key, text in checkpoint.run.items() if key.endswith(".instance_prompt")]


def write(folder: Path, checkpoint: Checkpoint, format: str, is_whole: bool) -> None:
    (folder / FILE).write_text(text(checkpoint, format, is_whole), encoding="utf-8")


def text(checkpoint: Checkpoint, format: str, is_whole: bool) -> str:
    method, run = method_of(checkpoint), checkpoint.run
    series = family_of(checkpoint).series
    prompt = next(iter(prompts_of(checkpoint)), None)
    tag = {"tokens": "textual_inversion", "full": "fine-tuned"}.get(method.kind, method.kind)
    header = {
        "base_model": method.model_path if method.revision else None,
        "library_name": "diffusers",
        "pipeline_tag": "text-to-image",
        "instance_prompt": prompt,
        "tags": [series.lower().replace(" ", "-"), "latentloom", tag],
    }
    base = method.model_path if method.revision else os.path.basename(method.model_path)
    facts = {
        "Steps": checkpoint.steps,
        "Samples": run["samples"],
        "Global batch": run["train.global_batch_size"],
        "Size": f"{run['dataloader.train.dataset[0].size']} px",
        "Learning rate": run["optim.lr"],
        "VAE": method.vae_path and os.path.basename(method.vae_path),
        "Clip skip": method.clip_skip,
        "Prediction": method.prediction_type,
        "Zero terminal SNR": "yes" if method.zero_terminal_snr else None,
    }
    lines = [
        "---",
        yaml.safe_dump({k: v for k, v in header.items() if v}, sort_keys=False) + "---",
        f"\n# {NAMES[method.kind]} of {series}\n",
        "Trained with latentloom. The base model's license applies.\n",
        "| | |\n|---|---|",
        *(f"| {name} | {value} |" for name, value in facts.items() if value is not None),
    ]
    if format == "diffusers":
        code = "\n".join(_code(checkpoint, method, is_whole, base, prompt or "a photo"))
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))
        lines += ["\n`HERE` is this folder.\n", f"{fence}python", code, fence]
        if method.factors > 1 and not is_whole:
            lines.append("\nPEFT reads several butterfly factors only with its CUDA extension.")
    return "\n".join(lines) + "\n"


def _code(
    checkpoint: Checkpoint, method: StableDiffusion, is_whole: bool, base: str, prompt: str
) -> list[str]:
    components = sorted({name.partition(".")[0] for name in checkpoint.weights})
    source = "HERE" if is_whole else repr(base)
    # Left to itself, transformers loads SDXL's text encoders in another precision than the rest.
    lines = [
        "import torch",
        "from diffusers import DiffusionPipeline",
        "",
        f"pipe = DiffusionPipeline.from_pretrained({source}, dtype=torch.float32)",
    ]
    if is_whole:
        pass
    elif method.kind in ("lora", "dora"):
        lines.append("pipe.load_lora_weights(HERE)")
    elif method.kind == "tokens":
        for end in (component.removeprefix("text_encoder") for component in components):
            lines.append(
                f'pipe.load_textual_inversion(f"{{HERE}}/learned_embeds{end}.safetensors", '
                f"tokenizer=pipe.tokenizer{end}, text_encoder=pipe.text_encoder{end})"
            )
    else:
        lines.insert(2, "from peft import PeftModel")
        load = 'pipe.{0} = PeftModel.from_pretrained(pipe.{0}, f"{{HERE}}/{0}").merge_and_unload()'
        lines += map(load.format, components)
    lines += family_of(checkpoint).card_code(components * bool(method.new_tokens), method.usage)
    return [*lines, f"image = pipe({prompt!r}).images[0]"]
