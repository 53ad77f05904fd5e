"""The training loop. Every rank runs it, on either engine."""

import logging
import time

from latentloom.engines.interface import Engine
from latentloom.errors import UserError, listing
from latentloom.feed import Feed
from latentloom.job import Job
from latentloom.launch.stopping import StopRequest
from latentloom.progress import Progress, Update
from latentloom.runs.saving import save
from latentloom.skips import Skips

log = logging.getLogger(__name__)


def train(
    job: Job, engine: Engine, feed: Feed, rank: int, progress: Progress | None, stop: StopRequest
) -> None:
    plan, ema, rates = job.plan, job.settings.train.ema, job.rates()
    # A skipped update uses its samples up, but takes no step of the schedule or the average.
    steps = job.resume_from.optimizer_steps if job.resume_from else 0
    skips, save_is_due = Skips(plan.precision == "fp16"), False
    batches = feed.batches(engine)

    for update in range(job.first_update, plan.updates):
        began = time.perf_counter()
        batch = next(batches)
        loaded = time.perf_counter()
        lr = float(rates[steps])
        outcome = engine.update(batch, lr)
        if outcome.applied and ema.enabled:
            engine.average(ema.decay_at(steps))
        steps += outcome.applied
        times = time.perf_counter() - began, loaded - began

        done = update + 1
        if update == job.first_update:
            stop.announce_progress()
        if progress:
            progress.record(
                Update(update, outcome.loss, lr, *times, feed.bad_samples, done - steps)
            )
        if skips.record(update, outcome):
            if progress:
                log.warning("Skipped update %d: its loss or gradient is not finite.", done)
            if skips.are_too_many:
                raise _diverged(feed, skips)

        is_stopping = any(engine.gather(stop.number)[0])
        # Weights that gave no finite update must not push a good checkpoint out.
        save_is_due |= done % plan.save_period == 0
        if done == plan.updates or is_stopping or (save_is_due and outcome.applied):
            save(job, engine, rank, done)
            save_is_due = False
        if is_stopping:
            return


def _diverged(feed: Feed, skips: Skips) -> UserError:
    lines = [f"update {update + 1}: {', '.join(feed.names(update))}" for update in skips.recent]
    return UserError(
        "The loss or its gradient is not finite again and again. Lower optim.lr, avoid fp16, or "
        f"look at these samples:{listing(lines)}"
    )
