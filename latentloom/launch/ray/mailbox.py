"""Ray's driver and its workers communicate through files in the run's folder, which they share."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from latentloom.launch import failures
from latentloom.system.atomic import write_text
from latentloom.system.stopping import StopRequest


@dataclass(frozen=True)
class Mailbox:
    folder: Path

    @property
    def screen(self) -> Path:
        """The workers' log lines, which the driver shows."""
        return self.folder / "screen.txt"

    @property
    def stop(self) -> StopRequest:
        return StopRequest(self.folder)

    def count_start(self) -> int:
        """Record that the workers have started, and return the number of earlier starts."""
        earlier = sum(name.endswith(".start") for name in os.listdir(self.folder))
        (self.folder / f"{earlier}.start").touch()
        return earlier

    def give_up(self, rank: int, failure: failures.Failure) -> None:
        """Report a failure that a restart would only repeat."""
        write_text(self.folder / f"{rank}.failure", json.dumps(failures.as_record(failure)))

    def raise_failure(self) -> None:
        if files := sorted(self.folder.glob("*.failure")):
            raise failures.likeliest_cause(json.loads(file.read_text()) for file in files)
