"""Adapt files that newer releases wrote, so that diffusers 0.15 and transformers 4.26 load them."""

from collections.abc import Mapping

import numpy as np

from latentloom.families.stable_diffusion.names import published_name
from latentloom.weights.files import Array, Weights

IMAGE_PROCESSOR = "CLIPImageProcessor"
NEWER_IMAGE_PROCESSORS = (f"{IMAGE_PROCESSOR}Pil", f"{IMAGE_PROCESSOR}Fast")


def for_old_stack(component: str, weights: Mapping[str, Array]) -> Weights:
    """Use the published names, add CLIP's position ids, and cast to fp32.

    The cast is needed because OneFlow cannot take bf16 arrays from NumPy.
    """
    arrays = {}
    for spelled, array in weights.items():
        name = published_name(component, spelled)
        arrays[name] = array if array.dtype.kind in "iub" else array.astype(np.float32, copy=False)
        if name.endswith(".position_embedding.weight"):
            ids = np.arange(len(array), dtype=np.int64)[None]
            arrays[name.replace("position_embedding.weight", "position_ids")] = ids
    return arrays
