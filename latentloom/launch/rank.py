"""What one rank of a training job does."""

import os

from latentloom import console, engines
from latentloom.feed import Feed
from latentloom.job import Job
from latentloom.progress import Progress
from latentloom.trainer import train


def run_rank(job: Job) -> None:
    rank = int(os.environ["RANK"]) if job.plan.ranks > 1 else 0
    feed = Feed(job, rank)
    feed.fill_cache()
    engine = engines.create(job, rank)
    progress = Progress(job, console.screen()) if rank == 0 else None
    try:
        train(job, engine, feed, rank, progress)
    finally:
        if progress:
            progress.close()
    engine.close()
