"""Change a loaded model from one adapter to another, in place."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from latentloom.adapters.patch import PatchedWeights, WeightPatch
from latentloom.families.pretrained import PretrainedModel
from latentloom.model.components import parameters_of
from latentloom.model.tokens import ExtendedEmbedding
from latentloom.weights.files import Array

Key = tuple[str, str]  # a component, and a weight's stored name


class Holder:
    """Where a loaded model holds one weight. A subclass may hold it in another form."""

    def __init__(self, *tensors: Any) -> None:
        self.tensors = tensors

    def converted(self, weight: Array) -> Sequence[Any]:
        """The values of `tensors` that stand for `weight`."""
        return [torch.tensor(weight.astype(np.float32, copy=False)).to(self.tensors[0].dtype)]

    def write(self, values: Sequence[Any]) -> None:
        with torch.no_grad():
            for tensor, value in zip(self.tensors, values, strict=True):
                tensor.copy_(value.to(tensor.device))


class AdapterSwitcher:
    """Keeps each adapter's merged weights in host memory.

    Switching is then a copy, which needs no arithmetic and accumulates no rounding error.
    `special` has the weights that are not plain parameters, by component and stored name.
    """

    def __init__(
        self,
        components: Mapping[str, Any],
        base: PretrainedModel,
        patches: Mapping[str, WeightPatch],
        special: Mapping[Key, Holder] | None = None,
    ) -> None:
        self._holders = {
            (component, name): Holder(parameter)
            for component, module in components.items()
            for name, parameter in parameters_of(type(base), component, module).items()
        } | dict(special or {})
        self._base, self._components = base, list(components)
        self._encoders = {name: components[name] for name in base.text_encoders}
        self._tables = {name: x.get_input_embeddings() for name, x in self._encoders.items()}
        self._weights = {
            name: {key: [x.cpu() for x in values] for key, values in self._values(patch, patch)}
            for name, patch in patches.items()
        }
        self._extended = {name: self._with_tokens(patch) for name, patch in patches.items()}
        touched = {key for weights in self._weights.values() for key in weights}
        self._plain = {
            key: [x.detach().cpu().clone() for x in self._holders[key].tensors] for key in touched
        }
        self._active = dict(self._plain)

    def set_adapter(self, name: str) -> None:
        for key, values in (self._plain | self._weights[name]).items():
            if self._active[key] is not values:
                self._holders[key].write(values)
                self._active[key] = values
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
        for key, values in self._values(touching, patch):
            self._holders[key].write(values)
        for component, table in (self._tables | self._with_tokens(patch)).items():
            self._encoders[component].set_input_embeddings(table)

    def _values(
        self, touching: WeightPatch, patch: WeightPatch
    ) -> Iterator[tuple[Key, Sequence[Any]]]:
        """Every weight that `touching` changes, with its value under `patch`."""
        for component in self._components:
            weights = PatchedWeights(self._base, component, patch)
            for name in PatchedWeights(self._base, component, touching).changed:
                # clip_skip drops some layers, so not every changed weight is in the model.
                if holder := self._holders.get((component, name)):
                    yield (component, name), holder.converted(weights[name])

    def _with_tokens(self, patch: WeightPatch) -> dict[str, Any]:
        extended = {}
        for component, table in self._tables.items() if patch.tokens else ():
            rows = np.concatenate([rows[component] for rows in patch.tokens.values()])
            extended[component] = ExtendedEmbedding(table, rows)
            extended[component].to(table.weight.device).to(table.weight.dtype)
        return extended
