"""How far a run has got, and whether it is still going, from the files in its folder."""

import re
from dataclasses import dataclass
from typing import Literal

from latentloom.runs.folder import FINAL, RunFolder

# Every start of a run writes its plan into the log, and no other file has the planned steps.
_PLANNED = re.compile(rb"^  steps +(\d+), with", re.MULTILINE)


@dataclass(frozen=True)
class Progress:
    state: Literal["running", "stopped", "finished"]  # A run that was killed or failed is stopped.
    steps: int
    planned_steps: int | None
    saved_steps: int  # those of the latest checkpoint, from which it would resume

    @classmethod
    def of(cls, folder: RunFolder, steps: int) -> "Progress":
        plans = _PLANNED.findall(folder.log.read_bytes()) if folder.log.exists() else []
        checkpoint = folder.latest(warn=False)
        is_finished = checkpoint is not None and checkpoint.folder.name == FINAL
        return cls(
            "running" if folder.is_in_use else "finished" if is_finished else "stopped",
            steps,
            int(plans[-1]) if plans else None,
            checkpoint.steps if checkpoint else 0,
        )

    def __str__(self) -> str:
        done = f"{self.steps:,}" + (f" of {self.planned_steps:,}" if self.planned_steps else "")
        if self.state == "running":
            return f"Still running, after {done} steps."
        if self.state == "finished":
            is_early = self.saved_steps < (self.planned_steps or 0)
            return f"Finished{' early' * is_early}, after {done} steps."
        start = f"step {self.saved_steps:,}" if self.saved_steps else "the start"
        return f"Unfinished: it stopped after {done} steps. --resume continues from {start}."
