"""What makes a run the same run, by config key. A checkpoint stores it; resuming compares it."""

import dataclasses
import os
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from omegaconf import OmegaConf

from latentloom.adapters.methods import method_for
from latentloom.adapters.methods.interface import Method
from latentloom.config.datasets import DreamBoothDataset, TrainLoader, TXTDataset
from latentloom.config.model import StableDiffusion
from latentloom.config.optimizer import AdamW, OptimizerParams
from latentloom.config.python_files import get_config
from latentloom.config.schedules import Schedule
from latentloom.config.settings import Settings
from latentloom.data.corpus import Corpus
from latentloom.data.masks import is_a_folder
from latentloom.data.vocabulary import tag_frequencies
from latentloom.families.pretrained import PretrainedModel
from latentloom.families.registry import Family, family_named, find_model
from latentloom.runs.checkpoint import STATE, Checkpoint
from latentloom.runs.plan import Plan
from latentloom.system.cache_store import key_of
from latentloom.system.errors import UserError, blaming, listing

# These keys define what the stored tensors are, so no flag can allow them to change.
METHOD = tuple(
    f"model.{key}"
    for key in (
        *("train_text_encoder", "train_vae", "train_with_lora", "lora_rank", "lora_alpha"),
        *("adapter", "adapter_layers", "placeholder_token", "num_vectors"),
        *("boft_block_size", "boft_block_num", "boft_n_butterfly_factor"),
    )
)
OPTIMIZER = "optim.target"  # Absent for latentloom's AdamW.
FAMILY = "family"
_SHOWN = {"updates": "steps"}  # stored keys that messages and --allow-change know by another name
TAGS = "tags"  # how many images have each tag, for the metadata of an adapter's file
LICENSE = "license"  # the base model's, for the model card
TOKENIZER_SOURCE = "tokenizer_folder"  # The value is None if the model's own tokenizer is used.
# These keys say where files are, or what another entry covers. Only the content of files is
# compared, so they may move.
_UNCOMPARED = (
    *(
        f"model.{key}"
        for key in ("model_path", "revision", "base_config", "lora_weights", "vae_path")
    ),
    TOKENIZER_SOURCE,
    FAMILY,
    LICENSE,
    TAGS,
)
# These keys do not change the loss beyond rounding, or are covered by another entry, like `data`.
_HARMLESS = re.compile(
    r"""(
    graph | model | train\.(
        output_dir | log_period | checkpointer | cache | load_weight | ema\.on_cpu
        | train_micro_batch_size | num_accumulation_steps | global_batch_size | train_iter
        | train_epoch | activation_checkpoint | zero_optimization | rdma_enabled | nccl_\w+
        | evaluation | samples | adapter_files | keep_best | writers | deterministic
        | offload | fused_backward | dist | input_placement_device | test_micro_batch_size
    ) | dataloader\.train\.(
        num_workers | shard_cache_gb | max_bad_share | dataset\[\d+\]\.(
            folo?der_name | \w+_data_root | split | skip_bad | num_class_images | thres
            | references | kohya_root | tokenizer\w*
        )
    ))(\.|$)""",
    re.VERBOSE,
)


def describe(
    settings: Settings, plan: Plan, base: PretrainedModel, corpus: Corpus
) -> dict[str, Any]:
    return {
        **dict(_flat(_spelled_out(settings.model), "model")),
        "model.model_path": base.name,
        "model.revision": base.revision,
        "model": _model_digest(base),
        FAMILY: base.family,
        LICENSE: base.license,
        "tokenizer": base.tokenizer_digest(base.folder_of("tokenizer")),
        TOKENIZER_SOURCE: base.tokenizer and str(base.tokenizer),
        "data": corpus.fingerprint(),
        TAGS: tag_frequencies(corpus) if settings.model.has_adapter else {},
        "samples": plan.samples,
        "updates": plan.steps,
        "train.global_batch_size": plan.global_batch,
        **{key: value for key, value in _flat(settings, "") if not _HARMLESS.match(key)},
    }


def method_of(checkpoint: Checkpoint) -> Method:
    keys = {
        k.removeprefix("model."): v for k, v in checkpoint.run.items() if k.startswith("model.")
    }
    with blaming(checkpoint.folder / STATE):
        return method_for(StableDiffusion(**keys))


def family_of(checkpoint: Checkpoint) -> Family:
    """The run's family. If none is stored it is Stable Diffusion, whose families share one card."""
    return family_named(checkpoint.run.get(FAMILY, "sd1"))


def base_of(checkpoint: Checkpoint, moved_to: str | None) -> PretrainedModel:
    config = method_of(checkpoint).config
    if moved_to is None:
        base = find_model(config.model_path, config.revision, config.usage)
    else:
        own_configs = dataclasses.replace(config.usage, base_config=None)
        overrides = config.usage if os.path.isfile(moved_to) else own_configs
        base = find_model(moved_to, None, overrides)
    if folder := checkpoint.run.get(TOKENIZER_SOURCE):
        if base.tokenizer_digest(Path(folder)) != checkpoint.run["tokenizer"]:
            raise UserError(f"The run's tokenizer, in {folder}, has changed since it was trained.")
        base = dataclasses.replace(base, tokenizer=Path(folder))
    return base


