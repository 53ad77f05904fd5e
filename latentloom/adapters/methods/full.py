"""Train every weight of the chosen components."""

import math
from collections.abc import Mapping, Sequence

from latentloom.adapters.methods.interface import Method
from latentloom.adapters.patch import WeightPatch
from latentloom.families.pretrained import PretrainedModel
from latentloom.weights.files import Array


class FullFineTuning(Method):
    title, hub_tag = "Full fine-tuning", "fine-tuned"
    is_full = True

    def describe(self, trained: str) -> str:
        return f"{trained}, from random weights" if self.config.from_scratch else trained

    def parameter_count(self, base: PretrainedModel) -> int:
        return sum(
            math.prod(shape)
            for component in self.components(base)
            for name, shape in base.weights(component).shapes().items()
            if not name.startswith("decoder.")
        )

    def patch(self, weights: Mapping[str, Array], source: object) -> WeightPatch:
        return WeightPatch(weights)

    def card_code(self, components: Sequence[str]) -> list[str]:
        return []
