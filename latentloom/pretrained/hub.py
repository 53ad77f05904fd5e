"""Turn a model's name into a folder on this machine, downloading no more than is needed."""

import os
import re
from pathlib import Path

import huggingface_hub
from huggingface_hub import utils as hub_errors

from latentloom import shipped
from latentloom.errors import UserError
from latentloom.pretrained import layout

_REPOSITORY = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
LOG_IN = "log in with a Hugging Face token (`hf auth login`, or `huggingface-cli login`)"


def is_local(name: str) -> bool:
    return name == shipped.DEMO_MODEL_NAME or os.path.exists(os.path.expanduser(name))


def is_offline() -> bool:
    return os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")


def locate(name: str, revision: str | None = None, *, weights: bool) -> Path:
    """A model's folder or single file. From the hub it has its configs, and weights if asked."""
    if is_local(name):
        if revision:
            raise UserError(
                f"{name} is on this machine, so it has no revision {revision!r}. Leave it out."
            )
        is_demo = name == shipped.DEMO_MODEL_NAME
        path = shipped.DEMO_MODEL if is_demo else Path(name).expanduser()
        # A file's link is not followed: in the hub's cache, its target has no suffix.
        return path.resolve() if path.is_dir() else Path(os.path.abspath(path))
    if not _REPOSITORY.fullmatch(name):
        raise UserError(f"There is no model {name!r}. Pass --model a folder, a file or a hub name.")
    try:
        if is_offline():
            return _cached(name, revision, "HF_HUB_OFFLINE is set")
        return _download(name, revision, weights)
    except UserError:
        raise
    except hub_errors.GatedRepoError:
        raise UserError(
            f"{name} is gated. Accept its terms at https://huggingface.co/{name} and {LOG_IN}."
        ) from None
    except hub_errors.RevisionNotFoundError:
        raise UserError(f"{name} has no revision {revision!r}.") from None
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError):
        raise UserError(
            f"{name} is neither a folder nor a model on the hub. Check the name; if it is private, "
            f"{LOG_IN}."
        ) from None
    except Exception as error:  # Each release of the client raises its own HTTP library's errors.
        return _cached(name, revision, f"it could not be downloaded ({summary(error)})")


def _download(name: str, revision: str | None, weights: bool) -> Path:
    info = huggingface_hub.model_info(name, revision=revision, timeout=30)
    files = {file.rfilename for file in info.siblings or ()}
    wanted = {file for file in files if layout.is_description(file)}
    if weights:
        wanted |= {
            f for part in layout.WEIGHTED_PARTS if (f := layout.best_weight_file(part, files))
        }
    else:
        hub_errors.disable_progress_bars()
    try:
        folder = huggingface_hub.snapshot_download(
            name, revision=revision, allow_patterns=[layout.INDEX, *sorted(wanted)]
        )
    finally:
        if not weights:
            hub_errors.enable_progress_bars()
    return Path(folder)


def _cached(name: str, revision: str | None, reason: str) -> Path:
    index = huggingface_hub.try_to_load_from_cache(name, layout.INDEX, revision=revision)
    if not isinstance(index, str):
        raise UserError(
            f"{name} is not a folder, it is not in the Hugging Face cache, and {reason}. "
            "Check the name and the connection, pass --model FOLDER, or try --demo."
        )
    return Path(index).parent


def summary(error: Exception) -> str:
    status = getattr(getattr(error, "response", None), "status_code", None)
    return f"the hub answered {status}" if status else f"offline? {type(error).__name__}"
