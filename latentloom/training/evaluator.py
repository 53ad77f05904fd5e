"""The validation loss and the sample grid, whenever they are due."""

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
from latentloom.training.data_loader import Feed
from latentloom.training.samples import draw_grid
from latentloom.training.writers import Writer

log = logging.getLogger(__name__)


class Observer:
    """Every rank calls it. Rank 0 draws and writes."""

    def __init__(self, job: Job, engine: Engine, feed: Feed, writers: Sequence[Writer]) -> None:
        self._job, self._engine, self._feed, self._writers = job, engine, feed, writers
        # What was seen from the checkpoint on is about to be seen again.
        if feed.rank == 0:
            if job.folder.validation.exists():
                again = job.first_update + (not self._validates(job.first_update))
                keep_records(job.folder.validation, lambda record: record["updates"] < again)
            for updates, file in job.folder.grids().items():
                if updates > job.first_update:
                    file.unlink()

    def is_due(self, updates: int) -> bool:
        return self._validates(updates) or self._draws(updates)

    def look(self, updates: int) -> None:
        job = self._job
        if job.validation_corpus and self._validates(updates):
            loss = validation_loss(self._engine, self._feed, job.validation_corpus)
            if self._feed.rank == 0:
                self._record(updates, loss)
        if self._draws(updates):
            self._draw(updates)
            self._engine.gather(0)  # The others wait here, where no GPU's timeout runs.

    def _validates(self, updates: int) -> bool:
        evaluation = self._job.settings.train.evaluation
        return evaluation.enabled and self._falls_on(updates, evaluation.eval_period)

    def _draws(self, updates: int) -> bool:
        samples = self._job.settings.train.samples
        return bool(samples.prompts) and self._falls_on(updates, samples.period)

    def _falls_on(self, updates: int, period: int) -> bool:
        return updates in (0, self._job.plan.updates) or (period > 0 and updates % period == 0)

    def _record(self, updates: int, loss: float) -> None:
        folder, line = self._job.folder, f"Validation loss after {updates} updates: {loss:.6f}"
        log.info("%s", line)
        folder.note(line)
        add_record(
            folder.validation, {"updates": updates, "loss": loss if math.isfinite(loss) else None}
        )
        for writer in self._writers:
            writer.numbers(updates, {"validation_loss": loss})

    def _draw(self, updates: int) -> None:
        self._engine.release_memory()
        weights, file = self._engine.weights(), self._job.folder.grid(updates)
        if self._feed.rank != 0:
            return
        try:
            grid = draw_grid(self._job, weights)
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(repr(error)):
                raise
            log.warning("No samples after %d updates: drawing them ran out of memory.", updates)
            return
        with written_aside(file) as draft:
            grid.save(draft)
        log.info("Samples after %d updates: %s", updates, file)
        for writer in self._writers:
            writer.picture(updates, grid)


def lacks_last_look(job: Job) -> bool:
    """The last samples and validation loss come after the last save, so a kill can lose them."""
    train, folder, updates = job.settings.train, job.folder, job.plan.updates
    is_validated = any(x.get("updates") == updates for x in read_records(folder.validation))
    lacks_grid = bool(train.samples.prompts) and not folder.grid(updates).exists()
    return lacks_grid or (train.evaluation.enabled and not is_validated)


def validation_loss(engine: Engine, feed: Feed, corpus: Corpus) -> float:
    return statistics.fmean(map(engine.loss, feed.validation_batches(engine, corpus)))
