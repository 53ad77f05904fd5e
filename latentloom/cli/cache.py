"""Show the cache of encodings, shards and indexes, or clear it."""

import argparse
import logging

from latentloom.cache.store import GB, KINDS, Store, root

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--clear",
        nargs="?",
        const="all",
        choices=("all", *KINDS),
        help="delete everything, or one kind. Runs in progress carry on",
    )


def run(arguments: argparse.Namespace) -> None:
    log.info("%s", root())
    for kind in KINDS:
        store = Store(kind)
        if arguments.clear in ("all", kind):
            store.trim(-1)
        sizes = [entry.size for entry in store.entries()]
        log.info("  %-10s %8d entries %9.3f GB", kind, len(sizes), sum(sizes) / GB)
