"""What each engine can do. The table in docs/engines.md is checked against this module."""

import importlib.util
from collections.abc import Callable
from typing import NamedTuple, get_args

from latentloom.adapters.methods import method_for
from latentloom.config.optimizer import AdamW
from latentloom.config.settings import Settings
from latentloom.families.overrides import FrozenPrecision
from latentloom.families.pretrained import PretrainedModel
from latentloom.system import extras
from latentloom.system.devices import Hardware
from latentloom.system.errors import UserError


class EngineTraits(NamedTuple):
    """How an engine differs, as far as the framework-free code needs to know."""

    title: str
    package: str  # under latentloom.engines
    how_to_install: str
    # The graph that the engine compiles a whole step into, if any. AMP and ZeRO are passes over it.
    whole_graph: str = ""
    cpu_amp_and_zero: bool = False
    cpu_kernels: bool = False  # `graph.tuned` gives frozen layers faster kernels on a CPU.
    cuda_graphs: bool = False
    runs_ahead: bool = False  # On a GPU, `step` returns before the work is done.
    saves_shards: bool = False  # Under ZeRO, each rank writes its own checkpoint shard.
    finds_micro_batch: bool = False
    offloads: bool = False
    plans_memory: bool = False
    samples_live: bool = False  # Samples come from the model in training, not from a second copy.
    runs_on_ray: bool = False
    scores_images: bool = False


# In order of preference. OneFlow comes first, because the torch that is installed beside it is too
# old for the PyTorch engine.
ENGINES = {
    "oneflow": EngineTraits(
        "OneFlow",
        "oneflow",
        "On Python 3.10, run `pip install '.[oneflow]'`, or `make install ENGINE=oneflow`",
        whole_graph="one nn.Graph",
    ),
    "torch": EngineTraits(
        "PyTorch",
        "pytorch",
        "On Python 3.11 or later, run `pip install .`, or `make install`",
        cpu_amp_and_zero=True,
        cpu_kernels=True,
        cuda_graphs=True,
        runs_ahead=True,
        saves_shards=True,
        finds_micro_batch=True,
        offloads=True,
        plans_memory=True,
        samples_live=True,
        runs_on_ray=True,
        scores_images=True,
    ),
}


class Limit(NamedTuple):
    setting: str
    engines: tuple[str, ...]  # the engines that support the setting
    is_set: Callable[[Settings], bool]


def _own_decay(settings: Settings, decay: float | None) -> bool:
    return decay not in (None, 0, settings.optim.weight_decay)


