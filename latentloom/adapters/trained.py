"""A run's trained tensors, as what they lay over its base model."""

import dataclasses
from collections.abc import Mapping

from latentloom.adapters.changes import Adapter
from latentloom.adapters.patch import Overlay
from latentloom.adapters.reading import changes_in
from latentloom.config.model import LOW_RANK, StableDiffusion
from latentloom.weights.files import Array


def overlay_of(method: StableDiffusion, weights: Mapping[str, Array], source: object) -> Overlay:
    if method.kind == "full":
        return Overlay(weights)
    if method.placeholder_token:
        rows = {name.partition(".")[0]: weights[name] for name in sorted(weights)}
        return Overlay(adapters=[Adapter(tokens={method.placeholder_token: rows})])
    gain = method.alpha / method.rank if method.kind in LOW_RANK else 1.0
    changes = changes_in(weights, source).items()
    return Overlay(adapters=[Adapter({m: dataclasses.replace(c, gain=gain) for m, c in changes})])
