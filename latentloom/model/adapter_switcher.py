"""Change a loaded model from one adapter to another, in place."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from latentloom.adapters.patch import PatchedWeights, WeightPatch
from latentloom.families.pretrained import PretrainedModel
from latentloom.model.components import parameters_of
from latentloom.model.tokens import ExtendedEmbedding


class AdapterSwitcher:
    """Keeps each adapter's merged weights in host memory.

    Switching is then a copy, which needs no arithmetic and accumulates no rounding error.
    """

    def __init__(
        self,
        components: Mapping[str, Any],
        base: PretrainedModel,
        patches: Mapping[str, WeightPatch],
    ) -> None:
        self._parameters = {
            name: parameters_of(type(base), name, module) for name, module in components.items()
        }
        self._base = base
        self._encoders = {name: components[name] for name in base.text_encoders}
        self._tables = {name: x.get_input_embeddings() for name, x in self._encoders.items()}
        self._weights = {name: self._merged(base, patch) for name, patch in patches.items()}
        self._extended = {name: self._with_tokens(patch) for name, patch in patches.items()}
        touched = {key for weights in self._weights.values() for key in weights}
        self._plain = {(c, n): self._parameters[c][n].detach().cpu().clone() for c, n in touched}
        self._active: dict[tuple[str, str], Any] = dict(self._plain)

    def set_adapter(self, name: str) -> None:
        with torch.no_grad():
            for key, weight in (self._plain | self._weights[name]).items():
                if self._active[key] is not weight:
                    parameter = self._parameters[key[0]][key[1]]
                    parameter.copy_(weight.to(parameter.device))
                    self._active[key] = weight
        for component, table in (self._tables | self._extended[name]).items():
            self._encoders[component].set_input_embeddings(table)

    @contextmanager
    def patched(self, patch: WeightPatch) -> Iterator[None]:
        """Apply one more patch to the plain model for a while. It holds no copy of any weight."""
        try:
            self._write(patch, patch)
            yield
        finally:
            self._write(patch, WeightPatch())

    def _write(self, touching: WeightPatch, patch: WeightPatch) -> None:
        """Give every weight that `touching` changes its value under `patch`."""
        for component, parameters in self._parameters.items():
            names = PatchedWeights(self._base, component, touching).changed
            weights = PatchedWeights(self._base, component, patch)
            with torch.no_grad():
                for name in filter(parameters.__contains__, names):
                    parameter = parameters[name]
                    weight = torch.tensor(weights[name].astype(np.float32, copy=False))
                    parameter.copy_(weight.to(parameter.device))
        for component, table in (self._tables | self._with_tokens(patch)).items():
            self._encoders[component].set_input_embeddings(table)

    def _merged(self, base: PretrainedModel, patch: WeightPatch) -> dict[tuple[str, str], Any]:
        merged = {}
        for component, parameters in self._parameters.items():
            weights = PatchedWeights(base, component, patch)
            # clip_skip drops some layers, so not every changed weight is in the model.
            for name in filter(parameters.__contains__, weights.changed):
                merged[component, name] = torch.tensor(weights[name]).to(parameters[name].dtype)
        return merged

    def _with_tokens(self, patch: WeightPatch) -> dict[str, Any]:
        extended = {}
        for component, table in self._tables.items() if patch.tokens else ():
            rows = np.concatenate([rows[component] for rows in patch.tokens.values()])
            extended[component] = ExtendedEmbedding(table, rows)
            extended[component].to(table.weight.device).to(table.weight.dtype)
        return extended
