"""Textual inversion: learn a new token for the subject, and leave the model frozen."""

from .dreambooth_config import dataloader, graph, model, optim, train

model.placeholder_token = "<subject>"
model.initializer_token = ""
dataloader.train.dataset[0].update(instance_prompt="${model.placeholder_token}", templates="object")

optim.lr = 2e-3
train.train_iter = 3000
train.log_period = 10
