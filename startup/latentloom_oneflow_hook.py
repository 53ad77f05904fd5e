"""Let LiBai's own inference scripts, which never import latentloom, run on OneFlow 0.9.

Python 3.10 imports this at start-up. It does nothing until a script has enabled OneFlow's mock
of torch and then imports onediff, diffusers or transformers: that import first applies the patches
of `latentloom.enable_oneflow`. LATENTLOOM_NO_HOOK=1 turns it off.
"""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType

_PATCHED = ("diffusers", "onediff", "transformers")


class _Hook:
    """A finder and a loader. A finder alone may not import, since it is also asked what exists."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        mock = getattr(sys.modules.get("oneflow.mock_torch"), "_importer", None)
        is_too_late = "diffusers" in sys.modules or "transformers.modeling_utils" in sys.modules
        if name not in _PATCHED or not getattr(mock, "enable", False) or is_too_late:
            return None
        return ModuleSpec(name, self)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        uninstall()
        importlib.import_module("latentloom").enable_oneflow()
        module = importlib.import_module(spec.name)
        spec.loader_state = module.__spec__
        return module

    def exec_module(self, module: ModuleType) -> None:
        """The module has run already, and only needs its own spec back."""
        module.__spec__ = module.__spec__ and module.__spec__.loader_state


def install() -> None:
    uninstall()  # Python reads the .pth files of a virtual environment twice.
    if not os.environ.get("LATENTLOOM_NO_HOOK"):
        sys.meta_path.insert(0, _Hook())


def uninstall() -> None:
    sys.meta_path[:] = [finder for finder in sys.meta_path if not isinstance(finder, _Hook)]
