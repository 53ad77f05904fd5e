"""Fine-tune on captioned images. The caption of a.jpg is in a.txt."""

from omegaconf import OmegaConf

from latentloom import LazyCall, StableDiffusion, TrainLoader, TXTDataset, get_config

optim = get_config("common/optim.py").optim
graph = get_config("common/models/graph.py").graph
train = get_config("common/train.py").train

model = LazyCall(StableDiffusion)(model_path="CompVis/stable-diffusion-v1-4")

dataloader = OmegaConf.create()
dataloader.train = LazyCall(TrainLoader)(
    dataset=[LazyCall(TXTDataset)(folder_name="", size=512)],
    num_workers=4,
)

train.output_dir = "output/stable_diffusion/"
train.train_iter = 20  # Only a trial. Set a real length for your run.
train.train_micro_batch_size = 1
train.warmup_ratio = 0.01
train.log_period = 1
train.amp.enabled = True
train.activation_checkpoint.enabled = "auto"
train.offload.enabled = "auto"
train.zero_optimization.update(enabled="auto", stage=2)
train.checkpointer.update(period=500, max_to_keep=2)
