"""What each kind of adapter does to a layer's weight."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from latentloom.weights.files import Array

# The tensors that make each kind. LoKr's two factors are each whole or a product.
KINDS = {
    "lora": [{"down", "up"}],
    "dora": [{"down", "up", "magnitude"}],
    "loha": [{"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"}],
    "lokr": [
        first | second
        for first in ({"lokr_w1"}, {"lokr_w1_a", "lokr_w1_b"})
        for second in ({"lokr_w2"}, {"lokr_w2_a", "lokr_w2_b"})
    ],
    "boft": [{"boft_R", "boft_s"}],
    "oft": [{"oft_R"}],
}
DORA_SCALE = "dora_scale"  # kohya, LyCORIS and OneTrainer add it to any of these.


@dataclass(frozen=True)
class Change:
    kind: str
    tensors: Mapping[str, Array]
    gain: float = 1.0  # alpha / rank

    def applied(self, weight: Array) -> Array:
        """Raises ValueError if the shapes disagree."""
        matrix, tensors = weight.reshape(len(weight), -1), self.tensors
        if self.kind == "boft":
            changed = _rotated(matrix, _cayley(tensors["boft_R"])) * tensors["boft_s"]
        elif self.kind == "oft":
            changed = _rotated(matrix, _cayley_series(tensors["oft_R"])[None])
        else:
            term = self._term()
            if term.shape != matrix.shape:
                raise ValueError(term.shape)
            changed = matrix + np.float32(self.gain) * term
        if self.kind == "dora":
            changed *= (tensors["magnitude"].ravel() / np.linalg.norm(changed, axis=1))[:, None]
        changed = np.asarray(changed, np.float32).reshape(weight.shape)
        return _with_norms(changed, tensors[DORA_SCALE]) if DORA_SCALE in tensors else changed

    def _term(self) -> Array:
        def matrix(role: str) -> Array:
            if role in self.tensors:
                return self.tensors[role].reshape(len(self.tensors[role]), -1)
            return np.asarray(matrix(f"{role}_a") @ matrix(f"{role}_b"))

        if self.kind == "loha":
            return np.asarray(matrix("hada_w1") * matrix("hada_w2"))
        if self.kind == "lokr":
            return np.kron(matrix("lokr_w1"), matrix("lokr_w2"))
        return np.asarray(matrix("up") @ matrix("down"))


@dataclass(frozen=True)
class Adapter:
    changes: Mapping[str, Change] = field(default_factory=dict)  # by qualified module name
    tokens: Mapping[str, Mapping[str, Array]] = field(default_factory=dict)  # rows, by text part
    scale: float = 1.0

    def modules_of(self, component: str) -> list[str]:
        return [module for module in self.changes if module.startswith(f"{component}.")]

    def merged(self, module: str, weight: Array) -> Array:
        weight = weight.astype(np.float32, copy=False)
        changed = self.changes[module].applied(weight)
        return changed if self.scale == 1 else weight + np.float32(self.scale) * (changed - weight)


def _with_norms(weight: Array, norms: Array) -> Array:
    """The shape of `norms` tells whether there is one for each output or for each input."""
    axis = int(norms.ndim > 1 and len(norms) == 1)
    others = tuple(other for other in range(weight.ndim) if other != axis)
    present = np.sqrt(np.square(weight).sum(others, keepdims=True))
    return np.asarray(weight * (norms.reshape(present.shape) / (present + np.float32(1e-12))))


def _cayley(blocks: Array) -> Array:
    skew, identity = (blocks - blocks.swapaxes(-1, -2)) / 2, np.eye(blocks.shape[-1])
    return np.asarray(2 * np.linalg.inv(identity + skew) - identity)


def _cayley_series(triangles: Array) -> Array:
    """PEFT's OFT: five terms of a Neumann series, on blocks stored as their upper triangles."""
    size = round((1 + (1 + 8 * triangles.shape[1]) ** 0.5) / 2)
    upper = np.zeros((len(triangles), size, size))
    upper[(slice(None), *np.triu_indices(size, 1))] = triangles
    skew = upper - upper.swapaxes(-1, -2)
    return np.asarray(
        sum(n * np.linalg.matrix_power(skew, p) for p, n in enumerate((1, 2, 2, 2, 1)))
    )


def _rotated(matrix: Array, factors: Array) -> Array:
    """`matrix` times the transposed butterfly. `factors` is [factors, blocks, size, size]."""
    rows, (_, blocks, size, _) = len(matrix), factors.shape
    for level, factor in enumerate(factors):
        # A block of factor n takes two half blocks that lie 2^n half blocks apart.
        halves = (2, 1 << level, size // 2) if level else (1, 1, size)
        spread = matrix.reshape(rows, -1, *halves).swapaxes(2, 3)
        turned = spread.reshape(rows, blocks, size).swapaxes(0, 1) @ factor.swapaxes(1, 2)
        matrix = turned.swapaxes(0, 1).reshape(spread.shape).swapaxes(2, 3).reshape(rows, -1)
    return matrix
