"""Textual inversion (Gal et al., 2022): new token embeddings beside a text encoder's own."""

from typing import Any

import torch
from torch import nn

from latentloom.weights.files import Array


class ExtendedEmbedding(nn.Module):
    """The new rows are a separate parameter, so weight decay and momentum leave the old alone."""

    def __init__(self, base: nn.Embedding, rows: Array) -> None:
        super().__init__()
        self.base, self.known = base, base.num_embeddings
        self.added = nn.Parameter(torch.tensor(rows, dtype=torch.float32))

    def forward(self, ids: torch.Tensor) -> Any:
        vectors = (
            self.base(ids.clamp(max=self.known - 1)) * (ids < self.known).unsqueeze(-1).float()
        )
        # Use masked sums, because a GPU accumulates a lookup's gradient in nondeterministic order.
        for row in range(self.added.shape[0]):
            vectors = vectors + (ids == self.known + row).unsqueeze(-1).float() * self.added[row]
        return vectors.to(self.added.dtype)


def add_rows(encoder: Any, rows: Array) -> None:
    encoder.set_input_embeddings(ExtendedEmbedding(encoder.get_input_embeddings(), rows))
