"""Change a loaded model from one adapter to another, in place."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from latentloom.adapters.patch import Overlay, PartWeights
from latentloom.families.pretrained import BaseModel
from latentloom.model.parts import parameters_of
from latentloom.model.tokens import ExtendedEmbedding, text_model


class Wardrobe:
    """It keeps each adapter's layers merged, on the host. Changing is then a copy, which costs
    no arithmetic and builds up no rounding."""

    def __init__(
        self, parts: Mapping[str, Any], base: BaseModel, overlays: Mapping[str, Overlay]
    ) -> None:
        self._parameters = {part: parameters_of(module, part) for part, module in parts.items()}
        self._embeddings = {part: text_model(parts[part]).embeddings for part in base.text_parts}
        self._tables = {part: own.token_embedding for part, own in self._embeddings.items()}
        self._weights = {name: self._merged(base, overlay) for name, overlay in overlays.items()}
        self._extended = {name: self._with_tokens(overlay) for name, overlay in overlays.items()}
        touched = {key for weights in self._weights.values() for key in weights}
        self._plain = {(p, n): self._parameters[p][n].detach().cpu().clone() for p, n in touched}
        self._worn: dict[tuple[str, str], Any] = dict(self._plain)

    def wear(self, name: str) -> None:
        with torch.no_grad():
            for key, weight in (self._plain | self._weights[name]).items():
                if self._worn[key] is not weight:
                    parameter = self._parameters[key[0]][key[1]]
                    parameter.copy_(weight.to(parameter.device))
                    self._worn[key] = weight
        for part, table in (self._tables | self._extended[name]).items():
            self._embeddings[part].token_embedding = table

    def _merged(self, base: BaseModel, overlay: Overlay) -> dict[tuple[str, str], Any]:
        merged = {}
        for part, parameters in self._parameters.items():
            weights = PartWeights(part, base.weights(part), overlay)
            for name in filter(parameters.__contains__, weights.changed):  # clip_skip drops some
                merged[part, name] = torch.tensor(weights[name]).to(parameters[name].dtype)
        return merged

    def _with_tokens(self, overlay: Overlay) -> dict[str, Any]:
        extended = {}
        for part, table in self._tables.items() if overlay.tokens else ():
            rows = np.concatenate([rows[part] for rows in overlay.tokens.values()])
            extended[part] = ExtendedEmbedding(table, rows)
            extended[part].to(table.weight.device).to(table.weight.dtype)
        return extended
