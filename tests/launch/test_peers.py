"""What launchers say to each other, with a thread for each."""

import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import put
from hypothesis import given
from hypothesis import strategies as st

from latentloom import UserError
from latentloom.launch import failures, rendezvous
from latentloom.launch.cluster import Cluster, free_port
from latentloom.launch.peers import Peers
from latentloom.system.stopping import Stopped


def on_three(act):
    port = free_port()

    def launcher(index):
        with Peers.connect(Cluster(launchers=3, index=index, port=port)) as peers:
            return act(peers)

    with ThreadPoolExecutor(3) as pool:
        return [pool.submit(launcher, index) for index in range(3)]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_an_alarm_reaches_everyone_and_lasts_until_the_next_exchange():
    def act(peers):
        if peers.index != 2:
            wait_until(peers.is_alarmed)
        peers.raise_alarm()  # The first passes it on.
        heard = peers.exchange(peers.index)
        return heard, peers.exchange(peers.is_alarmed())

    assert [x.result() for x in on_three(act)] == [([0, 1, 2], [False] * 3)] * 3


def test_a_mistake_reaches_everyone():
    def act(peers):
        if peers.index == 2:
            raise UserError("No data.")
        peers.exchange()

    messages = [str(x.exception()) for x in on_three(act)]
    assert messages == ["On machine 2: No data.", "On machine 2: No data.", "No data."]


def test_files_are_copied_only_to_those_that_lack_them(tmp_path):
    content = {"large": os.urandom(3_000_001), "empty": b""}
    source = put(tmp_path / "source", content)
    put(tmp_path / "stale", {"large": bytes(3_000_001), "empty": b""})

    def act(peers):
        files = sorted(source.iterdir()) if peers.index == 0 else []
        seen = tmp_path / "stale" if peers.index == 2 else source
        return peers.copy(files, tmp_path / f"copy{peers.index}", seen)

    assert [x.result() for x in on_three(act)] == [source, source, tmp_path / "copy2"]
    assert {file.name: file.read_bytes() for file in tmp_path.glob("copy*/*")} == content


def test_a_stranger_on_the_port_is_passed_over():
    def scan():
        def connects():
            with socket.socket() as foreign_file:
                return not foreign_file.connect_ex(("127.0.0.1", port)) and foreign_file.send(
                    b"GET /"
                )

        wait_until(connects)
        with Peers.connect(Cluster(launchers=2, index=1, port=port)) as peers:
            peers.exchange("second")

    port = free_port()
    with ThreadPoolExecutor() as pool:
        pool.submit(scan)
        with Peers.connect(Cluster(launchers=2, port=port)) as peers:
            assert peers.exchange("first") == ["first", "second"]


@pytest.mark.parametrize(
    ("index", "cause"), [(0, r"\[1\] have not joined"), (1, "No launcher answers")]
)
def test_nobody_waits_for_ever(monkeypatch, index, cause):
    monkeypatch.setattr(rendezvous, "PATIENCE_SECONDS", 0.1)
    with pytest.raises(UserError, match=cause):
        rendezvous.connect(Cluster(launchers=2, index=index, port=free_port()))


BY_BLAME = [
    Stopped(15),
    UserError("No data."),
    failures.ChildOutOfMemory("rank1 failed", " CUDA out of memory", had_trained=False),
    failures.ChildKilled("rank2 was ended", had_trained=True),
    failures.ChildFailed("rank0 failed", " Connection reset"),
]


@given(st.lists(st.sampled_from(BY_BLAME), min_size=1))
def test_the_cause_is_told_from_its_effects(together):
    found, cause = (
        failures.likeliest_cause(map(failures.as_record, together)),
        min(together, key=BY_BLAME.index),
    )
    assert (type(found), str(found), vars(found)) == (type(cause), str(cause), vars(cause))


@pytest.mark.parametrize(
    ("variables", "flags", "cause"),
    [
        (dict(NODE="2", NODE_RANK="2"), [], "NODE_RANK (2) must be below NODE (2)"),
        (dict(RANK="0", WORLD_SIZE="2", MASTER_ADDR=""), [], "need MASTER_ADDR"),
        (dict(RANK="0", WORLD_SIZE="2"), ["--nproc=2"], "Leave --nproc out"),
    ],
)
def test_a_mistake_in_the_variables_is_named(refusal, monkeypatch, variables, flags, cause):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cause in refusal("train", "lora", "--demo", *flags)
