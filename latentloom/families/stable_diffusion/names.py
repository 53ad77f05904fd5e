"""One name for each tensor, whichever release of diffusers or transformers spelled it.

Checkpoints use the *published* names: those in Stable Diffusion 1.x's own files, which every
release of both libraries can load.
"""

import re

_VAE_ATTENTION = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
_CURRENT_VAE_LAYER = re.compile(r"(?<=\.attentions\.\d\.)(to_[qkv]|to_out\.0)(?=\.)")


def published_name(component: str, name: str) -> str:
    """The published spelling of a tensor or module of `component`, such as "unet"."""
    if component == "vae":
        return _CURRENT_VAE_LAYER.sub(lambda match: _VAE_ATTENTION[match[0]], name)
    if component.startswith("text_encoder") and not name.startswith("text_"):
        return f"text_model.{name}"
    if component == "safety_checker" and re.match(r"vision_model\.(?!vision_model\.)", name):
        return f"vision_model.{name}"
    return name
