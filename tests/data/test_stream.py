import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lehr.data import hashing
from lehr.data.hashing import permutation
from lehr.data.tokens import stream
from lehr.data.tokens.stream import Mixture, Order, Windows

COUNTS = st.lists(st.integers(0, 40), min_size=1, max_size=9).filter(sum)


class Listed:
    def __init__(self, tokens):
        self.tokens = np.asarray(tokens)

    def __len__(self):
        return len(self.tokens)

    def read(self, start, stop):
        return self.tokens[start:stop]


@given(st.integers(1, 3000), st.integers())
def test_a_permutation_is_one(size, key):
    assert sorted(permutation(size, key)) == list(range(size))


@given(COUNTS, st.none() | st.integers(1, 10), st.integers(0, 3))
def test_an_epoch_serves_every_item_once_from_the_shards_at_hand(counts, group, epoch):
    order = Order(counts, group, 0, "a")
    indices = range(epoch * order.size, (epoch + 1) * order.size)
    assert sorted(map(order.locate, indices)) == [(s, item) for s, count in enumerate(counts) for item in range(count)]
    for index in indices:
        assert order.locate(index)[0] in order.at_hand(index)
        assert len(order.at_hand(index)) <= (group or len(counts))


@pytest.mark.parametrize("group", [2, 3, 5])
def test_each_shard_is_at_hand_once_an_epoch_and_before_it_is_read(group):
    order, arrived, first_read = Order([200] * 12, group, 0), {}, {}
    for index in range(order.size * 3 // 4):
        for shard in order.at_hand(index):
            assert index == 0 or shard not in arrived or shard in order.at_hand(index - 1)
            arrived.setdefault(shard, index)
        first_read.setdefault(order.locate(index)[0], index)
    assert all(arrived[shard] == 0 or index - arrived[shard] >= 100 for shard, index in first_read.items())


@pytest.mark.parametrize("group", [None, 3])
def test_early_windows_come_from_more_than_one_file(group):
    windows = Windows("a", [Listed([letter] * 8000) for letter in range(4)], 8, 0, group)
    assert len({int(windows[index][0]) for index in range(24)}) == (2 if group else 4)


def test_an_epoch_predicts_every_token_and_the_next_is_another_order():
    windows = Windows("a", [Listed(range(64)), Listed(range(64, 160))], 8, 0, None)
    first, second = ([windows[epoch * 20 + index].tolist() for index in range(20)] for epoch in (0, 1))
    assert sorted(token for window in first for token in window[1:]) == list(range(160))
    assert first != second
    assert sorted(first) == sorted(second)


def test_the_mixture_matches_a_count_from_the_start():
    weights, served = {"a": 0.7, "b": 0.2995, "c": 0.0005}, Counter()
    mixture = Mixture(weights, 3)
    for position in range(10_240):
        if position % 997 == 0:
            assert Mixture(weights, 3).served(position) == {name: served[name] for name in weights}
        name, index = mixture.pick(position)
        assert index == served[name]
        served[name] += 1
    assert all(abs(served[name] - 10_240 * weight) <= 1 for name, weight in weights.items())


@pytest.mark.parametrize("group", [None, 3, 1000])
def test_a_seek_to_a_trillion_tokens_does_a_bounded_amount_of_work(monkeypatch, group):
    permuted, real = [], hashing.permuted
    for module in (hashing, stream):
        monkeypatch.setattr(module, "permuted", lambda some, *rest: permuted.append(len(some)) or real(some, *rest))
    tracemalloc.start()
    mixture, position = Mixture({"web": 0.9, "code": 0.1}, 0), 10**12 // 1024
    name, index = mixture.pick(position)
    shard, window = Order([10**8 // 1024] * 10_000, group, 0, name).locate(index)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(permuted) <= 10_000 + 2 * stream.BLOCK
    assert peak < 5_000_000
    assert 0 <= shard < 10_000 and 0 <= window < 10**8 // 1024
    assert mixture.served(position)["web"] == pytest.approx(0.9 * position, abs=stream.BLOCK)
