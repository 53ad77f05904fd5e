"""A run's trained tensors, as what they lay over its base model."""

import dataclasses
from collections.abc import Mapping

from latentloom.adapters.changes import Adapter
from latentloom.adapters.patch import WeightPatch
from latentloom.adapters.reading import changes_in
from latentloom.config.model import LOW_RANK, StableDiffusion
from latentloom.weights.files import Array


def patch_of(method: StableDiffusion, weights: Mapping[str, Array], source: object) -> WeightPatch:
    if method.kind == "full":
        return WeightPatch(weights)
    if method.placeholder_token:
        rows = {name.partition(".")[0]: weights[name] for name in sorted(weights)}
        return WeightPatch(adapters=[Adapter(tokens={method.placeholder_token: rows})])
    gain = method.alpha / method.rank if method.kind in LOW_RANK else 1.0
    changes = changes_in(weights, source).items()
    return WeightPatch(
        adapters=[Adapter({m: dataclasses.replace(c, gain=gain) for m, c in changes})]
    )
