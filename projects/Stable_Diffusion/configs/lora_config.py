"""DreamBooth with a LoRA on the attention layers, and one prompt for all images.

To train a LoRA on captions, use config.py (text_to_image) with model.train_with_lora=True.
"""

from .dreambooth_config import dataloader, graph, model, optim, train

model.train_with_lora = True
optim.lr = 5e-4
