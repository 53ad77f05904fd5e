"""Do the data loader's work before the trainer asks for it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

from latentloom.data.batches import Batches, Loaded
from latentloom.data.corpus import Corpus
from latentloom.system.errors import UserError

A = TypeVar("A")
B = TypeVar("B")


def ahead(work: Callable[[A], B], items: Iterable[A], workers: int) -> Iterator[B]:
    """Like `map`, but works ahead. Threads suffice: decoding and random draws release the GIL."""
    if not workers:
        yield from map(work, items)
        return
    pending: deque[Future[B]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def load_steps(batches: Batches, corpus: Corpus, steps: Iterable[range]) -> Iterator[Loaded]:
    """Yield each step's rows, while upcoming shards are downloaded or unpacked."""
    sources = [subset.images.source for subset in corpus.subsets]
    # Look ahead by less than one shuffle window, so that at most two windows are needed at once.
    smallest = min(filter(None, (source.fetched_together for source in sources)), default=0)
    lead = smallest * corpus.loader.shuffle_shards // 2

    def open_shard(position: int) -> None:
        row = batches.rows.at(position)[0]
        with suppress(UserError):  # The step that needs the shard retries and reports the error.
            row.images.source.prefetch(row.sample)

    def announced() -> Iterator[range]:
        opening: Future[None] | None = None
        for positions in steps:
            if lead and (opening is None or opening.done()):
                opening = downloader.submit(open_shard, positions.start + lead)
            yield positions

    with ThreadPoolExecutor(1) as downloader:
        yield from ahead(batches.load, announced(), corpus.loader.num_workers)
