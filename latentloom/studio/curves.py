"""A run's metrics, thinned for a chart. Only the lines that are new since last time are read."""

import math
import threading
from array import array
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np

from latentloom.system.nesting import parse_json

KEYS = "loss", "lr", "grad_norm", "images_per_second"
POINTS = 300


class Curves:
    def __init__(self, file: Path) -> None:
        self._file, self._reading = file, threading.Lock()
        self._forget()

    def thinned(self) -> dict[str, list[float | None]]:
        """The means of equal stretches of steps, and under "step" where each stretch ends."""
        with self._reading:
            self._catch_up()
            rows = np.array(self._values).reshape(-1, len(KEYS))
        starts = np.arange(0, len(rows), math.ceil(len(rows) / POINTS) or 1)
        known = np.isfinite(rows)
        with np.errstate(invalid="ignore"):
            sums = np.add.reduceat(np.where(known, rows, 0), starts)
            means = sums / np.add.reduceat(known.astype(int), starts)
        ends = np.append(starts[1:], len(rows))[: len(starts)]
        columns = zip(KEYS, means.T.tolist(), strict=True)
        curves = {key: [None if math.isnan(x) else x for x in column] for key, column in columns}
        return {"step": ends.tolist(), **curves}

    def _forget(self) -> None:
        self._values, self._end, self._last = array("d"), 0, b""

    def _catch_up(self) -> None:
        if not self._file.exists():
            return self._forget()
        with self._file.open("rb") as lines:
            lines.seek(self._end - len(self._last))
            if lines.read(len(self._last)) != self._last:  # Resuming has cut the file back.
                self._forget()
                lines.seek(0)
            for line in (line for line in lines if line.endswith(b"\n")):
                self._end, self._last = self._end + len(line), line
                with suppress(ValueError, TypeError, AttributeError):
                    record = parse_json(line)
                    record["lr"] = record.get("effective_lr") or record.get("lr")
                    values = (math.nan if record.get(x) is None else record[x] for x in KEYS)
                    self._values.extend(array("d", values))


@lru_cache(maxsize=32)
def curves_of(file: Path) -> Curves:
    return Curves(file)
