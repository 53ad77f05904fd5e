"""The plan that a run prints before it starts."""

import dataclasses
import logging
from collections.abc import Sequence

from latentloom.adapters.methods.interface import AdapterMethod
from latentloom.config.optimizer import ExternalOptimizerConfig
from latentloom.data.caching import NOUNS
from latentloom.data.corpus import Subset
from latentloom.runs import best, memory_plan
from latentloom.runs.job import Job
from latentloom.runs.plan import obstacle_to_cuda_graphs
from latentloom.system.console import short_path
from latentloom.system.errors import listing, quantity
from latentloom.system.json_files import read_records

log = logging.getLogger(__name__)


def show_plan(job: Job, forecast: Sequence[str] = ()) -> None:
    log.info("%s", "\n".join([*plan_lines(job), *forecast]))


def show_result(job: Job, steps: int) -> None:
    if not job.settings.train.keep_best.enabled:
        return
    if steps < job.plan.steps:
        log.info("Stopped early, after %d steps: the score has stopped improving.", steps)
    records = read_records(job.folder.best_scores)
    scores = {record["steps"]: record["score"] for record in records}
    if (folder := job.folder.best()) and (chosen := best.best_steps(records)):
        file = job.folder.adapter_files().get(chosen)
        also = f" Its adapter file is {short_path(file)}." if file else ""
        log.info("Best: %s, after %d steps.%s", short_path(folder), chosen, also)
        if 0 in scores and scores[0] >= scores[chosen]:
            log.warning("No checkpoint scored better than the weights that the run started from.")


def plan_lines(job: Job) -> list[str]:
    plan, settings = job.plan, job.settings
    unsharded = "replicated" if plan.ranks > 1 else "none"
    if plan.spare_zero_stage:
        unsharded += f", or ZeRO stage {plan.spare_zero_stage} if memory runs out"
    lr = settings.optim.lr * plan.lr_multiplier
    epochs = round(job.timeline.epochs_after(plan.steps), 2)
    resumed = f", resuming after {job.first_step}" if job.resume_from else ""
    rows = {
        "engine": f"{plan.engine}, {_compiler(job)}{_cuda_graphs(job)}{_recomputed(job)}"
        + f", {plan.offloaded_share:.0%} of blocks offloaded" * bool(plan.offloaded_share),
        "devices": f"{plan.ranks} x {plan.hardware.name}",
        "precision": _precision(job),
        "sharding": f"ZeRO stage {plan.zero_stage}" if plan.zero_stage else unsharded,
        "model": job.base.name,
        "training": _trained(job),
        "layers": _layers(job),
        "data": "; ".join(map(_data, job.corpus.subsets)),
        "size": ", ".join(map(str, job.corpus.shapes)),
        "cache": _cache(job),
        "batch": f"{plan.global_batch} = micro batch {plan.micro_batch} x ranks {plan.ranks} "
        f"x accumulation {plan.accumulation}",
        "steps": f"{plan.steps}, with {plan.warmup} of warm-up, at lr {lr:g}" + resumed,
        "epochs": f"{epochs:g}, of {quantity(plan.samples, 'image')} each",
        "optimizer": _optimizer(job),
        "schedule": _schedule(job),
        "samples": _samples(job),
        "keeping": _kept(job),
        "output": short_path(job.folder.path),
    }
    lines = [f"  {name:<10} {value}" for name, value in rows.items() if value]
    return ["Plan", *lines, *_warnings(job)]


def _precision(job: Job) -> str:
    model, words = job.settings.model, [str(job.plan.precision)]
    if model.frozen_precision:
        words.append(f"with frozen weights in {model.frozen_precision}")
    if model.trained_precision == "bf16":
        words.append("with trained weights in bf16 and stochastic rounding")
    return ", ".join(words)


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


def _layers(job: Job) -> str:
    method, base = job.method, job.base
    if not isinstance(method, AdapterMethod):
        return ""
    names = ", ".join(method.config.adapter_layers or list(base.adapter_groups)[:1])
    # Counting them needs the weights, and a model on the hub may not be downloaded yet.
    return names if base.revision else f"{names} ({len(method.layers(base))} layers)"


def _optimizer(job: Job) -> str:
    optim, name = job.settings.optim, "AdamW"
    if isinstance(optim, ExternalOptimizerConfig):
        name = optim.target.rpartition(".")[2]
    name += ", fused into the backward pass" * job.settings.train.fused_backward
    settings = {
        "weight decay": optim.weight_decay,
        "clipping at": optim.params.clip_grad_max_norm,
        "text encoder lr": optim.params.text_encoder_lr,
        "second text encoder lr": optim.params.text_encoder_2_lr,
        "LoRA+ ratio": optim.params.lora_plus_ratio,
    }
    return ", ".join([name, *(f"{k} {v:g}" for k, v in settings.items() if v is not None)])


def _schedule(job: Job) -> str:
    schedule, rates = job.settings.train.scheduler, job.learning_rates()
    cycles = dataclasses.asdict(schedule).get("cycles")
    shape = type(schedule).__name__ + (f" in {cycles} cycles" if cycles else "")
    return f"{shape}, ending at lr {rates[-1]:.3g}"


def _samples(job: Job) -> str:
    samples, count = job.settings.train.samples, len(job.sample_prompts)
    grid = f"{quantity(count, 'prompt')} x {quantity(samples.num, 'seed')}"
    return f"{grid}, {job.timeline.describe(samples)}" * bool(count)


def _kept(job: Job) -> str:
    train = job.settings.train
    most = train.checkpointer.max_to_keep
    kept = [f"the final checkpoint and {f'the last {most}' if most else 'all'} before it"]
    if train.keep_best.enabled:
        kept.append(f"the best by {train.keep_best.metric.replace('_', ' ')}")
    if train.adapter_files.enabled:
        kept.append(f"an adapter file {job.timeline.describe(train.adapter_files)}")
    return "; ".join(kept)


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
    obstacle = obstacle_to_cuda_graphs(job.settings, plan.ranks, plan.offloaded_share)
    return ", CUDA graphs" if plan.cuda_graphs else f", no CUDA graphs {obstacle}".rstrip()


def _recomputed(job: Job) -> str:
    if share := job.plan.checkpointed_share:
        return ", activation checkpointing" + (f" on {share:.0%} of blocks" if share < 1 else "")
    is_auto = job.settings.train.activation_checkpoint.enabled and not job.plan.uses_onnx_runtime
    return ", activation checkpointing if memory runs out" if is_auto else ""


def _data(subset: Subset) -> str:
    count, epoch = len(subset.images.source), subset.images.length
    words = f"{quantity(count, 'image')} in {subset.images.source.kind}"
    if epoch > count:
        words += f", {epoch} with repeats"
    if subset.dataset.references:
        words += ", each with a reference"
    if subset.dataset.trigger:
        words += f", with the trigger {subset.dataset.trigger!r}"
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
    if memory_savings := memory_plan.recall(job).get("memory_savings"):
        own.append(
            f"To fit in memory, this starts with {memory_savings[-1]}, as before. To choose the "
            f"settings again, delete {short_path(job.folder.memory_plan)}."
        )
    return [f"warning: {warning}" for warning in (*job.plan.warnings, *own)]
