"""Prepare one of a run's results as a single file to download."""

import shutil
from pathlib import Path
from typing import Literal

from latentloom.adapters.reading import DIFFUSERS_FILE
from latentloom.export import Export
from latentloom.runs.identity import method_of
from latentloom.runs.results import Result

Program = Literal["comfyui", "diffusers"]


def prepare(result: Result, program: Program, stem: str, folder: Path) -> Path:
    file, checkpoint = folder / f"{stem}-{program}.safetensors", result.checkpoint
    # diffusers reads kohya's format too, and this is all that is left of a pruned checkpoint.
    if result.adapter_file and (program == "comfyui" or not checkpoint):
        return Path(shutil.copy(result.adapter_file, folder))
    assert checkpoint
    if program == "comfyui":
        method = method_of(checkpoint)
        format = (
            "single-file" if method.is_full else "kohya" if method.config.has_adapter else "a1111"
        )
        Export(checkpoint, format).write_new(file)
        return file
    Export(checkpoint).write_new(export := folder / "export")
    if {x.name for x in export.glob("**/*.safetensors")} == {DIFFUSERS_FILE}:
        return Path(shutil.copy(export / DIFFUSERS_FILE, file))
    return Path(shutil.make_archive(str(file.with_suffix("")), "zip", export))
