"""Turn a config into a Job. Every user error that can be found without weights is found here."""

import dataclasses
import itertools
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from latentloom.config.datasets import TrainLoader, held_out
from latentloom.config.embedded import Embedded
from latentloom.config.optimizer import ExternalOptimizerConfig
from latentloom.config.settings import Dataloader, Settings, check
from latentloom.data.caching import choose
from latentloom.data.corpus import Corpus
from latentloom.data.masks import is_a_folder
from latentloom.data.sources import is_on_disk
from latentloom.data.sources.storage import is_remote
from latentloom.data.vocabulary import example_captions
from latentloom.evaluation.saved_run import sampling_of
from latentloom.families import hub
from latentloom.families.pretrained import FastPath, PretrainedModel
from latentloom.families.registry import find_model
from latentloom.inference.generator import check_scheduler
from latentloom.runs import capabilities, identity
from latentloom.runs.checkpoint import Checkpoint
from latentloom.runs.job import Job
from latentloom.runs.plan import make_plan
from latentloom.system.devices import Hardware
from latentloom.system.errors import UserError, blaming
from latentloom.training import adapter_files, keeping_best
from latentloom.training.cautions import cautions
from latentloom.training.writers import check_installed

_DATA_FOLDERS = ("folder_name", "foloder_name", "instance_data_root", "data")
_SAMPLE_STEPS = 20
_MODELS = ("model_path", "base_config", "vae_path", "tokenizer_pretrained_folder")


def with_absolute_paths(node: Any, key: str = "") -> Any:
    """The resolved config with absolute paths, so that it can run again from any directory."""
    if isinstance(node, dict):
        return {name: with_absolute_paths(value, name) for name, value in node.items()}
    if isinstance(node, list):
        # A tokenizer is named by a folder and a subfolder.
        first = key if key == "tokenizer_pretrained_folder" else ""
        return [with_absolute_paths(item, "" if n else first) for n, item in enumerate(node)]
    if not (node and isinstance(node, str)):
        return node
    path = os.path.abspath(os.path.expanduser(node))
    # The folder for class images may not exist yet. That does not make it a name on the hub.
    is_new = key in ("load_weight", "output_dir", "class_data_root") and not is_remote(node)
    is_local = key in ("lora_weights", "references", "reference") or (
        key == "masks" and is_a_folder(node)
    )
    if is_new or is_local or (key in _DATA_FOLDERS and is_on_disk(node)):
        return path
    return path if key in _MODELS and os.path.exists(path) else node


def prepare(resolved: dict[str, Any], engine: str, hardware: Hardware, ranks: int) -> Job:
    settings = _with_size(check(resolved))
    loader, train = settings.dataloader.train, settings.train
    _check_folders(loader, Path(train.output_dir))
    corpus = Corpus.open(loader)
    plan = make_plan(settings, engine, hardware, ranks, len(corpus))
    method = settings.model
    base = find_model(method.model_path, method.revision, method.usage, weights=False)
    capabilities.enforce_model(base, engine)
    rows = plan.steps * plan.global_batch * loader.rows_per_sample
    base = dataclasses.replace(base, tokenizer=_other_tokenizer(loader, method.model_path, base))
    # Each of these calls raises an error for a model config that it cannot read.
    base.latent_shape(loader.size)
    corpus = corpus.in_multiples_of(base.size_multiple)
    for side in {side for shape in corpus.shapes for side in shape}:
        base.latent_shape(side)
    if loader.dataset[0].references and not base.takes_references:
        raise UserError(f"{base.title} cannot be trained to edit. Leave the references out.")
    settings = _with_sampling(settings, base, corpus)
    plan = dataclasses.replace(plan, cuda_graphs=plan.cuda_graphs and base.suits_cuda_graphs)
    model_warnings = base.check_trainable(train.min_snr_gamma)
    if plan.uses_onnx_runtime and FastPath.ONNX_RUNTIME not in base.fast_paths:
        raise UserError(f"ONNX Runtime cannot train {base.title}. Use graph.backend=inductor.")
    text_bytes = 2 if base.language_models and plan.precision == "bf16" else 4
    with blaming(f"A config in {base.folder}"):
        caching = choose(settings, corpus, base, rows, text_bytes)
    run = identity.describe(settings, plan, base, corpus)
    shown = tuple(train.samples.prompts or example_captions(corpus, train.samples.captions))
    validation = _validation(settings, corpus)
    validation = validation and validation.in_multiples_of(base.size_multiple)
    job = Job(settings, plan, base, corpus, caching, run, validation, sample_prompts=shown)
    _check_method(job)
    _check_optimizer(job)
    _check_loss(job)
    _check_extras(job)
    return job.replanned(warnings=(*plan.warnings, *model_warnings, *cautions(job)))


