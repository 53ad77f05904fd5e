"""Encode a run's folders before its model is loaded, so that the two never share the device."""

from collections.abc import Callable, Iterable
from functools import partial

from latentloom.cache.encodings import Unencoded
from latentloom.console import counted
from latentloom.data.batches import Batches
from latentloom.data.corpus import Corpus
from latentloom.data.prefetch import ahead
from latentloom.data.sources.folder import Folder
from latentloom.errors import BadSample
from latentloom.weights.files import Array

# By then every view has all but surely come up. One that has not is encoded when it does.
EPOCHS_AHEAD = 100


def fill(
    batches: Batches, corpus: Corpus, positions: Iterable[int], worker: int, workers: int
) -> None:
    """Encode this worker's share of what the samples at `positions` need and the cache lacks."""
    encodings = batches.encodings
    has_folder = any(isinstance(part.pictures.source, Folder) for part in corpus.parts)
    if not (encodings.encoded and has_folder):
        return
    wanted: dict[str, Callable[[], Array | Unencoded]] = {}
    captions = set()
    for position in positions:
        for row in batches.rows.at(position):
            source, survey = row.pictures.source, row.pictures.survey
            if isinstance(source, Folder) and survey:
                captions.add(row.caption(source.entries[row.sample].captions))
                if encodings.covers("vae"):
                    key = batches.latent_key(row, survey.facts(row.sample))
                    wanted.setdefault(key, partial(batches.pixels_or_latent, row))
    if encodings.covers("text_encoder"):
        for caption in captions:
            wanted[batches.text_key(batches.tokenizer(caption))] = partial(batches.text, caption)

    missing = [wanted[key] for key in sorted(wanted)[worker::workers] if key not in encodings.store]
    items = ahead(_attempt, missing, corpus.loader.num_workers)
    for item in items if worker else counted(items, len(missing), "Encoding for the cache"):
        if item is not None:
            encodings.complete(item)
    encodings.release()


def _attempt(load: Callable[[], Array | Unencoded]) -> Array | Unencoded | None:
    try:
        return load()
    except BadSample:  # It broke since the check. The update that wants it replaces and logs it.
        return None
