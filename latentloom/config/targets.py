"""The classes that a config can name. A saved config spells each as `latentloom.NAME`."""

from latentloom.config import schedules
from latentloom.config.datasets import DreamBoothDataset, TrainLoader, TXTDataset
from latentloom.config.model import StableDiffusion
from latentloom.config.optimizer import AdamW, OptimizerParams

SCHEDULES: tuple[type, ...] = (
    schedules.WarmupConstantLR,
    schedules.WarmupCosineAnnealingLR,
    schedules.WarmupCosineLR,
    schedules.WarmupCosineRestartsLR,
    schedules.WarmupExponentialLR,
    schedules.WarmupMultiStepLR,
    schedules.WarmupPolynomialLR,
    schedules.WarmupStepLR,
)
TARGETS: tuple[type, ...] = (
    StableDiffusion,
    TrainLoader,
    TXTDataset,
    DreamBoothDataset,
    AdamW,
    OptimizerParams,
    *SCHEDULES,
)
