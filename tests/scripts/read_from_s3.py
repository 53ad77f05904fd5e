"""Shards on rclone's S3 server. test_shards.py runs this where there is only a loopback."""

import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import suppress

import numpy as np
import pytest
from harness import SHARDS, batches_of, captions_of, corpus_of, job_for, numbered_tar, put

from latentloom import UserError
from latentloom.data.prefetch import load_steps
from latentloom.system.cache_store import Store

assert [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))] == []
PORT = 9000
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL=f"http://127.0.0.1:{PORT}",
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test-secret",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_MAX_ATTEMPTS="1",
    NO_PROXY="127.0.0.1",
    no_proxy="127.0.0.1",
)
SHARD_BYTES = len(numbered_tar(range(4)))


class Server:
    def __init__(self, folder):
        self.folder = folder

    def start(self):
        flags = ["--addr", f"127.0.0.1:{PORT}", "--auth-key", "test,test-secret", "--config", ""]
        self.process = subprocess.Popen([os.environ["RCLONE"], "serve", "s3", self.folder, *flags])
        while self.process.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", PORT)):
                return
            time.sleep(0.05)

    def stop(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("s3"))
    bucket = shutil.copytree(SHARDS, server.folder / "bucket")
    for n in range(20):
        shard = {f"{n:02}.tar": numbered_tar(range(4 * n, 4 * n + 4))}
        put(bucket / "many", shard | {f"{n:02}_stats.json": '{"successes": 4}'})
    server.start()
    yield server
    server.stop()


def test_every_format_reads_as_it_does_from_disk(server, cache):
    for name in (
        "mds",
        "mds_zstd_pil",
        "webdataset",
        "webdataset/{00000..00001}.tar.gz",
        "parquet",
    ):
        remote, local = corpus_of(f"s3://bucket/{name}"), corpus_of(SHARDS / name)
        assert captions_of(remote) == captions_of(local)
        assert remote.fingerprint() == local.fingerprint()


def test_an_epoch_streams_through_a_small_cache(server, cache, monkeypatch):
    cap = 6.5 * SHARD_BYTES
    keys = ("dataloader.train.shuffle_shards=3", f"dataloader.train.shard_cache_gb={cap / 1e9}")
    remote, local = (
        job_for(
            "text_to_image",
            *keys,
            "dataloader.train.num_workers=1",
            model="@demo",
            data=data,
            size=8,
        )
        for data in ("s3://bucket/many", server.folder / "bucket/many")
    )
    assert len(Store("shards").entries()) == 1  # Counting downloaded none; one was tried out.
    added, add = [], Store.add
    monkeypatch.setattr(Store, "add", lambda s, *a: added.append(s.folder.name) or add(s, *a))
    steps, expected = [range(n, n + 1) for n in range(80)], batches_of(local)
    for step, loaded in enumerate(load_steps(batches_of(remote), remote.corpus, steps)):
        np.testing.assert_array_equal(
            loaded.rows[0].conditions["text"], expected.at([step]).conditions["text"][0]
        )
    assert sum(entry.size for entry in Store("shards").entries()) <= cap
    assert 19 <= added.count("shards") <= 20 + 3  # each once, and a look into the next epoch


def test_a_download_outlasts_an_outage(server, cache, monkeypatch):
    import s3fs

    monkeypatch.setattr(s3fs.S3FileSystem, "retries", 1)  # so that the retries are ours
    source = corpus_of("s3://bucket/many").subsets[0].images.source
    server.stop()
    threading.Timer(2, server.start).start()
    assert source.read(79).captions == ("79",)


def test_mistakes(server):
    with pytest.raises(UserError, match="not a folder, a shard or a pattern"):
        corpus_of("s3://bucket/absent")
    with pytest.raises(UserError, match=r"Raise dataloader\.train\.shard_cache_gb"):
        corpus_of("s3://bucket/many", loader=dict(shard_cache_gb=1e-6))
