"""Uses every import and idiom that LiBai's Stable Diffusion configs depend on."""

from libai.config import LazyCall, get_config
from libai.data.build import build_nlp_test_loader, build_nlp_train_loader
from omegaconf import OmegaConf
from transformers import CLIPTokenizer

from projects.Stable_Diffusion.dataset import DreamBoothDataset, TXTDataset
from projects.Stable_Diffusion.modeling import StableDiffusion

REPOSITORY = "CompVis/stable-diffusion-v1-4"

train = get_config("common/train.py").train
graph = get_config("common/models/graph.py").graph
optim = get_config("common/optim.py").optim
model = LazyCall(StableDiffusion)(model_path=REPOSITORY)

captioned = LazyCall(TXTDataset)(
    foloder_name="/nowhere",
    tokenizer=CLIPTokenizer,
    tokenizer_pretrained_folder=[REPOSITORY, "tokenizer"],
)
dataloader = OmegaConf.create()
dataloader.train = LazyCall(build_nlp_train_loader)(dataset=[captioned], num_workers=2)

graph.global_mode.enabled = True
optim.lr = 3e-6
train.update(
    dict(
        train_iter=3,
        train_micro_batch_size=1,
        test_micro_batch_size=1,
        rdma_enabled=True,
        amp=dict(enabled=True),
        checkpointer=dict(period=999),
        evaluation=dict(enabled=False),
        zero_optimization=dict(enabled=True, stage=2),
        dist=dict(data_parallel_size=1, pipeline_stage_id=None, pipeline_num_layers=None),
    )
)
