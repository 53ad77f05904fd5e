"""How far a run has got, and whether it is still going, from the files in its folder."""

import re
from dataclasses import dataclass
from typing import Literal

from latentloom.runs.folder import FINAL, RunFolder

FAILED = "The run failed: "  # This starts the last message in the log of such a run.
# Every start of a run writes its plan into the log, and no other file has the planned steps.
_PLANNED = re.compile(r"^  steps +(\d+), with", re.MULTILINE)


@dataclass(frozen=True)
class Progress:
    # A run whose launcher was killed leaves no cause, and counts as stopped.
    state: Literal["running", "stopped", "failed", "finished"]
    steps: int
    planned_steps: int | None
    saved_steps: int  # those of the latest checkpoint, from which it would resume
    cause: str | None = None

    @classmethod
    def of(cls, folder: RunFolder, steps: int) -> "Progress":
        log = folder.log.read_bytes().decode(errors="replace") if folder.log.exists() else ""
        plans, checkpoint = list(_PLANNED.finditer(log)), folder.latest(warn=False)
        cause = log[plans[-1].end() if plans else 0 :].partition(f"\n{FAILED}")[2].strip()
        counts = steps, int(plans[-1][1]) if plans else None, checkpoint.steps if checkpoint else 0
        if folder.is_in_use:
            return cls("running", *counts)
        if cause:
            return cls("failed", *counts, cause)
        is_finished = checkpoint is not None and checkpoint.folder.name == FINAL
        return cls("finished" if is_finished else "stopped", *counts)

    def __str__(self) -> str:
        done = f"{self.steps:,}" + (f" of {self.planned_steps:,}" if self.planned_steps else "")
        if self.state == "running":
            return f"Still running, after {done} steps."
        if self.state == "finished":
            is_early = self.saved_steps < (self.planned_steps or 0)
            return f"Finished{' early' * is_early}, after {done} steps."
        start = f"step {self.saved_steps:,}" if self.saved_steps else "the start"
        ending = f"Unfinished: it {self.state} after {done} steps. --resume continues from {start}."
        return f"{ending} The cause: {self.cause.splitlines()[0]}" if self.cause else ending