LIMITS = (
    Limit(
        "model.adapter=dora, loha, lokr or oft", ("torch",), lambda s: method_for(s.model).uses_peft
    ),
    Limit("an optimizer other than AdamW", ("torch",), lambda s: not isinstance(s.optim, AdamW)),
    Limit("model.frozen_precision", ("torch",), lambda s: bool(s.model.frozen_precision)),
    Limit(
        "model.trained_precision=bf16", ("torch",), lambda s: s.model.trained_precision != "fp32"
    ),
    Limit("train.offload.enabled=True", ("torch",), lambda s: s.train.offload.enabled is True),
    Limit("train.fused_backward=True", ("torch",), lambda s: s.train.fused_backward),
    Limit("graph.backend=onnxruntime", ("torch",), lambda s: s.graph.backend == "onnxruntime"),
    Limit("train.loss.function", ("torch",), lambda s: bool(s.train.loss.function)),
    Limit(
        "a dataset's source",
        ("torch",),
        lambda s: any(dataset.source for dataset in s.dataloader.train.dataset),
    ),
    Limit(
        "train.keep_best.metric=scores",
        tuple(name for name, traits in ENGINES.items() if traits.scores_images),
        lambda s: s.train.keep_best.enabled and s.train.keep_best.metric == "scores",
    ),
    Limit("train.deterministic=True", ("torch",), lambda s: s.train.deterministic),
    Limit(
        "train.amp.dtype=bf16",
        ("torch",),
        lambda s: s.train.amp.enabled and s.train.amp.dtype == "bf16",
    ),
    # OneFlow's nn.Graph clips each parameter group separately, and a group has one learning rate
    # and one weight decay (or none).
    Limit(
        "optim.params.text_encoder_lr",
        ("torch",),
        lambda s: s.optim.params.text_encoder_lr is not None,
    ),
    Limit(
        "optim.params.text_encoder_2_lr",
        ("torch",),
        lambda s: s.optim.params.text_encoder_2_lr is not None,
    ),
    Limit(
        "optim.params.lora_plus_ratio",
        ("torch",),
        lambda s: s.optim.params.lora_plus_ratio is not None,
    ),
    Limit(
        "optim.params.weight_decay_norm other than 0 or optim.weight_decay",
        ("torch",),
        lambda s: _own_decay(s, s.optim.params.weight_decay_norm),
    ),
    Limit(
        "optim.params.weight_decay_bias other than 0 or optim.weight_decay",
        ("torch",),
        lambda s: _own_decay(s, s.optim.params.weight_decay_bias),
    ),
    Limit(
        "train.train_micro_batch_size=auto",
        tuple(name for name, traits in ENGINES.items() if traits.finds_micro_batch),
        lambda s: s.train.train_micro_batch_size == "auto",
    ),
    Limit(
        "optim.do_bias_correction=False",
        ("oneflow",),
        lambda s: isinstance(s.optim, AdamW) and not s.optim.do_bias_correction,
    ),
    Limit(
        "train.dist.tensor_parallel_size above 1",
        (),
        lambda s: s.train.dist.tensor_parallel_size > 1,
    ),
    Limit(
        "train.dist.pipeline_parallel_size above 1",
        (),
        lambda s: s.train.dist.pipeline_parallel_size > 1,
    ),
    Limit("graph.auto_parallel.enabled=True", (), lambda s: s.graph.auto_parallel.enabled),
)


def enforce(settings: Settings, engine: str) -> None:
    for limit in LIMITS:
        if limit.is_set(settings):
            _require(limit.setting, limit.engines, engine)


def enforce_model(base: PretrainedModel, engine: str) -> None:
    _require(f"{base.title} models", base.engines, engine)
    if precision := base.overrides.frozen_precision:
        if precision not in (choices := get_args(FrozenPrecision)):
            raise UserError(f"frozen_precision is one of {', '.join(choices)}, not {precision!r}.")
        _require("frozen_precision", ("torch",), engine)
        if precision in ("int8", "nf4") and not importlib.util.find_spec("bitsandbytes"):
            raise UserError(f"frozen_precision={precision} needs `pip install bitsandbytes`.")


def enforce_onnx_runtime(settings: Settings, hardware: Hardware) -> None:
    obstacles = {
        f"on {hardware.name}: only on a CPU, with --device cpu": hardware.device != "cpu",
        f"model.adapter={settings.model.kind}": not method_for(settings.model).runs_on_onnx_runtime,
        "with model.lora_dropout": bool(settings.model.lora_dropout),
        "with model.frozen_precision": bool(settings.model.frozen_precision),
        "with model.trained_precision=bf16": settings.model.trained_precision != "fp32",
        "with train.offload.enabled=True": settings.train.offload.enabled is True,
        "with train.fused_backward=True": settings.train.fused_backward,
        "with train.activation_checkpoint.enabled=True": (
            settings.train.activation_checkpoint.enabled is True
        ),
    }
    if found := next((words for words, holds in obstacles.items() if holds), None):
        raise UserError(f"ONNX Runtime cannot train {found}. Use graph.backend=inductor.")
    extras.require("onnxruntime", "graph.backend=onnxruntime")


def _require(what: str, engines: tuple[str, ...], engine: str) -> None:
    if engine not in engines:
        other = f", or use --engine {engines[0]}" if engines else ""
        raise UserError(f"The {engine} engine does not support {what}. Change it{other}.")
