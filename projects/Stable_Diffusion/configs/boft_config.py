"""DreamBooth with a BOFT adapter, which learns a rotation of each attention layer's input."""

from .dreambooth_config import dataloader, graph, model, optim, train

model.adapter = "boft"
optim.lr = 1e-4
# Weight decay would pull BOFT's output scales, which start at 1, toward 0.
optim.weight_decay = 0.0
