"""What `train` says before it starts and when it is done."""

import logging
import os
import shlex
import shutil
import sys
from pathlib import Path

from latentloom import demo
from latentloom.data.datasets import DreamBoothDataset
from latentloom.job import Job

log = logging.getLogger(__name__)


def show_plan(job: Job) -> None:
    log.info("\n".join(plan_lines(job)))


def plan_lines(job: Job) -> list[str]:
    plan, settings = job.plan, job.settings
    compiler = {"oneflow": "one nn.Graph", "torch": "torch.compile by block"}[plan.engine]
    recomputed = (
        ", activation checkpointing" if settings.train.activation_checkpoint.enabled else ""
    )
    unsharded = "replicated" if plan.ranks > 1 else "none"
    resumed = f", resuming after {job.first_update}" if job.resume_from else ""
    rows = {
        "engine": f"{plan.engine}, {compiler if plan.compiled else 'eager'}{recomputed}",
        "devices": f"{plan.ranks} x {plan.hardware.name}",
        "precision": plan.precision,
        "sharding": f"ZeRO stage {plan.zero_stage}" if plan.zero_stage else unsharded,
        "model": job.base.name,
        "training": _trained(job),
        "data": _data(job),
        "batch": f"{plan.global_batch} = micro batch {plan.micro_batch} x ranks {plan.ranks} "
        f"x accumulation {plan.accumulation}",
        "steps": f"{plan.updates}, with {plan.warmup} of warm-up, at lr {settings.optim.lr:g}"
        + resumed,
        "output": _short(job.folder.path),
    }
    lines = [f"  {name:<10} {value}" for name, value in rows.items()]
    return ["Plan", *lines, *(f"warning: {warning}" for warning in plan.warnings)]


def show_result(job: Job) -> None:
    loader, export = job.settings.dataloader.train, _short(job.folder.export)
    if job.settings.model.train_with_lora:
        options = {
            "model": job.base.name,
            "revision": job.settings.model.revision,
            "adapter": export,
        }
    else:
        options = {"model": export}
    options["prompt"] = loader.dataset[0].all_rows[0].caption
    options |= demo.sampling_for(job.base.name)
    options |= {"size": str(loader.size), "num": "4", "out": _short(job.folder.path / "samples")}
    flags = [f"--{name}={shlex.quote(str(v))}" for name, v in options.items() if v is not None]
    log.info("Done. To generate from the result:\n  %s generate %s", _command(), " ".join(flags))


def _trained(job: Job) -> str:
    model = job.settings.model
    parts = {"UNet": True, "text encoder": model.train_text_encoder, "VAE encoder": model.train_vae}
    names = " and ".join(name for name, trained in parts.items() if trained)
    lora = f"LoRA of rank {model.rank}, alpha {model.alpha:g}, on " if model.train_with_lora else ""
    return f"{lora}the {names}"


def _data(job: Job) -> str:
    loader = job.settings.dataloader.train
    datasets = loader.dataset
    pictures = sum(len(dataset.all_rows) for dataset in datasets)
    paired = [d for d in datasets if isinstance(d, DreamBoothDataset) and d.class_data_root]
    if not paired:
        return f"{pictures} pictures at {loader.size} px"
    present = sum(len(dataset.class_rows) for dataset in paired)
    missing = sum(dataset.missing_class_images for dataset in paired)
    return (
        f"{pictures - present} pictures at {loader.size} px, each paired with one of "
        f"{present + missing} class images" + (f" ({missing} still to draw)" if missing else "")
    )


def _short(path: Path) -> str:
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def _command() -> str:
    """How to call this installation, whose environment may not be the active one."""
    script = Path(sys.executable).with_name("latentloom")
    if not script.exists():
        return f"{shlex.quote(sys.executable)} -m latentloom"
    on_path = shutil.which("latentloom")
    return (
        "latentloom"
        if on_path and os.path.samefile(on_path, script)
        else shlex.quote(_short(script))
    )
