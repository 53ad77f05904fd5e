"""What `train` says before it starts and when it is done."""

import logging
import os
import shlex
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from latentloom import demo
from latentloom.cache.choice import NOUNS
from latentloom.data.corpus import Part
from latentloom.errors import BadSample, listing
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
        "data": "; ".join(map(_data, job.corpus.parts)),
        "size": ", ".join(map(str, job.corpus.shapes)),
        "cache": _cache(job),
        "batch": f"{plan.global_batch} = micro batch {plan.micro_batch} x ranks {plan.ranks} "
        f"x accumulation {plan.accumulation}",
        "steps": f"{plan.updates}, with {plan.warmup} of warm-up, at lr {settings.optim.lr:g}"
        + resumed,
        "output": _short(job.folder.path),
    }
    lines = [f"  {name:<10} {value}" for name, value in rows.items()]
    return ["Plan", *lines, *_warnings(job)]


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
    options["prompt"] = _a_prompt(job.corpus.parts[0])
    options |= demo.sampling_for(job.base.name)
    options |= {"size": str(loader.size), "num": "4", "out": _short(job.folder.path / "samples")}
    flags = [f"--{name}={shlex.quote(str(v))}" for name, v in options.items() if v is not None]
    if job.settings.train.ema.enabled:
        run, out = (shlex.quote(_short(job.folder.path / name)) for name in ("", "ema"))
        log.info(
            "To export the averaged weights:\n  %s export %s --ema --out=%s", _command(), run, out
        )
    log.info("Done. To generate from the result:\n  %s generate %s", _command(), " ".join(flags))


def _trained(job: Job) -> str:
    model = job.settings.model
    nouns = {"unet": "UNet", "text_encoder": "text encoder", "vae": "VAE encoder"}
    names = " and ".join(nouns[part] for part in model.trained_parts)
    ema = job.settings.train.ema
    lora = f"LoRA of rank {model.rank}, alpha {model.alpha:g}, on " if model.train_with_lora else ""
    return f"{lora}the {names}" + (f", with an EMA of decay {ema.decay:g}" if ema.enabled else "")


def _data(part: Part) -> str:
    count, epoch = len(part.pictures.source), part.pictures.length
    words = f"{count} pictures in {part.pictures.source.kind}"
    if epoch > count:
        words += f", {epoch} with repeats"
    if part.class_count:
        words += f", each paired with one of {part.class_count} class images"
    if part.missing_class_images:
        words += f" ({part.missing_class_images} still to draw)"
    return words + (f", at weight {part.dataset.weight:g}" if part.dataset.weight else "")


def _cache(job: Job) -> str:
    cached = " and ".join(NOUNS[part] for part in job.caching.parts)
    return "; ".join(filter(None, (cached, *job.caching.reasons))) or "off"


def _warnings(job: Job) -> list[str]:
    skipped = job.corpus.skipped
    left_out = [f"Leaving out {len(skipped)} bad samples:{listing(skipped)}"] if skipped else []
    return [f"warning: {warning}" for warning in (*job.plan.warnings, *left_out)]


def _a_prompt(part: Part) -> str:
    with suppress(BadSample, IndexError):
        return part.dataset.prompts[0] or part.pictures.source.read(0).captions[0]
    return "a photo"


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
