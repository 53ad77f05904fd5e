"""A benchmark's instruments on PyTorch."""

from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from latentloom.model.components import empty_component
from latentloom.model.measures import host_peak_bytes, matmul_flops, shapes
from latentloom.runs.job import Job

__all__ = ["flops_per_image", "matmul_flops", "peak_bytes", "shapes"]


def peak_bytes(device: str) -> int:
    """On a GPU what the allocator has reserved, which covers the CUDA graphs' memory."""
    return torch.cuda.max_memory_reserved() if device == "cuda" else host_peak_bytes()


def flops_per_image(job: Job) -> float:
    """The UNet's matrix work, forward and backward. Recomputation and adapters do not count."""
    base, is_full = job.base, job.settings.model.kind == "full"
    with torch.device("meta"):
        unet = empty_component("unet", base.config("unet")).requires_grad_(is_full)
        if not is_full:  # Gradients go back as far as the first attention.
            next(m for n, m in unet.named_modules() if n.endswith("to_q")).requires_grad_(True)
        latent = torch.empty(1, *base.latent_shape(job.corpus.loader.size))
        text = torch.empty(1, base.token_limit, sum(map(base.text_width, base.text_encoders)))
        extra: Any = base.pooled_width and {
            "text_embeds": torch.empty(1, base.pooled_width),
            "time_ids": torch.empty(1, 6),
        }
        with FlopCounterMode(display=False) as counter:
            unet(latent, torch.empty(1), text, added_cond_kwargs=extra).sample.sum().backward()
    return float(counter.get_total_flops())
