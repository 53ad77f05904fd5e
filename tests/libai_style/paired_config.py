import oneflow as flow
from libai.config import LazyCall
from libai.optim import get_default_optimizer_params
from libai.scheduler import WarmupMultiStepLR

from projects.Stable_Diffusion.dataset import DreamBoothDataset

from .instance_config import dataloader, graph, model, train

model.train_text_encoder = True
train.scheduler = LazyCall(WarmupMultiStepLR)(warmup_factor=0.1, milestones=[0.5], gamma=0.5)
optim = LazyCall(flow.optim.AdamW)(
    params=LazyCall(get_default_optimizer_params)(clip_grad_max_norm=1.0), lr=2e-6
)
dataloader.train.dataset = [
    LazyCall(DreamBoothDataset)(
        instance_data_root="/nowhere",
        instance_prompt="sks circle",
        class_data_root="/nowhere/else",
        class_prompt="a circle",
    )
]
