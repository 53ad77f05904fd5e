"""What a run keeps in its folder."""

import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latentloom.atomic import write_text
from latentloom.checkpoint import Checkpoint, write_checkpoint
from latentloom.engines.interface import TrainedState

FINAL = "model_final"


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def log(self) -> Path:
        return self.path / "log.txt"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.json"

    @property
    def export(self) -> Path:
        return self.path / "model_sd_for_inference"

    def framework_log(self, name: str) -> Path:
        return self.path / "logs" / f"{name}.txt"

    def note(self, *lines: str) -> None:
        with self.log.open("a", encoding="utf-8", errors="backslashreplace") as file:
            file.write("".join(f"{line}\n" for line in lines))

    @property
    def holds_results(self) -> bool:
        return self._pointer.exists() or self.export.exists()

    def latest(self) -> Checkpoint | None:
        if not self._pointer.is_file():
            return None
        return Checkpoint.open(self.path / self._pointer.read_text().strip())

    def save(
        self,
        state: TrainedState,
        updates: int,
        run: Mapping[str, Any],
        final: bool,
        keep: int | None,
    ) -> None:
        name = FINAL if final else f"model_{updates - 1:07d}"
        write_checkpoint(self.path / name, state, updates, run)
        write_text(self._pointer, name)
        for old in self._periodic()[:-keep] if keep else ():
            shutil.rmtree(old)

    def forget_training(self) -> None:
        """Remove an earlier run's checkpoints. Its export stays until a new one replaces it."""
        for file in (self._pointer, self.log, self.metrics):
            file.unlink(missing_ok=True)
        for folder in (*self._periodic(), self.path / FINAL):
            shutil.rmtree(folder, ignore_errors=True)

    @property
    def _pointer(self) -> Path:
        return self.path / "last_checkpoint"

    def _periodic(self) -> list[Path]:
        return sorted(self.path.glob("model_" + "[0-9]" * 7))
