"""Count the VRAM that real-size models would take, on tensors that have shapes and no numbers."""

import math
import mmap
import weakref
from contextlib import contextmanager
from unittest import mock

import numpy as np
import torch
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from latentloom.weights.files import StoredWeights

# A CPU build has no fake CUDA tensors. This one differs from the host, so mixing them is an error.
DEVICE = "cpu:1"


class Vram(TorchDispatchMode):
    """The GiB of the tensors that are alive on `DEVICE`."""

    def __init__(self):
        super().__init__()
        self.live = self._peak = 0.0
        self._counted = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "_fused_adamw" in operator.name():  # It has no fake form, and would run for real.
            return None
        result = operator(*args, **kwargs or {})
        for x in tree_leaves(result):
            is_on_device = isinstance(x, torch.Tensor) and str(x.device) == DEVICE
            if is_on_device and (storage := x.untyped_storage()) not in self._counted:
                self._counted.add(storage)
                self._add(size := storage.nbytes() / 2**30)
                weakref.finalize(storage, self._add, -size)
        return result

    def peak(self):
        """Since the last call."""
        peak, self._peak = self._peak, self.live
        return peak

    def _add(self, size):
        self.live += size
        self._peak = max(self._peak, self.live)


class Zeros(StoredWeights):
    """A weight file that takes neither disk nor memory."""

    def __init__(self, path, shapes):
        self.path, self._shapes, self._names = path, shapes, shapes

    def layouts(self):
        return {name: (np.dtype(np.float32), shape) for name, shape in self._shapes.items()}

    def __getitem__(self, name):
        # Its pages are never touched. `np.zeros` may fill them, depending on malloc's settings.
        pages = mmap.mmap(-1, 4 * math.prod(self._shapes[name]), mmap.MAP_PRIVATE)
        return np.frombuffer(pages, np.float32).reshape(self._shapes[name])


class _LikeRealTensors(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.Tensor.numpy:
            return np.zeros(args[0].shape, np.float32)
        if function is torch.tensor and (device := (kwargs or {}).get("device")):
            return function(*args, **kwargs).to(device)  # It would drop a CPU's index.
        if function == torch.Tensor.data.__set__:
            args[0].fake_device = args[1].device
        return function(*args, **kwargs or {})


def _norms_in_fp32(module, inputs):
    """As under CUDA's autocast. A CPU's leaves them in half precision, which takes less."""
    is_norm = isinstance(module, torch.nn.GroupNorm | torch.nn.LayerNorm)
    return inputs[0].float() if is_norm and torch.is_autocast_enabled("cpu") else None


@contextmanager
def counting():
    hook = torch.nn.modules.module.register_module_forward_pre_hook(_norms_in_fp32)
    # `Module.to` sets a real parameter's data. A fake one it would swap, which fails.
    moving = mock.patch("torch.utils.swap_tensors", lambda old, new: setattr(old, "data", new))
    # A tensor of one number would be worked out for real, and lose the device's index.
    all_fake = mock.patch("torch._subclasses.fake_tensor.CONSTANT_NUMEL_LIMIT", 0)
    fake = FakeTensorMode(allow_non_fake_inputs=True)
    with hook, moving, all_fake, fake, _LikeRealTensors(), Vram() as vram:
        yield vram
