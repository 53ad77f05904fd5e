"""DreamBooth: teach the model one subject from a few images and one prompt."""

from latentloom import DreamBoothDataset, LazyCall

from .config import dataloader, graph, model, optim, train

dataloader.train.dataset = [
    LazyCall(DreamBoothDataset)(instance_data_root="", instance_prompt="", size=512)
]

optim.lr = 5e-6
train.train_iter = 800
