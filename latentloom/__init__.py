"""Fine-tune Stable Diffusion from lazy configs. `__all__` is the whole public Python surface."""

from latentloom.config.files import load_config
from latentloom.config.lazy import LazyCall, instantiate
from latentloom.config.python_files import get_config
from latentloom.data.datasets import DreamBoothDataset, TrainLoader, TXTDataset
from latentloom.engines import enable_oneflow
from latentloom.errors import UserError
from latentloom.inference.generation import generate
from latentloom.method import StableDiffusion
from latentloom.optimizer import AdamW, OptimizerParams
from latentloom.schedules import (
    WarmupConstantLR,
    WarmupCosineAnnealingLR,
    WarmupCosineLR,
    WarmupExponentialLR,
    WarmupMultiStepLR,
    WarmupPolynomialLR,
    WarmupStepLR,
)

__version__ = "0.1.0"

__all__ = [
    "AdamW",
    "DreamBoothDataset",
    "LazyCall",
    "OptimizerParams",
    "StableDiffusion",
    "TXTDataset",
    "TrainLoader",
    "UserError",
    "WarmupConstantLR",
    "WarmupCosineAnnealingLR",
    "WarmupCosineLR",
    "WarmupExponentialLR",
    "WarmupMultiStepLR",
    "WarmupPolynomialLR",
    "WarmupStepLR",
    "enable_oneflow",
    "generate",
    "get_config",
    "instantiate",
    "load_config",
]
