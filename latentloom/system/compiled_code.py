"""torch.compile's code, which by default lives in the temporary folder and dies with it."""

import os
import re
from contextlib import suppress
from pathlib import Path

from latentloom.system.cache_store import Store, root
from latentloom.system.ownership import Output
from latentloom.system.version import __version__

VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def _is_a_release_s(path: Path) -> bool:
    is_in_a_cache = Store("indexes").folder.parent.is_dir()
    names = {entry.name for entry in path.iterdir()}
    is_the_compiler_s = not names or not names.isdisjoint({"aotautograd", "fxgraph", "locks"})
    return is_in_a_cache and is_the_compiler_s and bool(re.match(r"\d+\.\d+\.\d+", path.name))


CODE = Output("compiled code", _is_a_release_s)


def folder() -> Path:
    return root() / "compiled"


def keep_compiled_code() -> None:
    # By release, because the compiler's keys do not cover the code of our own operators.
    own = folder() / __version__
    with suppress(OSError):
        if VARIABLE not in os.environ:
            own.mkdir(parents=True, exist_ok=True)
            if os.access(own, os.W_OK):
                os.environ[VARIABLE] = str(own)
