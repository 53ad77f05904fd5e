"""Miniatures of the models that score images, with random weights."""

from latentloom.system.shipped import DEMO_MODEL

LAYERS = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
VISION = dict(LAYERS, image_size=16, patch_size=8)


def write_clip(folder):
    import transformers

    tokenizer = transformers.CLIPTokenizer.from_pretrained(DEMO_MODEL / "tokenizer")
    text = dict(LAYERS, vocab_size=len(tokenizer), max_position_embeddings=24, eos_token_id=2)
    config = transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=8)
    processor = transformers.CLIPImageProcessorPil(size=16, crop_size=16)
    for part in (transformers.CLIPModel(config), tokenizer, processor):
        part.save_pretrained(folder)
    return folder


def write_dino(folder):
    """The default DINO model is a plain ViT, without a pooling layer."""
    import transformers

    config = transformers.ViTConfig(**VISION)
    transformers.ViTModel(config, add_pooling_layer=False).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size=16).save_pretrained(folder)
    return folder
