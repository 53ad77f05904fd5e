"""A config as checked, typed objects. Defaults and meanings are in configs/common/."""

import dataclasses
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from latentloom.config import embedded
from latentloom.config.datasets import TrainLoader
from latentloom.config.embedded import embedded_only
from latentloom.config.fields import (
    Count,
    ImageSize,
    Natural,
    NonNegative,
    Positive,
    Share,
    Steps,
    Texts,
    spec,
)
from latentloom.config.lazy import TARGET, call, instantiate, locate
from latentloom.config.model import StableDiffusion
from latentloom.config.optimizer import AdamW, ExternalOptimizerConfig, Optimizer
from latentloom.config.schedules import Schedule
from latentloom.config.subclasses import refuse_unused_methods
from latentloom.system.errors import UserError, unknown_key


def _micro_batch(value: Any) -> Any:
    if value not in (None, "auto") and not (type(value) is int and value >= 1):
        raise ValueError(f'{value!r} is not a whole number from 1, "auto" or None.')
    return value


@spec
class Switch:
    enabled: bool


@spec
class Amp(Switch):
    dtype: Literal["auto", "bf16", "fp16"]


@spec
class ActivationCheckpoint:
    enabled: bool | Literal["auto"]
    share: Annotated[Share, Field(gt=0)]


@spec
class Offload:
    enabled: bool | Literal["auto"]
    share: Annotated[Share, Field(gt=0)]


@spec
class ZeroOptimization:
    enabled: bool | Literal["auto"]
    stage: Literal[1, 2, 3]


@spec
class Cache(Switch):
    max_gb: Positive


@spec
class Ema(Switch):
    decay: Share
    warmup: bool
    on_cpu: bool

    def decay_at(self, steps: int) -> float:
        """The EMA decay after `steps` optimizer steps. The warm-up matches diffusers' EMAModel."""
        if not self.warmup:
            return self.decay
        return min(self.decay, (1 + steps) / (10 + steps)) if steps else 0.0


@spec
class Evaluation(Switch):
    eval_period: Natural
    eval_iter: NonNegative
    samples: Count
    data: str | None


@spec
class Recurring:
    """Something that a run does every so many steps or epochs, and after its last step."""

    period: Count | None
    every_n_epochs: Count | None
    at_most: Count | None


@spec
class AdapterFiles(Recurring):
    enabled: bool
    name: Annotated[str, Field(pattern=r'^[^.\\/:*?"<>|\x00-\x1f][^\\/:*?"<>|\x00-\x1f]*$')] | None
    dtype: Literal["fp16", "fp32"]


@spec
class KeepBest(Switch):
    metric: Literal["scores", "validation_loss"]
    patience: Count | None
    dino: str | None
    clip: str | None


@spec
class Loss:
    kind: Literal["mse", "l1", "huber", "smooth_l1"]
    huber_c: Annotated[float, Field(gt=0, le=1)]
    huber_schedule: Literal["snr", "exponential", "constant"]
    function: Annotated[Any, AfterValidator(embedded_only)]

    def __post_init__(self) -> None:
        if self.function and self.kind != "mse":
            raise ValueError("function replaces kind. Set only one.")

    @property
    def has_threshold(self) -> bool:
        return self.kind in ("huber", "smooth_l1")


@spec
class Flow:
    distribution: Literal["uniform", "logit_normal"] | None
    shift: Annotated[Positive, Field(le=1000)] | Literal["resolution"] | None
    logit_mean: float
    logit_std: Positive


@spec
class MultiresNoise:
    iterations: Natural
    discount: Share


@spec
class Samples(Recurring):
    prompts: Texts
    captions: Natural
    size: ImageSize | None
    sampler: str | None
    num: Count
    seed: Natural
    steps: Count | None
    guidance: Annotated[float, Field(ge=1)] | None
    negative_prompt: str
    reference: str | None


@spec
class Writers:
    tensorboard: bool
    wandb: bool
    wandb_project: str
    wandb_name: str | None


@spec
class Checkpointer:
    period: Count
    max_to_keep: Count | None
    save_model_after_n_epoch: Count | None


@spec
class Dist:
    data_parallel_size: Count | None
    tensor_parallel_size: Count
    pipeline_parallel_size: Count
    pipeline_stage_id: Any
    custom_pipeline_stage_id: Any
    pipeline_num_layers: Any


