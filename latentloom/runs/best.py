"""Read the scores that `train.keep_best` has recorded. Each record has `steps` and `score`."""

from collections.abc import Mapping, Sequence
from typing import Any

Records = Sequence[Mapping[str, Any]]


def best_steps(records: Records) -> int | None:
    """The step count of the best checkpoint, or of the earliest in a tie. Step 0 has none."""
    scored = [x for x in records if x.get("steps") and isinstance(x.get("score"), float)]
    return max(scored, key=lambda record: record["score"])["steps"] if scored else None


def scores_since_best(records: Records) -> int:
    steps = best_steps(records)
    return sum(record["steps"] > steps for record in records) if steps else 0
