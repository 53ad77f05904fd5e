"""What the image UIs read from a file's header."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from latentloom.adapters.methods.interface import AdapterMethod
from latentloom.data.prompts import tags_of
from latentloom.export.card import prompts_of, triggers_of
from latentloom.families.pretrained import PretrainedModel
from latentloom.runs.identity import TAGS
from latentloom.runs.timeline import Timeline


def kohya_metadata(
    run: Mapping[str, Any], steps: int, method: AdapterMethod, base: PretrainedModel, file: Path
) -> dict[str, str]:
    """`run` is the run's identity, and `steps` is how many it had made."""
    config, size = method.config, run["dataloader.train.dataset[0].size"]
    timeline = Timeline(run["updates"], run["samples"], run["train.global_batch_size"])
    # Older checkpoints have no count of tags.
    tags = run.get(TAGS) or {tag: run["samples"] for p in prompts_of(run) for tag in tags_of(p)}
    fields = {
        "network_module": method.kohya_module,
        "network_dim": config.rank,
        "network_alpha": config.alpha,
        "clip_skip": config.clip_skip,
        "output_name": file.stem,
        "steps": steps,
        "epoch": timeline.whole_epochs_after(steps) + (not timeline.ends_epoch(steps)),
        "resolution": (size, size),
        "learning_rate": run["optim.lr"],
        "num_train_images": run["samples"],
        "tag_frequency": json.dumps({"dataset": tags} if tags else {}),
    }
    metadata = {f"ss_{k}": str(v) for k, v in fields.items()} | base.kohya_header(file.stem)
    if triggers := triggers_of(run):
        metadata["modelspec.trigger_phrase"] = ", ".join(triggers)
    return metadata | {"modelspec.resolution": f"{size}x{size}"}
