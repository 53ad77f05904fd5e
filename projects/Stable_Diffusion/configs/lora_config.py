"""A LoRA on the attention layers, with one prompt for all images or else their captions."""

from .dreambooth_config import dataloader, graph, model, optim, train

model.train_with_lora = True
optim.lr = 5e-4
