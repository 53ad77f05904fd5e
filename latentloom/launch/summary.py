"""The plan that a run prints before it starts."""

import logging

from latentloom.data.caching import NOUNS
from latentloom.data.corpus import Subset
from latentloom.runs.job import Job
from latentloom.runs.plan import obstacle_to_cuda_graphs
from latentloom.system.console import short_path
from latentloom.system.errors import listing

log = logging.getLogger(__name__)


def show_plan(job: Job) -> None:
    log.info("\n".join(plan_lines(job)))


def plan_lines(job: Job) -> list[str]:
    plan, settings = job.plan, job.settings
    unsharded = "replicated" if plan.ranks > 1 else "none"
    if plan.spare_zero_stage:
        unsharded += f", or ZeRO stage {plan.spare_zero_stage} if memory runs out"
    lr = settings.optim.lr * plan.lr_multiplier
    resumed = f", resuming after {job.first_step}" if job.resume_from else ""
    rows = {
        "engine": f"{plan.engine}, {_compiler(job)}{_cuda_graphs(job)}{_recomputed(job)}",
        "devices": f"{plan.ranks} x {plan.hardware.name}",
        "precision": plan.precision,
        "sharding": f"ZeRO stage {plan.zero_stage}" if plan.zero_stage else unsharded,
        "model": job.base.name,
        "training": _trained(job),
        "data": "; ".join(map(_data, job.corpus.subsets)),
        "size": ", ".join(map(str, job.corpus.shapes)),
        "cache": _cache(job),
        "batch": f"{plan.global_batch} = micro batch {plan.micro_batch} x ranks {plan.ranks} "
        f"x accumulation {plan.accumulation}",
        "steps": f"{plan.steps}, with {plan.warmup} of warm-up, at lr {lr:g}" + resumed,
        "output": short_path(job.folder.path),
    }
    lines = [f"  {name:<10} {value}" for name, value in rows.items()]
    return ["Plan", *lines, *_warnings(job)]


def _trained(job: Job) -> str:
    method, ema = job.settings.model, job.settings.train.ema
    text = "text encoders" if job.base.text_encoders[1:] else "text encoder"
    components = {
        job.base.denoiser_title: True,
        text: method.train_text_encoder,
        "VAE encoder": method.train_vae,
    }
    words = f"the {' and '.join(noun for noun, is_trained in components.items() if is_trained)}"
    return job.method.describe(words) + (
        f", with an EMA of decay {ema.decay:g}" if ema.enabled else ""
    )


def _compiler(job: Job) -> str:
    plan = job.plan
    if not plan.compiled:
        return "eager"
    if plan.traits.whole_graph:
        return plan.traits.whole_graph
    if plan.uses_onnx_runtime:
        return "the UNet in ONNX Runtime"
    return (
        "torch.compile by block"
        if job.compiles_blocks
        else "torch.compile on the feed-forward gates"
    )


def _cuda_graphs(job: Job) -> str:
    plan = job.plan
    if not plan.traits.cuda_graphs or plan.hardware.device != "cuda":
        return ""
    obstacle = obstacle_to_cuda_graphs(job.settings, plan.ranks)
    return ", CUDA graphs" if plan.cuda_graphs else f", no CUDA graphs {obstacle}".rstrip()


def _recomputed(job: Job) -> str:
    if share := job.plan.checkpointed_share:
        return ", activation checkpointing" + (f" on {share:.0%} of blocks" if share < 1 else "")
    is_auto = job.settings.train.activation_checkpoint.enabled and not job.plan.uses_onnx_runtime
    return ", activation checkpointing if memory runs out" if is_auto else ""


def _data(subset: Subset) -> str:
    count, epoch = len(subset.images.source), subset.images.length
    words = f"{count} images in {subset.images.source.kind}"
    if epoch > count:
        words += f", {epoch} with repeats"
    if subset.class_count:
        words += f", each paired with one of {subset.class_count} class images"
    if subset.missing_class_images:
        words += f" ({subset.missing_class_images} still to generate)"
    return words + (f", at weight {subset.dataset.weight:g}" if subset.dataset.weight else "")


def _cache(job: Job) -> str:
    cached = " and ".join(NOUNS[component] for component in job.caching.components)
    return "; ".join(filter(None, (cached, *job.caching.reasons))) or "off"


def _warnings(job: Job) -> list[str]:
    skipped = job.corpus.skipped
    own = [f"Leaving out {len(skipped)} bad samples:{listing(skipped)}"] if skipped else []
    if memory_savings := job.plan.memory_savings:
        own.append(
            f"Memory ran out before, so this starts with {memory_savings[-1]}. To try the faster "
            f"settings again, delete {short_path(job.folder.memory_plan)}."
        )
    return [f"warning: {warning}" for warning in (*job.plan.warnings, *own)]