def with_start(job: Job, resume: bool, allowed: Collection[str] = ()) -> Job:
    """The job with the checkpoint that it starts from, if any."""
    if resume and (checkpoint := job.folder.latest()):
        changes = identity.check_resumable(checkpoint, job.identity, allowed)
        if checkpoint.steps > job.plan.steps:
            raise UserError(
                f"{checkpoint.folder} has made {checkpoint.steps} steps, and the config asks "
                f"for {job.plan.steps}. Raise train.train_iter, or export that checkpoint."
            )
        warnings = (*job.plan.warnings, *(f"Resuming although {change}." for change in changes))
        return dataclasses.replace(job.replanned(warnings=warnings), resume_from=checkpoint)
    if path := job.settings.train.load_weight:
        checkpoint = Checkpoint.open(Path(path))
        remedy = "Match these keys, or export it and pass that to --model"
        identity.check_method(checkpoint, job.identity, remedy)
        return dataclasses.replace(job, first_weights=checkpoint)
    return job


def _with_size(settings: Settings) -> Settings:
    loader, method = settings.dataloader.train, settings.model
    if loader.dataset[0].size:
        return settings
    size = find_model(method.model_path, method.revision, method.usage, weights=False).native_size
    return dataclasses.replace(settings, dataloader=Dataloader(loader.at_native_size(size)))


def _with_sampling(settings: Settings, base: PretrainedModel, corpus: Corpus) -> Settings:
    """Fill in the samples' settings that are left to the model and the data."""
    samples, (steps, guidance) = settings.train.samples, base.usual_sampling
    references = corpus.subsets[0].images.references
    samples = dataclasses.replace(
        samples,
        steps=samples.steps or min(steps, _SAMPLE_STEPS),
        guidance=samples.guidance or guidance,
        reference=samples.reference or (str(references.each[0][0]) if references else None),
    )
    return dataclasses.replace(settings, train=dataclasses.replace(settings.train, samples=samples))


def _validation(settings: Settings, corpus: Corpus) -> Corpus | None:
    evaluation, loader = settings.train.evaluation, corpus.loader
    if not evaluation.enabled:
        if evaluation.data:
            raise UserError("train.evaluation.data needs train.evaluation.enabled=True.")
        return None
    if evaluation.eval_iter < 1:
        raise UserError("train.evaluation.eval_iter must be at least 1 where evaluation is on.")
    if not evaluation.data:
        return corpus
    dataset = held_out(loader.dataset[0], evaluation.data)
    return Corpus.open(dataclasses.replace(loader, dataset=[dataset]))


def _check_method(job: Job) -> None:
    method, tokenizer = job.settings.model, job.tokenizer()
    job.base.check_method(job.method.components(job.base))
    # Checking layer shapes needs the weights, and a model on the hub may not be downloaded yet.
    if job.base.revision is None or not method.has_adapter:
        job.method.check(job.base)
    if method.placeholder_token:
        new = tokenizer.ids(method.placeholder_token)[0]
        for subset in job.corpus.subsets:
            source, prompt = subset.images.source, subset.dataset.prompts[0]
            if prompt or source.is_listed:  # This check does not read through shards.
                own = (text for index in range(len(source)) for text in source.captions(index))
                others = filter(None, (subset.dataset.trigger, subset.dataset.default_caption))
                texts = itertools.chain(others, [prompt] if prompt else own)
                if not any(new in tokenizer.ids(text) for text in texts):
                    raise UserError(
                        f"No prompt for {subset.dataset.path} has {method.placeholder_token}, so "
                        "nothing would be learned. Add it, or set model.placeholder_token."
                    )


