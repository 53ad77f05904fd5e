"""Fine-tune Stable Diffusion from lazy configs. `__all__` is the whole public Python surface."""

from latentloom.api.run import Run
from latentloom.api.training import train
from latentloom.config.datasets import DreamBoothDataset, TrainLoader, TXTDataset
from latentloom.config.files import load_config
from latentloom.config.lazy import LazyCall, instantiate
from latentloom.config.model import StableDiffusion
from latentloom.config.optimizer import AdamW, OptimizerParams
from latentloom.config.python_files import get_config
from latentloom.config.schedules import (
    WarmupConstantLR,
    WarmupCosineAnnealingLR,
    WarmupCosineLR,
    WarmupCosineRestartsLR,
    WarmupExponentialLR,
    WarmupMultiStepLR,
    WarmupPolynomialLR,
    WarmupStepLR,
)
from latentloom.engines import enable_oneflow
from latentloom.inference.generation import generate
from latentloom.system.errors import UserError
from latentloom.system.version import __version__ as __version__

__all__ = [
    "AdamW",
    "DreamBoothDataset",
    "LazyCall",
    "OptimizerParams",
    "Run",
    "StableDiffusion",
    "TXTDataset",
    "TrainLoader",
    "UserError",
    "WarmupConstantLR",
    "WarmupCosineAnnealingLR",
    "WarmupCosineLR",
    "WarmupCosineRestartsLR",
    "WarmupExponentialLR",
    "WarmupMultiStepLR",
    "WarmupPolynomialLR",
    "WarmupStepLR",
    "enable_oneflow",
    "generate",
    "get_config",
    "instantiate",
    "load_config",
    "train",
]
