"""torch.compile's code, which by default lives in the temporary folder and dies with it."""

import os
from contextlib import suppress
from pathlib import Path

import latentloom
from latentloom.cache.store import root

VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def folder() -> Path:
    return root() / "compiled"


def keep_compiled_code() -> None:
    # By release, because the compiler's keys do not cover the code of our own operators.
    own = folder() / latentloom.__version__
    with suppress(OSError):
        if VARIABLE not in os.environ:
            own.mkdir(parents=True, exist_ok=True)
            if os.access(own, os.W_OK):
                os.environ[VARIABLE] = str(own)
