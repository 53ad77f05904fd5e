"""Weight files as mappings from names to arrays."""

import os
import pickle
import re
import zipfile
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from latentloom.errors import UserError
from latentloom.weights.torch_zip import TorchZip, teach_numpy_bfloat16, write_torch_zip

Array = NDArray[Any]
Weights = dict[str, Array]
Shape = tuple[int, ...]
_DTYPES = {"fp32": np.float32, "fp16": np.float16}


class StoredWeights(Mapping[str, Array]):
    path: Path

    @abstractmethod
    def shapes(self) -> dict[str, Shape]:
        """Without reading the tensors."""


class WeightFile(StoredWeights):
    """From safetensors or `torch.save`. Tensors are read singly, so no model is held twice."""

    REMEDY = " If it was cut short or is a Git LFS pointer, download it again."

    def __init__(self, path: Path) -> None:
        self.path = path
        self.metadata: dict[str, str] = {}
        with self._reading():
            if path.suffix.lower() == ".safetensors":
                self._zip = None
                with safetensors.safe_open(path, "np") as file:
                    self._names = dict.fromkeys(file.keys())
                    self.metadata = file.metadata() or {}
            else:
                self._zip = TorchZip(path)
                self._names = dict.fromkeys(self._zip.tensors)

    def __getitem__(self, name: str) -> Array:
        if name not in self._names:
            raise KeyError(name)
        with self._reading():
            if self._zip:
                return self._zip.read(name)
            # Opened afresh, because pages read through a lasting map count as this process's.
            with safetensors.safe_open(self.path, "np") as file:
                if file.get_slice(name).get_dtype() == "BF16":
                    teach_numpy_bfloat16()
                return np.asarray(file.get_tensor(name))

    def shapes(self) -> dict[str, Shape]:
        if self._zip:
            return {name: tensor.shape for name, tensor in self._zip.tensors.items()}
        with safetensors.safe_open(self.path, "np") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in self}

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (
            OSError,
            safetensors.SafetensorError,
            zipfile.BadZipFile,
            pickle.PickleError,
        ) as error:
            raise UserError(
                f"Cannot read weights from {self.path}: {error}.{self.REMEDY}"
            ) from None


def write_weights(
    path: Path, weights: Mapping[str, Array], metadata: Mapping[str, str] | None = None
) -> None:
    if path.suffix == ".safetensors":
        packed = {name: np.require(array, requirements="C") for name, array in weights.items()}
        try:
            safetensors.numpy.save_file(packed, path, metadata={"format": "pt", **(metadata or {})})
        except safetensors.SafetensorError as error:
            if code := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from None
            raise
        # safetensors creates its files for their owner alone.
        path.chmod(path.parent.stat().st_mode & 0o666)
    else:
        write_torch_zip(path, weights)


def cast(weights: Mapping[str, Array], dtype: str | None) -> Weights:
    """With the real numbers in "fp32" or "fp16". None leaves them as they are."""
    arrays = {}
    for name in weights:
        array = arrays[name] = weights[name]
        if dtype and array.dtype.kind not in "iub":
            with np.errstate(over="ignore"):
                arrays[name] = array.astype(_DTYPES[dtype], copy=False)
            if dtype == "fp16" and np.isinf(arrays[name]).any():
                raise UserError(f"{name} has values too large for fp16. Export in fp32.")
    return arrays
