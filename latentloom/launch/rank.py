"""What one rank of a job does."""

import logging
import os
from contextlib import ExitStack, closing

from latentloom import console, engines
from latentloom.feed import Feed
from latentloom.job import Job
from latentloom.launch.stopping import StopRequest, on_signal
from latentloom.ledger import Ledger
from latentloom.observing.observer import Observer, validation_loss
from latentloom.observing.writers import open_writers
from latentloom.progress import Progress
from latentloom.trainer import train

log = logging.getLogger(__name__)


def run_rank(job: Job, stop: StopRequest) -> None:
    feed = Feed(job, rank := rank_of(job))
    feed.fill_cache()
    engine = engines.create(job, rank)
    # Schedulers signal every process. Only now, since importing OneFlow sets its own handlers.
    with on_signal(stop.ask):
        with ExitStack() as stack:
            writers, progress = [], None
            if rank == 0:
                writers = [stack.enter_context(closing(w)) for w in open_writers(job)]
                progress = stack.enter_context(closing(Progress(job, console.screen(), writers)))
            observer = Observer(job, engine, feed, writers)
            train(job, engine, feed, Ledger(job, feed, progress), observer, stop)
        engine.close()


def validate_rank(job: Job, _: StopRequest) -> None:
    feed = Feed(job, rank := rank_of(job))
    engine = engines.create(job, rank)
    loss = validation_loss(engine, feed, job.validation_corpus or job.corpus)
    if rank == 0:
        log.info("Validation loss: %.6f", loss)
    engine.close()


def rank_of(job: Job) -> int:
    return int(os.environ["RANK"]) if job.plan.ranks > 1 else 0
