"""Keep torch.compile's code in the cache. By default it is lost with the temporary folder."""

import os
import re
from contextlib import suppress
from pathlib import Path

from latentloom.system.cache_store import Store, root
from latentloom.system.ownership import Output
from latentloom.system.version import __version__

VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def _is_release_folder(path: Path) -> bool:
    is_in_a_cache = Store("indexes").folder.parent.is_dir()
    names = {entry.name for entry in path.iterdir()}
    is_from_compiler = not names or not names.isdisjoint({"aotautograd", "fxgraph", "locks"})
    return is_in_a_cache and is_from_compiler and bool(re.match(r"\d+\.\d+\.\d+", path.name))


CODE = Output("compiled code", _is_release_folder)


def folder() -> Path:
    return root() / "compiled"


def keep_compiled_code() -> None:
    # Each release gets a folder, because the compiler's cache keys ignore our operators' code.
    own = folder() / __version__
    with suppress(OSError):
        if VARIABLE not in os.environ:
            own.mkdir(parents=True, exist_ok=True)
            if os.access(own, os.W_OK):
                os.environ[VARIABLE] = str(own)
