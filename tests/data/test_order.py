"""Seeded properties of the order of samples, and of buckets."""

import itertools
import math
from collections import Counter
from fractions import Fraction
from unittest import mock

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from latentloom.data import order as module
from latentloom.data.buckets import choose_shapes, nearest
from latentloom.data.order import Order, Shuffle, positions

seeds, counts = st.integers(0, 2**40), st.lists(st.integers(1, 25), min_size=1, max_size=4)
# Short rounds stand in for datasets of millions.
rounds = st.sampled_from([3, module.ROUND]).map(lambda n: mock.patch.object(module, "ROUND", n))


def flat(count, seed):
    return Shuffle([range(count)], 1, seed)


@given(counts, st.integers(1, 5), st.integers(1, 4), seeds, rounds)
def test_each_epoch_shows_each_sample_once_on_any_ranks(sizes, ranks, micro, seed, short_rounds):
    batch, samples = ranks * micro, sum(sizes)
    with short_rounds:
        order = Order([[flat(n, seed) for n in sizes]], list(map(Fraction, sizes)), batch, seed)
    shares = [positions(u, batch, rank, ranks) for u in range(samples) for rank in range(ranks)]
    assert {len(share) for share in shares} == {micro}
    seen = Counter((p // samples, *order.at(p)) for share in shares for p in share)
    everything = [(0, dataset, index) for dataset, n in enumerate(sizes) for index in range(n)]
    assert seen == Counter((epoch, *sample) for epoch in range(batch) for sample in everything)


@given(counts, st.integers(1, 12), seeds, rounds)
def test_a_bucket_s_last_batch_is_filled_from_its_next_epoch(sizes, batch, seed, short_rounds):
    """So nothing is dropped, and no sample comes again before all of its bucket have come."""
    with short_rounds:
        order = Order([[flat(n, seed)] for n in sizes], [Fraction(sum(sizes))], batch, seed)
    for epochs in (1, 2, 5):
        drawn = [[] for _ in sizes]
        for step in range(sum(math.ceil(epochs * n / batch) for n in sizes)):
            samples = [order.at(position) for position in positions(step, batch, 0, 1)]
            (bucket,) = {bucket for bucket, _, _ in samples}
            drawn[bucket] += [index for _, _, index in samples]
        for n, indices in zip(sizes, drawn, strict=True):
            assert epochs * n <= len(indices) < epochs * n + batch
            for start in range(0, epochs * n, n):
                assert sorted(indices[start : start + n]) == list(range(n))


@given(st.lists(st.integers(0, 9), min_size=1, max_size=12), st.integers(1, 5), seeds)
def test_shards_are_shuffled_a_window_at_a_time(sizes, window, seed):
    starts = [0, *itertools.accumulate([1, *sizes])]
    shuffle = Shuffle(list(itertools.starmap(range, itertools.pairwise(starts))), window, seed)
    for epoch in range(2):
        indices = [shuffle.at(epoch * starts[-1] + offset) for offset in range(starts[-1])]
        assert sorted(indices) == list(range(starts[-1]))
        shards = np.searchsorted(starts, indices, "right").tolist()
        assert all(len({*shards[: i + 1]} & {*shards[i:]}) <= window for i in range(len(shards)))


def test_epochs_differ_and_a_billion_samples_need_no_list():
    huge = Shuffle([range(n, n + 10**4) for n in range(0, 10**9, 10**4)], 8, seed=0)
    first, second = ([huge.at(e * 10**9 + offset) for offset in range(200)] for e in range(2))
    assert len({index // 10**4 for index in first}) == 8 and not set(first) & set(second)


sides = st.integers(16, 5000)


@given(
    st.lists(st.tuples(sides, sides), min_size=1, max_size=40),
    st.sampled_from([32, 64, 256, 512, 520, 768, 1024]),
    st.integers(1, 9),
)
def test_buckets_are_few_used_and_no_larger_than_the_square(sizes, side, most):
    shapes = choose_shapes(np.array(sizes), side, most)
    chosen = nearest(np.array(sizes), shapes)
    assert len(shapes) <= most and set(chosen) == set(range(len(shapes)))
    for width, height in shapes:
        assert width % 8 == height % 8 == 0 and 0.7 * side**2 < width * height <= side**2
    for (width, height), bucket in zip(sizes, chosen, strict=True):
        crops = [abs(math.log(width / height * h / w)) for w, h in shapes]
        assert crops[bucket] < min(crops) + 1e-6


def test_buckets_follow_the_data():
    sizes = np.array([(4032, 3024)] * 9 + [(1080, 1920)] * 4 + [(1000, 1000)])
    assert choose_shapes(sizes, 512, 2) == [(384, 640), (576, 448)]
