"""Compute the validation loss and generate the sample grid, whenever they are due."""

import logging
import math
import statistics
from collections.abc import Sequence

from latentloom.data.corpus import Corpus
from latentloom.engines.interface import Engine
from latentloom.runs.job import Job
from latentloom.system.atomic import written_aside
from latentloom.system.errors import is_out_of_memory
from latentloom.system.json_files import add_record, keep_records, read_records
from latentloom.training.data_loader import DataLoader
from latentloom.training.samples import generate_grid
from latentloom.training.writers import Writer

log = logging.getLogger(__name__)


class Evaluator:
    """Every rank calls the evaluator. Only rank 0 generates samples and writes files."""

    def __init__(
        self, job: Job, engine: Engine, data_loader: DataLoader, writers: Sequence[Writer]
    ) -> None:
        self._job, self._engine, self._data_loader, self._writers = (
            job,
            engine,
            data_loader,
            writers,
        )
        # Drop the results from the checkpoint onward, because they will be computed again.
        if data_loader.rank == 0:
            if job.folder.validation.exists():
                again = job.first_step + (not self._validates(job.first_step))
                keep_records(job.folder.validation, lambda record: record["updates"] < again)
            for steps, file in job.folder.grids().items():
                if steps > job.first_step:
                    file.unlink()

    def is_due(self, steps: int) -> bool:
        return self._validates(steps) or self._generates(steps)

    def evaluate(self, steps: int) -> None:
        job = self._job
        if job.validation_corpus and self._validates(steps):
            loss = validation_loss(self._engine, self._data_loader, job.validation_corpus)
            if self._data_loader.rank == 0:
                self._record(steps, loss)
        if self._generates(steps):
            self._generate(steps)
            # The other ranks wait here on the CPU, so that no GPU collective times out.
            self._engine.gather(0)

    def _validates(self, steps: int) -> bool:
        evaluation = self._job.settings.train.evaluation
        return evaluation.enabled and self._falls_on(steps, evaluation.eval_period)

    def _generates(self, steps: int) -> bool:
        samples = self._job.settings.train.samples
        return bool(samples.prompts) and self._falls_on(steps, samples.period)

    def _falls_on(self, steps: int, period: int) -> bool:
        return steps in (0, self._job.plan.steps) or (period > 0 and steps % period == 0)

    def _record(self, steps: int, loss: float) -> None:
        folder, line = self._job.folder, f"Validation loss after {steps} steps: {loss:.6f}"
        log.info("%s", line)
        folder.note(line)
        add_record(
            folder.validation, {"updates": steps, "loss": loss if math.isfinite(loss) else None}
        )
        for writer in self._writers:
            writer.numbers(steps, {"validation_loss": loss})

    def _generate(self, steps: int) -> None:
        self._engine.release_memory()
        weights, file = self._engine.weights(), self._job.folder.grid(steps)
        if self._data_loader.rank != 0:
            return
        try:
            grid = generate_grid(self._job, weights)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(repr(error)):
                raise
            log.warning("No samples after %d steps: generating them ran out of memory.", steps)
            return
        with written_aside(file) as draft:
            grid.save(draft)
        log.info("Samples after %d steps: %s", steps, file)
        for writer in self._writers:
            writer.image(steps, grid)


def lacks_last_evaluation(job: Job) -> bool:
    """Whether the final samples or validation loss are missing.

    They are computed after the last checkpoint is saved, so a killed run can lack them.
    """
    train, folder, steps = job.settings.train, job.folder, job.plan.steps
    is_validated = any(x.get("updates") == steps for x in read_records(folder.validation))
    lacks_grid = bool(train.samples.prompts) and not folder.grid(steps).exists()
    return lacks_grid or (train.evaluation.enabled and not is_validated)


def validation_loss(engine: Engine, data_loader: DataLoader, corpus: Corpus) -> float:
    return statistics.fmean(map(engine.loss, data_loader.validation_batches(engine, corpus)))