def _check_optimizer(job: Job) -> None:
    optim, method = job.settings.optim, job.settings.model
    for key in ("text_encoder_lr", "text_encoder_2_lr"):
        if getattr(optim.params, key) is not None and not method.train_text_encoder:
            raise UserError(f"optim.params.{key} needs model.train_text_encoder=True.")
    if optim.params.text_encoder_2_lr is not None and not job.base.text_encoders[1:]:
        raise UserError(
            f"{job.base.title} has one text encoder. Leave optim.params.text_encoder_2_lr out."
        )
    if optim.params.lora_plus_ratio and not job.method.has_up_matrices:
        raise UserError("optim.params.lora_plus_ratio needs a LoRA or a DoRA.")
    if isinstance(optim, ExternalOptimizerConfig):
        optim.locate()


def _check_loss(job: Job) -> None:
    train, timesteps = job.settings.train, job.base.timesteps
    job.objective()
    if not (train.min_timestep or 0) < (train.max_timestep or timesteps) <= timesteps:
        raise UserError(
            "train.min_timestep must be below train.max_timestep, which can be at most the "
            f"model's {timesteps} timesteps."
        )
    if (function := train.loss.function) and not isinstance(function, Embedded):
        raise UserError(
            f"The loss was a Python function, {function}, which a saved config cannot hold. Train "
            "from the script or .py config that defines it."
        )
    if function and not callable(function.value):
        raise UserError("train.loss.function must be a function of (prediction, target).")


def _check_extras(job: Job) -> None:
    check_installed(job.settings.train.writers)
    if job.sample_prompts:
        sampling_of(job.settings).check(job.base.with_sampler(job.settings.train.samples.sampler))
    if job.settings.train.adapter_files.enabled:
        adapter_files.check(job)
    keeping_best.check(job)
    if any(subset.missing_class_images for subset in job.corpus.subsets):
        check_scheduler(job.base)


def _check_folders(loader: TrainLoader, run: Path) -> None:
    for dataset in loader.dataset:
        data = Path(dataset.path).resolve()
        if run.is_relative_to(dataset.path) or run.resolve().is_relative_to(data):
            raise UserError(
                f"The run's folder, {run}, is inside the data, and its images would be trained "
                "on. Pass --out a folder outside --data."
            )
        if dataset.class_path:
            folder = Path(dataset.class_path)
            can_exist = folder.parent.is_dir() or folder.is_relative_to(run)
            if dataset.num_class_images and (folder.is_file() or not can_exist):
                raise UserError(
                    f"class_data_root is {folder}, where no folder can be made. Check it."
                )
            if folder.is_relative_to(dataset.path) or folder.resolve().is_relative_to(data):
                raise UserError(
                    f"The class images in {folder} would count as images of the subject. "
                    "Keep --class-data outside --data."
                )


def _other_tokenizer(loader: TrainLoader, model_path: str, base: PretrainedModel) -> Path | None:
    """The datasets' tokenizer folder, or None if it is the model's own or a copy of that."""
    sources = {
        tuple(d.tokenizer_pretrained_folder or (model_path, "tokenizer")) for d in loader.dataset
    }
    if len(sources) > 1:
        raise UserError("All datasets need the same tokenizer_pretrained_folder.")
    name, *subfolder = sources.pop()
    root = base.folder if name == model_path else hub.locate(name)
    folder, own = root.joinpath(*subfolder), base.folder_of("tokenizer")
    is_same = folder == own or (
        own.is_dir() and base.tokenizer_digest(folder) == base.tokenizer_digest(own)
    )
    return None if is_same else folder
