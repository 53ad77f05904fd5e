"""What the image UIs read from a file's header."""

import json
from pathlib import Path

from latentloom.export.card import prompts_of
from latentloom.families.pretrained import PretrainedModel
from latentloom.families.stable_diffusion.marks import PREDICTION_KEY
from latentloom.runs.checkpoint import Checkpoint
from latentloom.runs.identity import method_of


def model_spec(base: PretrainedModel, title: str, suffix: str = "") -> dict[str, str]:
    """Stability AI's model specification."""
    architecture = {
        "sd1": "stable-diffusion-v1",
        "sd2": "stable-diffusion-v2-768-v" if base.predicts_v else "stable-diffusion-v2-512",
        "sdxl": "stable-diffusion-xl-v1-base",
    }[base.family]
    return {
        "modelspec.sai_model_spec": "1.0.0",
        "modelspec.architecture": architecture + suffix,
        "modelspec.implementation": "sgm",
        "modelspec.title": title,
        PREDICTION_KEY: "v" if base.predicts_v else "epsilon",
    }


def kohya_metadata(checkpoint: Checkpoint, base: PretrainedModel, file: Path) -> dict[str, str]:
    method, run = method_of(checkpoint), checkpoint.run
    version = {"sd1": "sd_v1", "sd2": "sd_v2", "sdxl": "sdxl_base_v1-0"}[base.family]
    tags = {tag.strip(): run["samples"] for p in prompts_of(checkpoint) for tag in p.split(",")}
    fields = {
        "network_module": "networks.lora" if method.kind == "lora" else "lycoris.kohya",
        "network_dim": method.rank,
        "network_alpha": method.alpha,
        "base_model_version": version + "_v" * (base.predicts_v and not base.is_xl),
        "v2": base.family == "sd2",
        "clip_skip": method.clip_skip,
        "zero_terminal_snr": base.overrides.zero_terminal_snr,
        "output_name": file.stem,
        "steps": checkpoint.steps,
        "learning_rate": run["optim.lr"],
        "num_train_images": run["samples"],
        "tag_frequency": json.dumps({"dataset": tags} if tags else {}),
    }
    return {f"ss_{k}": str(v) for k, v in fields.items()} | model_spec(base, file.stem, "/lora")
