"""Shard files, on this machine or behind any URL that fsspec knows."""

import glob
import os
import posixpath
import re
import shutil
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from braceexpand import braceexpand

from latentloom.data.sources.listing import is_litter
from latentloom.system import host
from latentloom.system.cache_store import Store, key_of
from latentloom.system.errors import UserError, listing

T = TypeVar("T")
Unpack = Callable[[Path, Path], None]  # converts a file to a form that allows random access
RETRY_SECONDS = (0.5, 1, 2, 4, 8, 15, 30)
_ATTEMPTS = 5
_CHANGE_MARKS = ("ETag", "etag", "md5Hash", "blob_id", "mtime", "LastModified", "last_modified")


class File(NamedTuple):
    url: str  # or a local path, with forward slashes on every system
    size: int
    stamp: str  # changes with the content


def is_remote(path: str) -> bool:
    return "://" in path[2:]  # A single letter is a drive.


def local_file(path: Path) -> File:
    status = path.stat()
    stamp = f"{status.st_mtime_ns} {host.change_time_ns(path, status)}"
    return File(path.as_posix(), status.st_size, stamp)


def find_files(pattern: str) -> list[File]:
    """The files of a remote folder, or of a pattern with * or {000..099}, in sorted order."""
    try:
        patterns = list(braceexpand(pattern))
    except ValueError:  # An unmatched brace is part of a name.
        patterns = [pattern]
    found = {p: _find_remote(p) if is_remote(p) else _find_local(p) for p in patterns}
    if len(patterns) > 1 and (missing := [p for p in patterns if not found[p]]):
        raise UserError(f"These shards of {pattern} do not exist:{listing(missing)}")
    return sorted({file for files in found.values() for file in files})


def peek(file: File, read: Callable[[BinaryIO], T]) -> T:
    """Call `read` on the open file, without downloading all of a remote file."""

    def attempt() -> T:
        system, path = _system(file.url)
        with system.open(path, "rb") as stream:
            return read(stream)

    if is_remote(file.url):
        return _with_retries(file.url, attempt)
    with open(file.url, "rb") as stream:
        return read(stream)


def fetch(file: File, unpack: Unpack | None, store: Store) -> BinaryIO:
    """Open the file in place if possible, or else its downloaded and unpacked copy in `store`."""
    if not (unpack or is_remote(file.url)):
        return open(file.url, "rb")

    key = key_of(*file)
    if found := store.open(key):
        return found
    for attempts_left in reversed(range(_ATTEMPTS)):
        try:
            with store.lock(key):
                return store.open(key) or store.add(key, partial(_copy, file, unpack))
        except OSError as error:
            if not error.errno:  # A decoder's error has no errno, and means that the data is bad.
                raise
            # The cache may be deleted at any time, even while a copy is being written.
            if not (attempts_left and isinstance(error, FileNotFoundError)):
                raise UserError(
                    f"Cannot read or keep a copy of {file.url}: {error}. Check it, or set "
                    "LATENTLOOM_CACHE to a folder with room."
                ) from None
    raise AssertionError("unreachable")


def _copy(file: File, unpack: Unpack | None, draft: Path) -> None:
    try:
        packed = Path(file.url)
        if is_remote(file.url):
            packed = draft.with_name("packed") if unpack else draft
            _with_retries(file.url, partial(_download, file, packed))
        if unpack:
            unpack(packed, draft)
    finally:
        # If the cache folder was deleted, raise that error: it caused any other failure here.
        draft.parent.stat()


def decompress(codec: str, size: int | None, packed: Path, out: Path) -> None:
    import pyarrow

    if codec == "snappy":  # Snappy cannot be decompressed as a stream.
        out.write_bytes(pyarrow.decompress(packed.read_bytes(), size, codec))
        return
    with pyarrow.CompressedInputStream(str(packed), codec) as stream, out.open("wb") as file:
        shutil.copyfileobj(stream, file)


def _find_local(pattern: str) -> list[File]:
    return [local_file(Path(p)) for p in glob.glob(pattern, recursive=True) if os.path.isfile(p)]


def _find_remote(url: str) -> list[File]:
    def attempt() -> list[File]:
        system, path = _system(url)
        if "*" in path:
            found = system.glob(path, detail=True)
        elif system.isfile(path):
            found = {path: system.info(path)}
        else:
            found = system.find(path, detail=True)
        return [
            File(
                system.unstrip_protocol(name),
                info.get("size") or 0,
                str(next((info[mark] for mark in _CHANGE_MARKS if mark in info), "")),
            )
            for name, info in found.items()
            if info["type"] == "file" and not is_litter(name[len(posixpath.dirname(path)) :])
        ]

    # Retry only briefly: at the start of a run, the user wants to hear of a wrong URL soon.
    return _with_retries(url, attempt, RETRY_SECONDS[:2])


def _download(file: File, out: Path) -> None:
    system, path = _system(file.url)
    system.get_file(path, str(out))
    if file.size and out.stat().st_size != file.size:
        raise ConnectionError(f"got {out.stat().st_size} of {file.size} bytes")


def _system(url: str) -> tuple[Any, str]:
    import fsspec

    try:
        system, path = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise UserError(f"Cannot read {url}: {error}.") from None
    return system, path


def _with_retries(
    url: str, attempt: Callable[[], T], waits: tuple[float, ...] = RETRY_SECONDS
) -> T:
    for wait in (*waits, None):
        try:
            return attempt()
        except (UserError, ValueError):  # Retrying cannot fix a damaged file.
            raise
        except Exception as error:  # Each fsspec backend raises its own client's errors.
            if wait is None or isinstance(error, FileNotFoundError | PermissionError):
                raise UserError(
                    f"Cannot read {url} ({type(error).__name__}: {error}). "
                    "Check the address, the credentials and the connection."
                ) from None
            time.sleep(wait)
    raise AssertionError("unreachable")


def before_pattern(path: str) -> tuple[str, str]:
    """Split a local path into its literal folders and the glob or brace pattern below them."""
    slashed = path.replace(os.sep, "/")
    pattern = None if os.path.exists(path) else re.search(r"/[^/]*[*?\[{].*", slashed)
    return (path[: pattern.start()] or "/", pattern[0]) if pattern else (path, "")
