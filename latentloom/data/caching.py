"""Which encoders a run replaces with the cache."""

from typing import NamedTuple

from latentloom.config.datasets import crop_places
from latentloom.config.settings import Settings
from latentloom.data.corpus import Corpus, Part
from latentloom.data.templates import TEMPLATES
from latentloom.families.pretrained import BaseModel
from latentloom.system.cache_store import GB, Store, root
from latentloom.system.disk import free_bytes

NOUNS = {"vae": "latents", "text_encoder": "text"}


class Caching(NamedTuple):
    parts: tuple[str, ...] = ()
    reasons: tuple[str, ...] = ()  # for leaving out the others


def choose(settings: Settings, corpus: Corpus, base: BaseModel, rows: int) -> Caching:
    """Cache each part whose inputs come round again, and whose entries for `rows` rows fit."""
    if not settings.train.cache.enabled:
        return Caching()
    model, datasets = settings.model, settings.dataloader.train.dataset
    objections = {
        "vae": {
            "the VAE is trained": model.train_vae,
            "crop_positions is None": any(crop_places(d) is None for d in datasets),
        },
        "text_encoder": {
            "the text encoder is trained": model.trains_text,
            "tags are shuffled": any(d.shuffle_tags for d in datasets),
        },
    }
    channels, height, width = base.latent_shape(settings.dataloader.train.size)
    latents = sum(_views(part, len(corpus.shapes)) for part in corpus.parts)
    captions = sum(map(_captions, corpus.parts))
    text_width = sum(map(base.text_width, base.text_parts))
    needs = {
        "vae": min(rows, latents) * 2 * channels * height * width * 4,
        "text_encoder": min(rows, captions) * base.token_limit * text_width * 4,
    }
    room, limit = settings.train.cache.max_gb * GB, "train.cache.max_gb"
    if sum(needs.values()) > free_bytes(root()) / 2 and (disk := _disk_share()) < room:
        room, limit = disk, "half of the free disk"
    parts, reasons = [], []
    for part, noun in NOUNS.items():
        too_big = {f"{needs[part] / GB:.3g} GB would not fit {limit}": needs[part] > room}
        reason = next((why for why, holds in (objections[part] | too_big).items() if holds), None)
        if reason:
            reasons.append(f"no {noun}: {reason}")
        else:
            parts.append(part)
            room -= needs[part]
    return Caching(tuple(parts), tuple(reasons))


def _views(part: Part, shapes: int) -> int:
    pictures = len(part.pictures.source) + part.class_count * shapes
    return pictures * (crop_places(part.dataset) or 1) * (2 if part.dataset.flip else 1)


def _captions(part: Part) -> int:
    templates = len(TEMPLATES[part.dataset.templates]) if part.dataset.templates else 1
    return templates * (3 if part.dataset.prompts[0] else len(part.pictures.source) + 1)


def _disk_share() -> float:
    """The cache must not take the room that checkpoints need."""
    return (free_bytes(root()) + sum(entry.size for entry in Store("encodings").entries())) / 2
