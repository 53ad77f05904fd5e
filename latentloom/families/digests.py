"""Digests of a model's files, remembered until a file changes."""

import hashlib
import math
from functools import partial
from pathlib import Path

import numpy as np

from latentloom.families import layout
from latentloom.families.clip_tokenizer import TokenizerFiles
from latentloom.families.pretrained import PretrainedModel
from latentloom.system.cache_store import indexes, key_of
from latentloom.system.console import counted
from latentloom.system.stamps import stamp_of


def component_digest(base: PretrainedModel, component: str) -> str:
    """Of a part's weights and of the settings that bear on what it computes."""
    settings = sorted((k, v) for k, v in base.config(component).items() if not k.startswith("_"))
    if component not in layout.WEIGHTED_COMPONENTS:
        return key_of(settings, None)
    return key_of(settings, *map(_file_digest, base.weight_files(component)))


def encoder_digest(base: PretrainedModel, component: str) -> str:
    """Of all that goes into the cached output of "vae" or of "text_encoder"."""
    if component == "vae" or not (base.is_xl or base.overrides.clip_skip):
        return component_digest(base, component)
    digest = key_of(*((component_digest(base, p), base.text_layers(p)) for p in base.text_encoders))
    # Older entries of a model with added tokens hold a vector that was pooled at such a token.
    has_added = base.is_xl and TokenizerFiles(base.folder_of("tokenizer_2")).added
    return key_of(digest, "pooled at the end") if has_added else digest


def _file_digest(file: Path) -> str:
    store, stamp = indexes(), stamp_of(file)
    if stamp and (known := store.load(key_of(stamp))):
        return known["digest"].tobytes().hex()
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        blocks = iter(partial(stream.read, 10**6), b"")
        for block in counted(
            blocks, math.ceil(file.stat().st_size / 10**6), f"Reading {file.name}, MB"
        ):
            digest.update(block)
    if stamp:
        store.save(key_of(stamp), {"digest": np.frombuffer(digest.digest(), np.uint8)})
    return digest.hexdigest()
