"""Every patch that diffusers 0.15 and transformers 4.26 need to run on OneFlow 0.9."""

import functools
import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import oneflow as flow

from latentloom.families.stable_diffusion import old_stack
from latentloom.system.errors import UserError
from latentloom.weights.files import WeightFile


@functools.cache
def enable() -> None:
    if "diffusers" in sys.modules or "transformers.modeling_utils" in sys.modules:
        raise UserError(
            "Call enable_oneflow() before importing diffusers, transformers or onediff."
        )
    if hook := sys.modules.get("latentloom_oneflow_hook"):
        # The hook would call this function again.
        hook.uninstall()
    _answer_hasattr()
    flow.mock_torch.enable()
    _hide_torch_fx()
    _read_weights_through_numpy()
    _know_newer_image_processors()
    _let_processors_be_modules()
    _keep_attention_global()
    _make_the_causal_mask_in_one_call()


def _answer_hasattr() -> None:
    """Make `hasattr` work: the mock raises NotImplementedError for a name that it lacks."""
    wrapper = flow.mock_torch.ModuleWrapper
    look_up = wrapper.__getattr__

    def __getattr__(self: Any, name: str) -> Any:
        try:
            return look_up(self, name)
        except NotImplementedError:
            raise AttributeError(f"OneFlow has no {self.module.__name__}.{name}") from None

    wrapper.__getattr__ = __getattr__


def _hide_torch_fx() -> None:
    """transformers sees the real torch's version and imports torch.fx, which the mock lacks."""
    from transformers.utils import import_utils

    import_utils._torch_fx_available = False


def _read_weights_through_numpy() -> None:
    """Replace the weight loaders with one that goes through NumPy.

    `safetensors.torch` asks the mock for dtypes that it lacks, and `flow.load` runs code from the
    file.
    """

    def load(file: str, *_: Any, **__: Any) -> dict[str, Any]:
        path = Path(file)
        arrays = old_stack.for_old_stack(path.parent.name, WeightFile(path))
        return {name: flow.tensor(array) for name, array in arrays.items()}

    def save(*_: Any, **__: Any) -> None:
        raise NotImplementedError("Under OneFlow, save with safe_serialization=False.")

    stand_in = ModuleType("safetensors.torch")
    vars(stand_in).update(load_file=load, save_file=save)
    sys.modules[stand_in.__name__] = stand_in
    vars(importlib.import_module("safetensors"))["torch"] = stand_in
    for library in ("transformers.modeling_utils", "diffusers.models.modeling_utils"):
        vars(importlib.import_module(library))["load_state_dict"] = load
    flow.load = functools.partial(_load_without_code, flow.load, load)  # for `load_attn_procs`
    # An export has two LoRA files, and `load_attn_procs` would prefer the one it cannot read.
    vars(importlib.import_module("diffusers.loaders"))["is_safetensors_available"] = lambda: False


def _load_without_code(original: Any, safe: Any, path: Any, *args: Any, **kwargs: Any) -> Any:
    is_torch_file = str(path).endswith((".bin", ".pt", ".pth", ".ckpt")) and Path(path).is_file()
    return (safe if is_torch_file else original)(path, *args, **kwargs)


def _know_newer_image_processors() -> None:
    import transformers

    for name in old_stack.NEWER_IMAGE_PROCESSORS:
        setattr(transformers, name, getattr(transformers, old_stack.IMAGE_PROCESSOR))


def _let_processors_be_modules() -> None:
    """A graph calls a module's `forward`, and attention processors define only `__call__`."""
    from diffusers.models import attention_processor

    for processor in vars(attention_processor).values():
        if isinstance(processor, type) and processor.__name__.endswith("Processor"):
            processor.forward = processor.__call__  # type: ignore[attr-defined]


def _make_the_causal_mask_in_one_call() -> None:
    """Build the causal mask with a single call.

    transformers fills the mask from a second tensor. On every rank but rank 0, that tensor is on a
    different CPU device.
    """
    from transformers.models.clip.modeling_clip import CLIPTextTransformer

    def causal_mask(self: Any, rows: int, length: int, dtype: Any) -> Any:
        return flow.full((rows, 1, length, length), flow.finfo(dtype).min, dtype=dtype).triu(1)

    CLIPTextTransformer._build_causal_attention_mask = causal_mask


def _keep_attention_global() -> None:
    """Compute attention scores in a way that works on global tensors.

    diffusers adds the scores to a new, uninitialized tensor, which cannot be split across ranks.
    """
    from diffusers.models.attention_processor import Attention

    def get_attention_scores(self: Any, query: Any, key: Any, attention_mask: Any = None) -> Any:
        dtype = query.dtype
        if self.upcast_attention:
            query, key = query.float(), key.float()
        scores = flow._C.batch_matmul(query, key, transpose_b=True, alpha=self.scale)
        if attention_mask is not None:
            scores = scores + attention_mask
        return (scores.float() if self.upcast_softmax else scores).softmax(dim=-1).to(dtype)

    Attention.get_attention_scores = get_attention_scores
