"""Turn a checkpoint into files that diffusers or onediff load."""

from pathlib import Path

from latentloom.atomic import written_aside
from latentloom.errors import UserError
from latentloom.export.pipeline import write_for_diffusers, write_for_onediff
from latentloom.pretrained.base_model import BaseModel
from latentloom.runs.checkpoint import Checkpoint
from latentloom.weights import lora_files

FORMATS = {"diffusers": write_for_diffusers, "onediff": write_for_onediff}


def export(
    checkpoint: Checkpoint,
    out: Path,
    format: str = "diffusers",
    merge: bool = False,
    base: BaseModel | None = None,
    ema: bool = False,
) -> None:
    """Write a whole pipeline, or for an unmerged LoRA its files. `base` defaults to the run's."""
    run, lora = checkpoint.run, None
    weights = checkpoint.ema if ema else checkpoint.weights
    if weights is None:
        raise UserError("--ema needs a run that had train.ema.enabled=True. Leave it out.")
    if run["model.train_with_lora"]:
        scale = run["model.lora_alpha"] / run["model.lora_rank"]
        lora = lora_files.Lora.from_weights(weights, scale, checkpoint.folder)
    elif merge:
        raise UserError(
            "--merge folds a LoRA into its base, and this run trained none. Leave it out."
        )
    if lora and not merge and format == "onediff" and lora.modules_of("text_encoder"):
        raise UserError("onediff cannot load a text encoder's LoRA on its own. Add --merge.")

    with written_aside(out) as draft:
        draft.mkdir()
        if lora and not merge:
            lora.write_attention_processors(draft)
            if format == "diffusers":
                lora.write(draft)
        else:
            base = base or BaseModel.find(run["model.model_path"], run["model.revision"])
            FORMATS[format](draft, base, {} if lora else weights, lora)
