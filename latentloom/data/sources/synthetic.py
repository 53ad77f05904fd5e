"""Synthetic images for benchmarks."""

import io
from dataclasses import dataclass

import numpy as np
from PIL import Image

from latentloom.data.sources.interface import Record, Source

PREFIX = "@synthetic"
DEFAULT_SAMPLES = 1000


@dataclass(frozen=True)
class Synthetic(Source):
    samples: int
    side: int = 512
    kind: str = "a synthetic source"

    def __len__(self) -> int:
        return self.samples

    def read(self, index: int) -> Record:
        colors = np.random.default_rng(index).integers(256, size=(8, 8, 3), dtype=np.uint8)
        image = Image.fromarray(colors).resize((self.side,) * 2, Image.Resampling.BILINEAR)
        image.save(file := io.BytesIO(), "BMP")  # A lossy encoder's output varies by release.
        return Record(file.getvalue(), (f"synthetic picture {index}",))

    def name(self, index: int) -> str:
        return f"{PREFIX}, sample {index}"

    def stamp(self, index: int) -> None:
        return None
