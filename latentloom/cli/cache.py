"""Show the cache of encodings, shards, indexes and compiled code, or clear it."""

import argparse
import logging
import shutil

from latentloom.cache import compiled
from latentloom.cache.store import GB, KINDS, Store, root

log = logging.getLogger(__name__)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--clear",
        nargs="?",
        const="all",
        choices=("all", *KINDS, "compiled"),
        help="delete everything, or one kind",
    )


def run(arguments: argparse.Namespace) -> None:
    log.info("%s", root())
    for kind in KINDS:
        store = Store(kind)
        if arguments.clear in ("all", kind):
            store.trim(-1)
        _show(kind, [entry.size for entry in store.entries()])
    if arguments.clear in ("all", "compiled"):
        shutil.rmtree(compiled.folder(), ignore_errors=True)
    _show("compiled", [f.stat().st_size for f in compiled.folder().rglob("*") if f.is_file()])


def _show(kind: str, sizes: list[int]) -> None:
    log.info("  %-10s %8d entries %9.3f GB", kind, len(sizes), sum(sizes) / GB)
