"""Latents as a sequence of tokens, and those tokens' positions."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from latentloom.model.families.interface import Conditions


def packed(latents: Tensor, patch: int = 2) -> Tensor:
    """[rows, channels, height, width] as [rows, tokens, channels x patch x patch]."""
    return functional.pixel_unshuffle(latents, patch).flatten(2).transpose(1, 2)


def unpacked(tokens: Tensor, like: Tensor, patch: int = 2) -> Tensor:
    grid = tokens.transpose(1, 2).unflatten(2, grid_of(like, patch))
    return functional.pixel_shuffle(grid, patch)


def grid_of(latents: Tensor, patch: int = 2) -> tuple[int, int]:
    return latents.shape[2] // patch, latents.shape[3] // patch


def image_positions(latents: Tensor, axes: int) -> Tensor:
    """[tokens, axes], with each token's row and column on the second and third axis."""
    sides = (torch.arange(side, device=latents.device) for side in grid_of(latents))
    return functional.pad(torch.cartesian_prod(*sides).float(), (1, axes - 3))


def text_positions(text: Tensor, axes: int, numbered: bool) -> Tensor:
    """[tokens, axes]. If they are `numbered`, the tokens count up along the last axis."""
    numbers = torch.arange(text.shape[1], device=text.device).float()[:, None]
    return functional.pad(numbers * numbered, (axes - 1, 0))


def by_text_length(
    predict: Callable[[Tensor, Tensor, Tensor, int], Tensor],
    noisy: Tensor,
    timestep: Tensor,
    conditions: Conditions,
) -> Tensor:
    """For a transformer whose result depends on how far the text is padded.

    `predict` gets latents, timesteps, padded text and the length that their captions share.
    If a batch's captions differ in length, it gets one row at a time.
    """
    lengths = conditions["text_mask"].sum(1).tolist()
    if len(set(lengths)) == 1:
        return predict(noisy, timestep, conditions["text"], lengths[0])
    rows = (x.split(1) for x in (noisy, timestep, conditions["text"]))
    return torch.cat([predict(*row) for row in zip(*rows, lengths, strict=True)])
