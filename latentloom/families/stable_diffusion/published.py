"""The published architectures' configs. Only values that differ from the defaults are listed."""

import shutil
from collections.abc import Mapping
from pathlib import Path

from latentloom.families import layout
from latentloom.families.pretrained import Config, Published
from latentloom.system import shipped
from latentloom.system.json_files import read_json, write_json


def _text(width: int, layers: int, activation: str) -> Config:
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "projection_dim": width,
        "num_attention_heads": width // 64,
        "num_hidden_layers": layers,
        "hidden_act": activation,
        "eos_token_id": 2,
    }


_VAE = {
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
}
_UNET = {
    "sample_size": 64,
    "block_out_channels": [320, 640, 1280, 1280],
    "down_block_types": ["CrossAttnDownBlock2D"] * 3 + ["DownBlock2D"],
    "up_block_types": ["UpBlock2D"] + ["CrossAttnUpBlock2D"] * 3,
    "cross_attention_dim": 768,
}
_UNET_2 = _UNET | {
    "attention_head_dim": [5, 10, 20, 20],
    "cross_attention_dim": 1024,
    "use_linear_projection": True,
}
_UNET_XL = _UNET_2 | {
    "sample_size": 128,
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D"] + ["CrossAttnDownBlock2D"] * 2,
    "up_block_types": ["CrossAttnUpBlock2D"] * 2 + ["UpBlock2D"],
    "attention_head_dim": [5, 10, 20],
    "transformer_layers_per_block": [1, 2, 10],
    "cross_attention_dim": 2048,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
_CLIP = _text(768, 12, "quick_gelu")
_SCHEDULER = {
    "_class_name": "DDIMScheduler",
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    "clip_sample": False,
    "steps_offset": 1,
}

SD15 = Published(512, {"unet": _UNET, "vae": _VAE, "text_encoder": _CLIP})
SD2 = Published(512, {"unet": _UNET_2, "vae": _VAE, "text_encoder": _text(1024, 23, "gelu")})
SDXL = Published(
    1024,
    {
        "unet": _UNET_XL,
        "vae": _VAE,
        "text_encoder": _CLIP,
        "text_encoder_2": _text(1280, 32, "gelu"),
    },
)


def write_descriptions(folder: Path, components: Mapping[str, Config]) -> None:
    """Write a model folder without weights, using the demo model's tokenizer."""
    index = read_json(shipped.DEMO_MODEL / layout.INDEX)
    index["scheduler"] = ["diffusers", _SCHEDULER["_class_name"]]
    if "text_encoder_2" in components:
        index["text_encoder_2"] = ["transformers", "CLIPTextModelWithProjection"]
        index |= {"_class_name": "StableDiffusionXLPipeline", "tokenizer_2": index["tokenizer"]}
    for component, config in {**components, "scheduler": _SCHEDULER}.items():
        (folder / component).mkdir(parents=True)
        write_json(folder / component / layout.config_name(component), config)
    for tokenizer in filter(index.get, ("tokenizer", "tokenizer_2")):
        shutil.copytree(shipped.DEMO_MODEL / "tokenizer", folder / tokenizer)
    write_json(folder / layout.INDEX, index)
