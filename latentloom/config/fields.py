"""Building blocks for config classes: a validating dataclass, and field types with ranges."""

from typing import Annotated, Any, TypeVar

from pydantic import BeforeValidator, ConfigDict, Field
from pydantic.dataclasses import dataclass
from typing_extensions import dataclass_transform

from latentloom.system import limits

T = TypeVar("T")


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Side = Annotated[int, Field(ge=1, le=limits.IMAGE_SIDE)]
Steps = Annotated[int, Field(ge=0, le=limits.STEPS)]
Prompt = Annotated[str, Field(max_length=limits.CAPTION_CHARACTERS)]
Texts = Annotated[list[str], BeforeValidator(as_list)]

_RULES = ConfigDict(
    extra="forbid", allow_inf_nan=False, arbitrary_types_allowed=True, protected_namespaces=()
)


@dataclass_transform(frozen_default=True)
def spec(cls: type[T]) -> type[T]:
    """A frozen dataclass that checks its arguments against their annotations."""
    dataclass(cls, frozen=True, config=_RULES)
    return cls
