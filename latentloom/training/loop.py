"""The training loop. Every rank runs it, on either engine."""

from collections.abc import Callable

from latentloom.engines.interface import Engine
from latentloom.runs.job import Job
from latentloom.system.stopping import StopRequest
from latentloom.training.data_loader import Feed
from latentloom.training.evaluator import Observer
from latentloom.training.saving import save
from latentloom.training.step_tracker import Ledger


def train(
    job: Job,
    engine: Engine,
    feed: Feed,
    ledger: Ledger,
    observer: Observer,
    stop: StopRequest,
    saved: Callable[[], None],
) -> None:
    plan, save_is_due = job.plan, False
    batches = feed.batches(engine)
    observer.look(job.first_update)
    ledger.restart_clock()

    for update in range(job.first_update, plan.updates):
        with ledger.loading():
            batch = next(batches)
        ledger.add(update, engine.update(batch))
        done = update + 1
        if update == job.first_update:
            stop.announce_progress()

        is_stopping = any(engine.gather(stop.number)[0])
        is_last = done == plan.updates or is_stopping
        save_is_due |= done % plan.save_period == 0
        if is_last or save_is_due or observer.is_due(done):
            applied = ledger.settle()
            # Weights that gave no finite update must not push a good checkpoint out.
            if job.saves and (is_last or (save_is_due and applied)):
                save(job, engine, feed.rank, done)
                saved()
                save_is_due = False
            if is_stopping:
                return
            observer.look(done)
            ledger.restart_clock()
