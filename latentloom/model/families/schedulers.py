"""The diffusers scheduler that a model generates with."""

from typing import Any

import diffusers

from latentloom.families.pretrained import PretrainedModel
from latentloom.system.errors import UserError


def scheduler_class(base: PretrainedModel) -> Any:
    if not hasattr(diffusers, name := base.index["scheduler"][1]):
        raise UserError(
            f"{base.name} generates with {name}, which diffusers {diffusers.__version__} lacks."
        )
    return getattr(diffusers, name)
