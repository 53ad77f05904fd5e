"""The DreamBooth paper's scores (Ruiz et al., 2023) for a run's base model and each checkpoint."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from PIL.Image import Image

from latentloom import engines
from latentloom.adapters.patch import Overlay
from latentloom.adapters.trained import overlay_of
from latentloom.config.model import StableDiffusion
from latentloom.data.images import decode
from latentloom.data.sources.interface import Source
from latentloom.families.pretrained import BaseModel
from latentloom.inference.painter import Painter, Sampling
from latentloom.runs.checkpoint import Checkpoint, Damaged
from latentloom.runs.folder import RunFolder
from latentloom.runs.outputs import SCORES
from latentloom.system.errors import BadSample, UserError
from latentloom.system.json_files import write_json
from latentloom.weights.files import Array

COLUMNS = {"dino": "DINO", "clip_i": "CLIP-I", "clip_t": "CLIP-T"}
MOST_REFERENCES, _BATCH = 64, 16

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exam:
    prompts: Sequence[str]
    num: int
    seed: int
    sampling: Sampling
    ema: bool
    dino: str | None
    clip: str | None


class Scorer:
    """DINO and CLIP-I: the mean cosine to the references. CLIP-T: the mean cosine to the prompt."""

    def __init__(
        self, references: Sequence[Image], dino: str | None, clip: str | None, device: str = "cpu"
    ) -> None:
        names = {"dino": dino, "clip_i": clip}
        self._models = {key: engines.embedder(name, device) for key, name in names.items() if name}
        self._references = {key: self._embed(key, references) for key in self._models}

    def __call__(self, pictures: Sequence[Image], prompts: Sequence[str]) -> dict[str, float]:
        """`prompts` has one for each picture."""
        vectors = {key: self._embed(key, pictures) for key in self._models}
        scores = {key: (x @ self._references[key].T).mean() for key, x in vectors.items()}
        if clip := self._models.get("clip_i"):
            scores["clip_t"] = (vectors["clip_i"] * clip.texts(prompts)).sum(axis=1).mean()
        return {key: float(score) for key, score in scores.items()}

    def _embed(self, key: str, pictures: Sequence[Image]) -> Array:
        batches = (pictures[n : n + _BATCH] for n in range(0, len(pictures), _BATCH))
        return np.concatenate(list(map(self._models[key].pictures, batches)))


def score_run(
    folder: RunFolder,
    base: BaseModel,
    method: StableDiffusion,
    source: Source,
    exam: Exam,
    wanted_device: str,
) -> None:
    device = engines.device_for_inference(wanted_device)
    scorer, rows = Scorer(_references(source), exam.dino, exam.clip, device), []
    # Neither CLIP nor the base model knows a new token, so they get the word that it started from.
    token, word = method.placeholder_token, method.initializer_token
    plain = [p.replace(token, word) if token and word else p for p in exam.prompts]
    seeds = range(exam.seed, exam.seed + exam.num)
    for name, updates, overlay in _models(folder, method, exam.ema):
        painter = Painter(base, overlay, safety_checker=False, device=device)
        prompts = exam.prompts if updates else plain
        pictures = [x for prompt in prompts for x in painter.draw(prompt, seeds, exam.sampling)]
        del painter  # before the next is loaded
        scores = scorer(pictures, [prompt for prompt in plain for _ in seeds])
        rows.append({"checkpoint": name, "updates": updates, **scores})
        log.info("  %-14s %s", name, "  ".join(f"{COLUMNS[k]} {v:.4f}" for k, v in scores.items()))
    best = max(rows, key=merit)["checkpoint"]
    with SCORES.replacing(folder.scores, "Move it away") as draft:
        write_json(draft, {"best": best, "scores": rows, "settings": asdict(exam)})
    log.info("Best: %s. The scores are in %s.", best, folder.scores)


def merit(row: Mapping[str, Any]) -> float:
    """Likeness times fidelity to the prompt: overfitting raises the one and lowers the other."""
    factors = row.get("dino", row.get("clip_i")), row.get("clip_t", 1.0)
    return float(math.prod(factors) if min(factors) > 0 else min(factors))


def _models(
    folder: RunFolder, method: StableDiffusion, ema: bool
) -> Iterator[tuple[str, int, Overlay]]:
    yield "base", 0, Overlay()
    for path in folder.checkpoints():
        try:
            checkpoint = Checkpoint.open(path)
        except Damaged as error:
            log.warning("Passing over %s: %s", path.name, error)
            continue
        weights = (checkpoint.ema if ema else None) or checkpoint.weights
        yield path.name, checkpoint.updates, overlay_of(method, weights, path)


def _references(source: Source) -> list[Image]:
    pictures = []
    for index in range(0, len(source), math.ceil(len(source) / MOST_REFERENCES) or 1):
        try:
            pictures.append(picture := decode(source.read(index).image, at_least=512))
            picture.thumbnail((1024, 1024))
        except BadSample as error:
            log.warning("Passing over %s, which %s.", source.name(index), error)
    if not pictures:
        raise UserError("There is no usable picture to compare with. Pass --data.")
    return pictures
