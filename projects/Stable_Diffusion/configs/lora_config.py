"""DreamBooth that trains only a low-rank adapter on the attention layers."""

from .dreambooth_config import dataloader, graph, model, optim, train

model.train_with_lora = True
optim.lr = 5e-4
