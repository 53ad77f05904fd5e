"""What one rank of a training job does."""

import os

from latentloom import console, engines
from latentloom.feed import Feed
from latentloom.job import Job
from latentloom.launch.stopping import StopRequest, on_signal
from latentloom.progress import Progress
from latentloom.trainer import train


def run_rank(job: Job, stop: StopRequest) -> None:
    rank = int(os.environ["RANK"]) if job.plan.ranks > 1 else 0
    feed = Feed(job, rank)
    feed.fill_cache()
    engine = engines.create(job, rank)
    progress = Progress(job, console.screen()) if rank == 0 else None
    # Schedulers signal every process. Only now, since importing OneFlow sets its own handlers.
    with on_signal(stop.ask):
        try:
            train(job, engine, feed, rank, progress, stop)
        finally:
            if progress:
                progress.close()
        engine.close()
