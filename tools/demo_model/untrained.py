"""Write the built-in model's folder around a trained VAE, with a random UNet and text encoder."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from diffusers import AutoencoderKL, UNet2DConditionModel
from images import captioned
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import CLIPTextConfig, CLIPTextModel

from latentloom.families.stable_diffusion.names import published_name

MAX_TOKENS = 24
START, END = "<|startoftext|>", "<|endoftext|>"
# Only keys that diffusers 0.15 knows, so that both stacks read the folder.
UNET = {
    "_class_name": "UNet2DConditionModel",
    "_diffusers_version": "0.15.0",
    "sample_size": 8,
    "block_out_channels": [48, 64],
    "down_block_types": ["CrossAttnDownBlock2D", "DownBlock2D"],
    "up_block_types": ["UpBlock2D", "CrossAttnUpBlock2D"],
    "layers_per_block": 1,
    "attention_head_dim": 2,
    "cross_attention_dim": 48,
    "norm_num_groups": 8,
}
VAE_KEYS = (
    *("down_block_types", "up_block_types", "block_out_channels", "layers_per_block"),
    *("norm_num_groups", "latent_channels", "sample_size", "scaling_factor"),
)
TEXT_ENCODER = {
    "architectures": ["CLIPTextModel"],
    "model_type": "clip_text_model",
    "hidden_size": 48,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": MAX_TOKENS,
}
SCHEDULER = {
    "_class_name": "DDIMScheduler",
    "_diffusers_version": "0.15.0",
    "num_train_timesteps": 1000,
    "beta_schedule": "scaled_linear",
    "beta_start": 0.00085,
    "beta_end": 0.012,
    # A model this small learns layout, which is decided at high noise, far sooner from v.
    "prediction_type": "v_prediction",
    "clip_sample": False,
    "set_alpha_to_one": False,
    "steps_offset": 1,
}
INDEX = {
    "_class_name": "StableDiffusionPipeline",
    "_diffusers_version": "0.15.0",
    "scheduler": ["diffusers", "DDIMScheduler"],
    "text_encoder": ["transformers", "CLIPTextModel"],
    "tokenizer": ["transformers", "CLIPTokenizer"],
    "unet": ["diffusers", "UNet2DConditionModel"],
    "vae": ["diffusers", "AutoencoderKL"],
    "safety_checker": [None, None],
    "feature_extractor": [None, None],
    "requires_safety_checker": False,
}


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=2) + "\n")


def write_tokenizer(folder: Path, rng: np.random.Generator) -> dict[str, int]:
    """CLIP's byte-level BPE, with merges for the captions' words. Any other word is spelled out."""
    learner = Tokenizer(models.BPE(end_of_word_suffix="</w>"))
    learner.pre_tokenizer = pre_tokenizers.Whitespace()
    trainer = trainers.BpeTrainer(end_of_word_suffix="</w>", show_progress=False)
    learner.train_from_iterator([captioned(rng)[1] for _ in range(500)], trainer)
    merges = json.loads(learner.to_str())["model"]["merges"]
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens = [*alphabet, *(f"{byte}</w>" for byte in alphabet), *map("".join, merges), START, END]
    vocabulary = {token: index for index, token in enumerate(dict.fromkeys(tokens))}
    special = {"bos_token": START, "eos_token": END, "pad_token": END, "unk_token": END}
    settings = {"tokenizer_class": "CLIPTokenizer", "model_max_length": MAX_TOKENS}
    write_json(folder / "vocab.json", vocabulary)
    write_json(folder / "special_tokens_map.json", special)
    write_json(folder / "tokenizer_config.json", special | settings)
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *map(" ".join, merges)]) + "\n")
    return vocabulary


def write_component(
    folder: Path, file: str, config: dict[str, Any], module: torch.nn.Module
) -> None:
    write_json(folder / "config.json", config)
    weights = {published_name(folder.name, k): v for k, v in module.state_dict().items()}
    save_file(weights, folder / file, metadata={"format": "pt"})


def write_untrained(folder: Path, vae: AutoencoderKL, rng: np.random.Generator) -> None:
    write_json(folder / "model_index.json", INDEX)
    write_json(folder / "scheduler/scheduler_config.json", SCHEDULER)
    vocabulary = write_tokenizer(folder / "tokenizer", rng)
    text = TEXT_ENCODER | {"vocab_size": len(vocabulary), "bos_token_id": vocabulary[START]}
    text |= {"eos_token_id": vocabulary[END], "pad_token_id": vocabulary[END]}
    vae_config = {"_class_name": "AutoencoderKL", "_diffusers_version": "0.15.0"}
    vae_config |= {key: vae.config[key] for key in VAE_KEYS}
    weights = "diffusion_pytorch_model.safetensors"
    write_component(folder / "vae", weights, vae_config, vae)
    write_component(folder / "unet", weights, UNET, UNet2DConditionModel.from_config(UNET))
    text_encoder = CLIPTextModel(CLIPTextConfig(**text))
    write_component(folder / "text_encoder", "model.safetensors", text, text_encoder)
