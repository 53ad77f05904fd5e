"""Read and write dicts of tensors in the format of `torch.save`, without torch.

In the OneFlow environment, `import torch` gives OneFlow's mock. The real torch that fits that
environment (1.13) can be made to run code from a file, even with `weights_only`.
"""

import importlib
import io
import pickle
import re
import zipfile
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_STORAGES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}
# Objects that other trainers pickle beside the tensors in a .ckpt or an embedding.
_BOOKKEEPING = re.compile(
    r"(pytorch_lightning|lightning|omegaconf|numpy|torch\.nn\.modules\.container|typing)\..+"
    r"|_codecs\.encode|collections\.defaultdict|(builtins|__builtin__)\.(set|list|dict|int|long)"
)


def teach_numpy_bfloat16() -> None:
    """Call this only for a file that has bf16 tensors, because the import takes over a second."""
    importlib.import_module("ml_dtypes")


class _Tensor(NamedTuple):
    kind: str
    record: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.kind == "BFloat16Storage":
            teach_numpy_bfloat16()
        return np.dtype(_STORAGES[self.kind])


def _rebuilt(storage: tuple[str, str], offset: int, shape: Any, strides: Any, *_: Any) -> _Tensor:
    return _Tensor(*storage, offset, shape, strides)


class _Inert(dict[Any, Any]):
    """Stands in for a class or function of `_BOOKKEEPING`, which is never imported or run."""

    def __init__(self, *_: Any) -> None:
        super().__init__()

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):  # A ParameterDict keeps its tensors here.
            self.update(state.get("_parameters", {}))


class _TensorsOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return _rebuilt
        if (module, name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module == "torch" and name in _STORAGES:
            return name
        if _BOOKKEEPING.fullmatch(f"{module}.{name}"):
            return _Inert
        raise pickle.UnpicklingError(f"it calls {module}.{name}, and only plain tensors are read")

    def persistent_load(self, pid: Any) -> tuple[str, str]:
        _, kind, record, *_ = pid
        return kind, record


def _flattened(node: dict[Any, Any], prefix: str = "") -> Iterator[tuple[str, _Tensor]]:
    for key, value in node.items():
        if type(value) is _Tensor:
            yield f"{prefix}{key}", value
        elif isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")


class TorchZip:
    """A `torch.save` file. Tensors in nested dicts get dotted names.

    Only the `state_dict` of a Lightning checkpoint is read.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with zipfile.ZipFile(path) as archive:
            indexes = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            content = _TensorsOnly(io.BytesIO(archive.read(indexes[0]))).load() if indexes else None
        content = content if isinstance(content, dict) else {}
        self.tensors = dict(_flattened(content.get("state_dict") or content))
        if not self.tensors:
            raise pickle.UnpicklingError("it is not a dict of tensors")
        self._root = indexes[0].removesuffix("/data.pkl")

    def read(self, name: str) -> NDArray[Any]:
        tensor = self.tensors[name]
        dtype = tensor.dtype
        strides = [stride * dtype.itemsize for stride in tensor.strides]
        try:
            with zipfile.ZipFile(self._path) as archive:
                storage = archive.read(f"{self._root}/data/{tensor.record}")
            # Unlike `as_strided`, this constructor checks that the view stays inside the storage.
            view = np.ndarray(tensor.shape, dtype, storage, tensor.offset * dtype.itemsize, strides)
        except (KeyError, TypeError, ValueError) as error:
            raise pickle.UnpicklingError(f"{name} is damaged ({error})") from None
        return view.copy()


def write_torch_zip(path: Path, content: Mapping[str, Any]) -> None:
    """`content` may hold arrays, plain values and nested mappings of the same."""

    def stored(node: Any) -> bytes:
        if isinstance(node, Mapping):
            items = (_value(key) + stored(item) + pickle.SETITEM for key, item in node.items())
            return pickle.EMPTY_DICT + b"".join(items)
        if not isinstance(node, np.ndarray):
            return _value(node)
        record = str(len(archive.filelist))
        archive.writestr(zipfile.ZipInfo(f"archive/data/{record}"), node.tobytes())
        return _opcodes(node, record)

    with zipfile.ZipFile(path, "w") as archive:
        index = pickle.PROTO + b"\x02" + stored(content) + pickle.STOP
        archive.writestr(zipfile.ZipInfo("archive/data.pkl"), index)
        archive.writestr(zipfile.ZipInfo("archive/version"), "3\n")


def _opcodes(array: NDArray[Any], record: str) -> bytes:
    """Pickle a tensor by hand, because `pickle` refuses to name a function it cannot import."""
    kind = next(name for name, dtype in _STORAGES.items() if dtype == array.dtype.name)
    strides = tuple(int(np.prod(array.shape[axis + 1 :])) for axis in range(array.ndim))
    storage = _tuple(
        _value("storage"), _global("torch", kind), *map(_value, (record, "cpu", array.size))
    )
    no_hooks = _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _tuple(
        storage + pickle.BINPERSID, *map(_value, (0, array.shape, strides, False)), no_hooks
    )
    return _global("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE


def _value(value: object) -> bytes:
    return pickle.dumps(value, protocol=2)[2:-1]


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE
