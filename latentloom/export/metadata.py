"""What the image UIs read from a file's header."""

import json
from pathlib import Path

from latentloom.adapters.methods.interface import AdapterMethod
from latentloom.export.card import prompts_of
from latentloom.families.pretrained import PretrainedModel
from latentloom.runs.checkpoint import Checkpoint


def kohya_metadata(
    checkpoint: Checkpoint, method: AdapterMethod, base: PretrainedModel, file: Path
) -> dict[str, str]:
    config, run = method.config, checkpoint.run
    tags = {tag.strip(): run["samples"] for p in prompts_of(checkpoint) for tag in p.split(",")}
    fields = {
        "network_module": method.kohya_module,
        "network_dim": config.rank,
        "network_alpha": config.alpha,
        "clip_skip": config.clip_skip,
        "output_name": file.stem,
        "steps": checkpoint.steps,
        "learning_rate": run["optim.lr"],
        "num_train_images": run["samples"],
        "tag_frequency": json.dumps({"dataset": tags} if tags else {}),
    }
    return {f"ss_{k}": str(v) for k, v in fields.items()} | base.kohya_header(file.stem)
