"""Save a random pipeline with stock diffusers: make_tiny_model.py OUT."""

import sys

import diffusers
import torch
import transformers
from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

from latentloom.system.shipped import DEMO_MODEL

torch.manual_seed(0)
tokenizer = transformers.CLIPTokenizer.from_pretrained(DEMO_MODEL / "tokenizer")
layers = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
text = dict(layers, vocab_size=len(tokenizer), max_position_embeddings=tokenizer.model_max_length)
vision = dict(layers, image_size=16, patch_size=8)
checker = StableDiffusionSafetyChecker(
    transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=8)
)
blocks = dict(block_out_channels=(16, 16), layers_per_block=1, norm_num_groups=4)
diffusers.StableDiffusionPipeline(
    vae=diffusers.AutoencoderKL(
        **blocks,
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        scaling_factor=0.5,
    ),
    unet=diffusers.UNet2DConditionModel(
        **blocks,
        down_block_types=("DownBlock2D",) * 2,
        up_block_types=("UpBlock2D",) * 2,
        cross_attention_dim=16,
        attention_head_dim=2,
        sample_size=8,
    ),
    text_encoder=transformers.CLIPTextModel(transformers.CLIPTextConfig(**text)),
    tokenizer=tokenizer,
    scheduler=diffusers.PNDMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        skip_prk_steps=True,
        steps_offset=1,
    ),
    safety_checker=checker,
    feature_extractor=transformers.CLIPImageProcessor(size=16, crop_size=16),
).save_pretrained(sys.argv[1])
