"""From a config to a Job. Every mistake that can be found without weights is found here."""

import dataclasses
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from latentloom.cache.choice import choose
from latentloom.config.settings import check
from latentloom.data.corpus import Corpus
from latentloom.data.datasets import DreamBoothDataset, TrainLoader
from latentloom.data.noise import NoiseSchedule
from latentloom.data.sources import is_on_disk
from latentloom.data.sources.storage import is_remote
from latentloom.data.tokenizer import TokenizerFiles
from latentloom.engines.interface import Hardware
from latentloom.errors import UserError
from latentloom.job import Job
from latentloom.plan import make_plan
from latentloom.pretrained import hub
from latentloom.pretrained.base_model import BaseModel
from latentloom.runs import identity
from latentloom.runs.checkpoint import Checkpoint

_DATA_FOLDERS = ("folder_name", "foloder_name", "instance_data_root")


def with_absolute_paths(node: Any, key: str = "") -> Any:
    """The resolved config with its input paths anchored, so that it runs again from anywhere."""
    if isinstance(node, dict):
        return {name: with_absolute_paths(value, name) for name, value in node.items()}
    if isinstance(node, list):
        return [with_absolute_paths(item) for item in node]
    if not (node and isinstance(node, str)):
        return node
    path = os.path.abspath(os.path.expanduser(node))
    # Class images go to a folder that may not exist yet, and is no name on the hub for that.
    is_new = key in ("load_weight", "output_dir", "class_data_root") and not is_remote(node)
    if is_new or (key in _DATA_FOLDERS and is_on_disk(node)):
        return path
    return path if key == "model_path" and os.path.exists(path) else node


def prepare(resolved: dict[str, Any], engine: str, hardware: Hardware, ranks: int) -> Job:
    settings = check(resolved)
    loader, train = settings.dataloader.train, settings.train
    _check_folders(loader, Path(train.output_dir))
    corpus = Corpus.open(loader)
    plan = make_plan(settings, engine, hardware, ranks, len(corpus))
    base = BaseModel.find(settings.model.model_path, settings.model.revision, weights=False)
    rows = plan.updates * plan.global_batch * loader.rows_per_sample
    tokenizer = _tokenizer_folder(loader, settings.model.model_path, base)
    # Each of these refuses what it cannot read.
    base.latent_shape(loader.size)
    TokenizerFiles(tokenizer)
    NoiseSchedule(base.config("scheduler"))
    caching = choose(settings, corpus, base, rows)
    run = identity.describe(settings, plan, base, corpus)
    return Job(settings, plan, base, corpus, caching, tokenizer, run)


def with_start(job: Job, resume: bool, allowed: Collection[str] = ()) -> Job:
    """The job with the checkpoint that it starts from, if any."""
    if resume and (checkpoint := job.folder.latest()):
        changes = identity.check_resumable(checkpoint, job.identity, allowed)
        if checkpoint.updates > job.plan.updates:
            raise UserError(
                f"{checkpoint.folder} has made {checkpoint.updates} updates, and the config asks "
                f"for {job.plan.updates}. Raise train.train_iter, or export that checkpoint."
            )
        warnings = (*job.plan.warnings, *(f"Resuming although {change}." for change in changes))
        plan = dataclasses.replace(job.plan, warnings=warnings)
        return dataclasses.replace(job, plan=plan, resume_from=checkpoint)
    if path := job.settings.train.load_weight:
        checkpoint = Checkpoint.open(Path(path))
        remedy = "Match these keys, or export it and pass that to --model"
        identity.check_method(checkpoint, job.identity, remedy)
        return dataclasses.replace(job, first_weights=checkpoint)
    return job


def _check_folders(loader: TrainLoader, run: Path) -> None:
    for dataset in loader.dataset:
        if run.is_relative_to(dataset.path):
            raise UserError(
                f"The run's folder, {run}, is inside the data, and its pictures would be trained "
                "on. Pass --out a folder outside --data."
            )
        if isinstance(dataset, DreamBoothDataset) and dataset.class_data_root:
            folder = Path(dataset.class_data_root)
            can_exist = folder.parent.is_dir() or folder.is_relative_to(run)
            if dataset.num_class_images and (folder.is_file() or not can_exist):
                raise UserError(
                    f"class_data_root is {folder}, where no folder can be made. Check it."
                )
            if folder.is_relative_to(dataset.path):
                raise UserError(
                    f"The class images in {folder} would count as pictures of the subject. "
                    "Keep --class-data outside --data."
                )


def _tokenizer_folder(loader: TrainLoader, model_path: str, base: BaseModel) -> Path:
    sources = {
        tuple(d.tokenizer_pretrained_folder or (model_path, "tokenizer")) for d in loader.dataset
    }
    if len(sources) > 1:
        raise UserError("All datasets need the same tokenizer_pretrained_folder.")
    name, *subfolder = sources.pop()
    root = base.folder if name == model_path else hub.locate(name, weights=False)
    return root.joinpath(*subfolder)
