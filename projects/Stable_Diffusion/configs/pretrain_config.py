"""Train a UNet from random weights, using the base model's VAE and text encoder."""

from latentloom import LazyCall, WarmupConstantLR

from .config import dataloader, graph, model, optim, train

model.from_scratch = True
# Caption dropout teaches the unconditional prediction that classifier-free guidance needs.
dataloader.train.dataset[0].update(size=256, caption_dropout=0.1)

train.train_iter = 500_000
train.global_batch_size = 2048
train.train_micro_batch_size = 32
train.warmup_ratio = 0.02
train.scheduler = LazyCall(WarmupConstantLR)()
train.ema.enabled = True
train.log_period = 100
train.checkpointer.period = 5000
