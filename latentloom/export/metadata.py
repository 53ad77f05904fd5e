"""What the image UIs read from a file's header."""

import json
from pathlib import Path

from latentloom.export.card import prompts_of
from latentloom.families.pretrained import PretrainedModel
from latentloom.runs.checkpoint import Checkpoint
from latentloom.runs.identity import method_of


def kohya_metadata(checkpoint: Checkpoint, base: PretrainedModel, file: Path) -> dict[str, str]:
    method, run = method_of(checkpoint), checkpoint.run
    tags = {tag.strip(): run["samples"] for p in prompts_of(checkpoint) for tag in p.split(",")}
    fields = {
        "network_module": "networks.lora" if method.kind == "lora" else "lycoris.kohya",
        "network_dim": method.rank,
        "network_alpha": method.alpha,
        "clip_skip": method.clip_skip,
        "output_name": file.stem,
        "steps": checkpoint.steps,
        "learning_rate": run["optim.lr"],
        "num_train_images": run["samples"],
        "tag_frequency": json.dumps({"dataset": tags} if tags else {}),
    }
    return {f"ss_{k}": str(v) for k, v in fields.items()} | base.kohya_header(file.stem)
