"""The optional extras, and the packages that each one needs."""

import importlib.util

from latentloom.system.errors import UserError

MODULES = {
    "azure": ("azure.ai.ml", "azure.identity"),
    "onnxruntime": ("onnxruntime", "onnx"),
    "ray": ("ray", "pandas"),
    "serve": ("fastapi", "uvicorn"),
}


def require(extra: str, purpose: str) -> None:
    if not all(map(_is_installed, MODULES[extra])):
        raise UserError(f"{purpose} needs `pip install '.[{extra}]'`, in latentloom's folder.")


def _is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # The module's parent package is missing.
        return False
