"""The training loop. Every rank runs it, on either engine."""

import math
import time

from latentloom.engines.interface import Engine
from latentloom.errors import UserError
from latentloom.feed import Feed
from latentloom.job import Job
from latentloom.progress import Progress, Update


def train(job: Job, engine: Engine, feed: Feed, rank: int, progress: Progress | None) -> None:
    plan, rates = job.plan, job.rates()
    updates = range(job.first_update, plan.updates)
    batches = feed.batches(engine)
    for update in updates:
        began = time.perf_counter()
        batch = next(batches)
        loaded = time.perf_counter()
        lr = float(rates[update])
        loss = float(engine.update(batch, lr))
        ended = time.perf_counter()

        # In fp16 an overflow is routine: the engine skips that update and lowers its loss scale.
        if not math.isfinite(loss) and plan.precision != "fp16":
            raise UserError(f"The loss is {loss} at update {update + 1}. Lower optim.lr.")
        if progress:
            progress.record(
                Update(update, loss, lr, ended - began, loaded - began, feed.bad_samples)
            )

        done = update + 1
        if done == plan.updates or done % plan.save_period == 0:
            _save(job, engine, rank, done)


def _save(job: Job, engine: Engine, rank: int, done: int) -> None:
    state = engine.state()  # Every rank helps to gather it.
    if rank == 0:
        keep = job.settings.train.checkpointer.max_to_keep
        job.folder.save(state, done, job.identity, final=done == job.plan.updates, keep=keep)