@spec
class Train:
    output_dir: str
    seed: Natural
    log_period: Count
    train_micro_batch_size: Annotated[Any, AfterValidator(_micro_batch)]
    global_batch_size: Count | None
    num_accumulation_steps: Count | None
    train_iter: Steps
    train_epoch: NonNegative
    warmup_ratio: Share
    warmup_iter: Steps | None
    scheduler: Schedule
    scale_lr: bool
    min_snr_gamma: Positive | None
    noise_offset: NonNegative
    multires_noise: MultiresNoise
    min_timestep: Natural | None
    max_timestep: Count | None
    flow: Flow
    loss: Loss
    deterministic: bool
    amp: Amp
    activation_checkpoint: ActivationCheckpoint
    offload: Offload
    fused_backward: bool
    zero_optimization: ZeroOptimization
    cache: Cache
    ema: Ema
    checkpointer: Checkpointer
    load_weight: str | None
    rdma_enabled: bool
    nccl_fusion_threshold_mb: Natural
    nccl_fusion_max_ops: Natural
    evaluation: Evaluation
    samples: Samples
    adapter_files: AdapterFiles
    keep_best: KeepBest
    writers: Writers
    dist: Dist
    input_placement_device: Literal["cuda", "cpu"]
    test_micro_batch_size: Count


@spec
class Graph(Switch):
    backend: Literal["inductor", "onnxruntime"]
    cuda_graphs: bool
    tuned: bool
    debug: Literal[-1, 0, 1, 2, 3]
    global_mode: Switch
    auto_parallel: Switch


@spec
class Dataloader:
    train: TrainLoader


@spec
class Settings:
    model: StableDiffusion
    dataloader: Dataloader
    optim: Optimizer
    graph: Graph
    train: Train


def check(resolved: dict[str, Any]) -> Settings:
    settings: Settings = _build(Settings, resolved, "")
    loader = settings.dataloader.train
    for description in (settings.model, loader, *loader.dataset):
        refuse_unused_methods(description)
    return settings


def _build(kind: Any, node: Any, key: str) -> Any:
    """Build a `kind` from `node`: a plain dict for this file's classes, or else a LazyCall."""
    if not (isinstance(kind, type) and dataclasses.is_dataclass(kind)):
        return instantiate(node, key) if key.endswith(embedded.KEYS) else node
    if kind is Optimizer:
        return _optimizer(node)
    if kind.__module__ != __name__:
        return _called(kind, node, key)
    fields = {field.name: field.type for field in dataclasses.fields(kind)}
    if not isinstance(node, dict):
        raise UserError(f"{key} is {node!r}, but it is a group of keys: {', '.join(fields)}.")
    for name in node:
        if name not in fields:
            raise unknown_key(key, name, fields)
    prefix = f"{key}." if key else ""
    return call(kind, {n: _build(fields[n], item, prefix + n) for n, item in node.items()}, key)


def _optimizer(node: Any) -> Any:
    """Another library's optimizer stays a name until the engine is known."""
    target = str(node.get(TARGET, "latentloom")) if isinstance(node, dict) else "latentloom"
    if target.partition(".")[0] == "latentloom":
        return _called(AdamW, node, "optim")
    arguments = instantiate({k: v for k, v in node.items() if k != TARGET}, "optim")
    if "lr" not in arguments:
        raise UserError("optim.lr is required: the schedule starts from it.")
    # common/optim.py sets this key. PyTorch's Adam variants always correct the bias, so drop it.
    if arguments.get("do_bias_correction") is True:
        del arguments["do_bias_correction"]
    shared = {k: arguments.pop(k) for k in ("params", "lr", "weight_decay") if k in arguments}
    return call(
        ExternalOptimizerConfig, shared | {"target": target, "arguments": arguments}, "optim"
    )


def _called(kind: type, node: Any, key: str) -> Any:
    remedy = f"{key} must be a LazyCall of a latentloom {kind.__name__}"
    if not isinstance(node, dict) or TARGET not in node:
        raise UserError(f"{remedy}, not {node!r}.")
    if not isinstance(target := locate(node[TARGET], key), type) or not issubclass(target, kind):
        raise UserError(f"{remedy}, not of {node[TARGET]}.")
    return instantiate(node, key)
