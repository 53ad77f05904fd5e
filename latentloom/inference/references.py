"""Read the image that a model is asked to edit."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from latentloom.data.images import Size, facts_of
from latentloom.data.views import View
from latentloom.families.pretrained import PretrainedModel
from latentloom.system.errors import BadSample, UserError
from latentloom.weights.files import Array


def reference_pixels(file: str, shape: Size) -> Array:
    """The image, scaled and cropped to `shape` as in training."""
    with _reading(file) as content:
        return View.of(facts_of(content).size, shape).pixels(content)


def size_like(file: str, base: PretrainedModel) -> Size:
    """The image's own size, scaled down to the model's native area if it is larger."""
    with _reading(file) as content:
        size, step = facts_of(content).size, base.size_multiple
    scale = min(1, base.native_size / math.sqrt(math.prod(size)))
    return Size(*(max(1, int(side * scale) // step) * step for side in size))


@contextmanager
def _reading(file: str) -> Iterator[bytes]:
    try:
        yield Path(file).expanduser().read_bytes()
    except OSError as error:
        raise UserError(f"Cannot read the reference {file}: {error.strerror}.") from None
    except BadSample as error:
        raise UserError(f"The reference {file} {error}.") from None
