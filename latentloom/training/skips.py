"""Steps that were skipped because a loss or a gradient was not finite."""

import math
from collections import deque

from latentloom.engines.interface import Outcome

IN_A_ROW, OF_LAST, MOST = 3, 100, 10
# The fp16 loss scale starts at 2^16 and is lowered at each overflow, so early overflows are normal.
OVERFLOWS_IN_A_ROW = 20


class Skips:
    def __init__(self, is_fp16: bool) -> None:
        self._is_fp16 = is_fp16
        self._in_a_row = 0
        self.recent: deque[int] = deque()  # skipped steps, other than routine fp16 overflows

    def record(self, step: int, outcome: Outcome) -> bool:
        """Record a step. Returns whether it was skipped, other than for a routine overflow."""
        # A fused backward pass cannot skip a step. It drops the gradients that are not finite.
        is_whole = outcome.applied and math.isfinite(outcome.gradient_norm or 0)
        self._in_a_row = 0 if is_whole else self._in_a_row + 1
        while self.recent and self.recent[0] <= step - OF_LAST:
            self.recent.popleft()
        is_routine = self._is_fp16 and math.isfinite(outcome.loss)
        if is_whole or (is_routine and self._in_a_row <= OVERFLOWS_IN_A_ROW):
            return False
        self.recent.append(step)
        return True

    @property
    def are_too_many(self) -> bool:
        recent = self.recent
        is_streak = len(recent) >= IN_A_ROW and recent[-1] - recent[-IN_A_ROW] < IN_A_ROW
        return is_streak or len(recent) > MOST
