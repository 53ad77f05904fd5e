"""The published architectures, as far as they differ from the libraries' defaults."""

from typing import Any, NamedTuple

Config = dict[str, Any]


class Architecture(NamedTuple):
    size: int
    components: dict[str, Config]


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

ARCHITECTURES = {
    "sd15": Architecture(512, {"unet": _UNET, "vae": _VAE, "text_encoder": _CLIP}),
    "sd2": Architecture(
        512, {"unet": _UNET_2, "vae": _VAE, "text_encoder": _text(1024, 23, "gelu")}
    ),
    "sdxl": Architecture(
        1024,
        {
            "unet": _UNET_XL,
            "vae": _VAE,
            "text_encoder": _CLIP,
            "text_encoder_2": _text(1280, 32, "gelu"),
        },
    ),
}
