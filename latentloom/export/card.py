"""The model card: what was trained, and the code that loads it. It names no local path."""

import ntpath  # It splits the paths of either system, and a run may come from either.
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from latentloom.adapters.methods.interface import Method
from latentloom.runs.checkpoint import Checkpoint
from latentloom.runs.identity import LICENSE, family_of, method_of

FILE = "README.md"


def prompts_of(run: Mapping[str, Any]) -> list[str]:
    return [text for key, text in run.items() if key.endswith(".instance_prompt") and text]


def triggers_of(run: Mapping[str, Any]) -> list[str]:
    return list({text: None for key, text in run.items() if key.endswith(".trigger") and text})


def write(folder: Path, checkpoint: Checkpoint, format: str, is_whole: bool) -> None:
    (folder / FILE).write_bytes(text(checkpoint, format, is_whole).encode())


def text(checkpoint: Checkpoint, format: str, is_whole: bool) -> str:
    method, run = method_of(checkpoint), checkpoint.run
    config, series = method.config, family_of(checkpoint).series
    prompt = next(iter([*prompts_of(run), *triggers_of(run)]), None)
    header = {
        "base_model": config.model_path if config.revision else None,
        **(license := run.get(LICENSE) or {}),
        "library_name": "diffusers",
        "pipeline_tag": "text-to-image",
        "instance_prompt": prompt,
        "tags": [series.lower().replace(" ", "-"), "latentloom", method.hub_tag],
    }
    base = config.model_path if config.revision else ntpath.basename(config.model_path)
    facts = {
        "Steps": checkpoint.steps,
        "Samples": run["samples"],
        "Global batch": run["train.global_batch_size"],
        "Size": f"{run['dataloader.train.dataset[0].size']} px",
        "Learning rate": run["optim.lr"],
        "VAE": config.vae_path and ntpath.basename(config.vae_path),
        "Frozen weights during training": config.frozen_precision,
        "Clip skip": config.clip_skip,
        "Prediction": config.prediction_type,
        "Zero terminal SNR": "yes" if config.zero_terminal_snr else None,
    }
    lines = [
        "---",
        yaml.safe_dump({k: v for k, v in header.items() if v}, sort_keys=False) + "---",
        f"\n# {method.title} of {series}\n",
        f"Trained with latentloom. The base model's license applies{_named(license)}.\n",
        "| | |\n|---|---|",
        *(f"| {name} | {value} |" for name, value in facts.items() if value is not None),
    ]
    if format == "diffusers":
        code = "\n".join(_code(checkpoint, method, is_whole, base, prompt or "a photo"))
        fence = "`" * max(3, 1 + max(map(len, re.findall("`+", code)), default=0))
        lines += ["\n`HERE` is this folder.\n", f"{fence}python", code, fence]
        if config.factors > 1 and not is_whole:
            lines.append("\nPEFT reads several butterfly factors only with its CUDA extension.")
    return "\n".join(lines) + "\n"


def _named(license: Mapping[str, str]) -> str:
    name = license.get("license_name") or license.get("license") or ""
    words = " ".join(name.replace("`", "").split())
    return f": `{words}`" if words else ""


def _code(
    checkpoint: Checkpoint, method: Method, is_whole: bool, base: str, prompt: str
) -> list[str]:
    config = method.config
    components = sorted({name.partition(".")[0] for name in checkpoint.weights})
    source = "HERE" if is_whole else repr(base)
    lines = ["import torch", *family_of(checkpoint).card_loading(source)]
    if not is_whole:
        lines += method.card_code(components)
    lines += family_of(checkpoint).card_code(components * bool(config.new_tokens), config.usage)
    return [*lines, f"image = pipe(prompt={prompt!r}).images[0]"]