def check_method(checkpoint: Checkpoint, now: Mapping[str, Any], remedy: str) -> None:
    if changed := _changes(checkpoint.run, now, METHOD):
        raise UserError(
            f"{checkpoint.folder} trained other parameters. {remedy}:{listing([*changed.values()])}"
        )


def check_resumable(
    checkpoint: Checkpoint, now: Mapping[str, Any], allowed: Collection[str]
) -> list[str]:
    """Refuse any change that is not `allowed`, and describe the allowed changes."""
    check_method(checkpoint, now, "Restore these keys, or start a new run")
    if checkpoint.run.get(OPTIMIZER) != now.get(OPTIMIZER):
        raise UserError(
            f"{checkpoint.folder} holds the state of {checkpoint.run.get(OPTIMIZER, 'AdamW')}. "
            "To change the optimizer, start a new run with train.load_weight."
        )
    stored = {shown: key for key, shown in _SHOWN.items()}
    allowed = [stored.get(key, key) for key in allowed]
    for key in allowed:
        if key not in (*now, "all"):
            raise UserError(f"--allow-change {key}: resuming does not compare that. Leave it out.")
    changed = differences(checkpoint.run, now)
    if refused := [key for key in changed if key not in allowed and "all" not in allowed]:
        flags = " ".join(f"--allow-change '{_SHOWN.get(key, key)}'" for key in refused)
        raise UserError(
            f"The run has changed since {checkpoint.folder}:"
            f"{listing([changed[key] for key in refused])}\n"
            f"Restore this, start a new run, or carry on regardless with {flags}."
        )
    return list(changed.values())


def differences(then: Mapping[str, Any], now: Mapping[str, Any]) -> dict[str, str]:
    """A line for each key that has changed."""
    then = {**_defaults_for(then, [key for key in now if key not in then]), **then}
    keys = [key for key in now if key in then and key not in _UNCOMPARED]
    moved = [
        k for k in keys if k.endswith(".masks") and is_a_folder(then[k]) and is_a_folder(now[k])
    ]
    changed = _changes(then, now, [key for key in keys if key not in moved])
    if "data" in changed:
        changed.pop("samples", None)
    return changed


def _defaults_for(then: Mapping[str, Any], keys: list[str]) -> dict[str, Any]:
    """Defaults for `keys`: a run saved before a key existed behaved as that key's default does."""
    found: dict[str, Any] = {}
    train = get_config("common/train.py") if keys else OmegaConf.create()
    for key in keys:
        group, _, name = key.rpartition(".")
        kinds: tuple[type, ...] = {
            "model": (StableDiffusion,),
            "optim": (AdamW,),
            "optim.params": (OptimizerParams,),
            "dataloader.train": (TrainLoader,),
            "train.scheduler": (Schedule,),
        }.get(group, (TXTDataset, DreamBoothDataset) if f"{group}.size" in then else ())
        fields = (field for kind in kinds for field in dataclasses.fields(kind))
        if field := next((field for field in fields if field.name == name), None):
            found |= _flat(field.default, key)
        elif key.startswith("train.") and not key.startswith("train.scheduler."):
            # A missing scheduler key is not a new key: it belongs to a different schedule.
            found[key] = OmegaConf.select(train, key)
    return found


def _model_digest(base: PretrainedModel) -> str:
    if base.revision:
        return key_of(base.revision, base.digest("vae"))[:16] if base.vae else base.revision
    return key_of(*map(base.digest, (*base.components, "scheduler")))[:16]


def _spelled_out(config: StableDiffusion) -> StableDiffusion:
    """The config in canonical form, with the defaults that the tensors depend on filled in."""
    keys = method_for(config).written_out()
    return dataclasses.replace(config, train_with_lora=config.has_adapter, **keys)


def _changes(
    then: Mapping[str, Any], now: Mapping[str, Any], keys: Collection[str]
) -> dict[str, str]:
    def change(key: str) -> str:
        if key == "data":
            counts = f"{then['samples']} samples then, {now['samples']} now"
            return f"data: the images, their captions or their order differ ({counts})"
        if key == "tokenizer":
            return "tokenizer: its vocabulary, merges or special tokens differ"
        if key == "model":
            was, is_now = (f"{run['model.model_path']} at {run[key][:8]}" for run in (then, now))
            return f"model: the base was {was}, and is now {is_now}"
        return f"{_SHOWN.get(key, key)} was {then.get(key)!r} and is now {now[key]!r}"

    return {key: change(key) for key in keys if then.get(key) != now[key]}


def _flat(value: Any, key: str) -> Iterator[tuple[str, Any]]:
    if dataclasses.is_dataclass(value):
        if key == "train.scheduler":
            yield key, type(value).__name__
        for field in dataclasses.fields(value):
            yield from _flat(getattr(value, field.name), f"{key}.{field.name}".lstrip("."))
    elif key == "dataloader.train.dataset":
        for number, dataset in enumerate(value):
            yield from _flat(dataset, f"{key}[{number}]")
    elif isinstance(value, str):
        yield key, str(value)  # An `Embedded` object is stored by its name alone.
    else:
        yield key, list(value) if isinstance(value, tuple) else value  # JSON has no tuples.
