"""Download a dataset from the Hugging Face hub. It is then read like any folder."""

import os
import posixpath
import re
from pathlib import Path

import numpy as np
from huggingface_hub import utils as hub_errors

from latentloom.data.sources.listing import in_split
from latentloom.families.hub import LOG_IN, is_offline
from latentloom.families.transfers import Repository, reason_for
from latentloom.system.cache_store import indexes, key_of
from latentloom.system.errors import UserError

_NAME = re.compile(r"(?P<name>\w[\w.-]*/\w[\w.-]*)(@(?P<revision>[^/]+))?(/(?P<folder>.+))?")
_SHARDS = (".parquet", ".arrow", ".tar", ".tar.gz", ".tgz")


def is_hub_name(path: str) -> bool:
    """Whether `path` looks like `org/name`. If `org` exists locally, it is taken as a path."""
    return bool(_NAME.fullmatch(path)) and not os.path.exists(path.partition("/")[0])


def download(path: str, split: str | None) -> Path:
    # The hub's cache cannot tell whether a download finished, so our own cache records that.
    store, key = indexes(), key_of("hub", path, split)
    try:
        if not is_offline():
            folder = _snapshot(path, split)
            store.save(key, {"folder": np.frombuffer(os.fsencode(folder), np.uint8)})
            return folder
        refusal = _unavailable(path, "HF_HUB_OFFLINE is set")
    except UserError:
        raise
    except hub_errors.GatedRepoError:
        refusal = f"{path} is gated. Accept its terms on the hub and {LOG_IN}."
    except (hub_errors.RepositoryNotFoundError, hub_errors.RevisionNotFoundError):
        refusal = (
            f"{path} is neither a folder nor a dataset on the hub. Check the name; if it is "
            f"private, {LOG_IN}."
        )
    except Exception as error:  # Each release of the client raises its own HTTP library's errors.
        refusal = _unavailable(path, f"it could not be downloaded ({reason_for(error)})")
    if (earlier := store.load(key)) and os.path.isdir(name := earlier["folder"].tobytes()):
        return Path(os.fsdecode(name))
    raise UserError(refusal)


def _unavailable(path: str, reason: str) -> str:
    return (
        f"{path} is not a folder, it has not been downloaded before, and {reason}. "
        "Check the name and the connection."
    )


def _snapshot(path: str, split: str | None) -> Path:
    match = _NAME.fullmatch(path)
    assert match
    repository, folder = Repository(match["name"], match["revision"], "dataset"), match["folder"]
    files = _wanted(repository.files(), folder or "", split, path)
    return Path(repository.download(files), folder or "")


def _wanted(files: list[str], folder: str, split: str | None, path: str) -> list[str]:
    """The files to download. If there are shards, take only those, not the card's images."""
    files = in_split([f for f in files if f.startswith(posixpath.join(folder, ""))], split, path)
    if not files:
        raise UserError(f"{path} has no files on the hub.")
    shards = [f for f in files if f.endswith(_SHARDS) and not f.endswith("metadata.parquet")]
    return shards or files
