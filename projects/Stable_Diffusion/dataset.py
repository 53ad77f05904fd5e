"""LiBai's location of the datasets."""

from latentloom import DreamBoothDataset, TXTDataset

__all__ = ["DreamBoothDataset", "TXTDataset"]
