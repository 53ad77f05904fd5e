"""The datasets, under the module name that LiBai's configs import them from."""

from latentloom import DreamBoothDataset, TXTDataset

__all__ = ["DreamBoothDataset", "TXTDataset"]
