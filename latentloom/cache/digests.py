"""Digests of a model's files, remembered until a file changes."""

import hashlib
import math
import os
import time
from functools import partial
from pathlib import Path

import numpy as np

from latentloom.cache.store import indexes, key_of
from latentloom.console import counted
from latentloom.data.tokenizer import TokenizerFiles
from latentloom.pretrained import layout
from latentloom.pretrained.base_model import BaseModel

# A file can change again within its clock's tick, which FAT makes two seconds long.
_SETTLED_SECONDS = 2


def stamp_of(file: Path | str) -> str | None:
    """Text that changes if the file does, or None while that cannot be promised."""
    status = os.stat(file)
    if time.time() - status.st_ctime < _SETTLED_SECONDS:
        return None
    # The time of the last change catches a copy that kept its modification time.
    return f"{file} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def part_digest(base: BaseModel, part: str) -> str:
    """Of a part's weights and of the settings that bear on what it computes."""
    settings = sorted((k, v) for k, v in base.config(part).items() if not k.startswith("_"))
    if part not in layout.WEIGHTED_PARTS:
        return key_of(settings, None)
    return key_of(settings, *map(_file_digest, base.weight_files(part)))


def encoder_digest(base: BaseModel, part: str) -> str:
    """Of all that goes into the cached output of "vae" or of "text_encoder"."""
    if part == "vae" or not (base.is_xl or base.usage.clip_skip):
        return part_digest(base, part)
    digest = key_of(*((part_digest(base, p), base.text_layers(p)) for p in base.text_parts))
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
