"""From an image's own captions to the text that it is trained with."""

import re

import numpy as np

from latentloom.config.datasets import Dataset
from latentloom.data.templates import TEMPLATES


def choices(dataset: Dataset, number: int, own: tuple[str, ...]) -> tuple[str, ...]:
    """The captions that a row picks from. `number` is 1 for a class image, and otherwise 0."""
    prompt, fallback = dataset.prompts[number], dataset.fallback_captions[number]
    captions = (prompt,) if prompt else own or ((fallback,) if fallback else ())
    if dataset.templates and number == 0:
        return tuple(t.format(c) for t in TEMPLATES[dataset.templates] for c in captions)
    return captions


def with_trigger(trigger: str | None, caption: str) -> str:
    return caption if not trigger or _starts_with(trigger, caption) else f"{trigger}, {caption}"


def shuffled(caption: str, keep: int, trigger: str | None, rng: np.random.Generator) -> str:
    """Shuffle all tags but the first `keep`, and any that hold a leading trigger."""
    if trigger and _starts_with(trigger, caption):
        keep = max(keep, len(tags_of(trigger)))
    kept, loose = (tags := tags_of(caption))[:keep], tags[keep:]
    return ", ".join(kept + [loose[index] for index in rng.permutation(len(loose))])


def tags_of(caption: str) -> list[str]:
    return [tag.strip() for tag in caption.split(",") if tag.strip()]


def _starts_with(trigger: str, caption: str) -> bool:
    """As whole words, and in any case, because CLIP's tokenizer ignores case."""
    return bool(re.match(rf"{re.escape(trigger)}(?!\w)", caption, re.IGNORECASE))
