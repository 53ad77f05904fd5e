"""DreamBooth that only rotates the attention layers' inputs, by butterfly factors."""

from .dreambooth_config import dataloader, graph, model, optim, train

model.adapter = "boft"
optim.lr = 1e-4
# Decay would pull the output scales, which start at 1, towards 0.
optim.weight_decay = 0.0
