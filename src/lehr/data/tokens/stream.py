"""The training stream: a closed form of the seed and the position, whatever the number of ranks.

Fixed quotas in each shuffled block of positions choose the source. Each epoch of a source shuffles its shards, then
the windows of a few shards at a time, or of all. So a seek is instant, and only those few need to be on disk.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lehr.data.hashing import permutation, permuted
from lehr.errors import LehrError

BLOCK = 1024
"""Positions that are worked out together. The sources' quotas are set for each such block."""
_WINDOWS_AT_ONCE = 1024
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples spread evenly around a circle, however many there are.


class Tokens(Protocol):
    """One shard's tokens, whether the shard is local or remote."""

    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> NDArray[np.integer]:
        """Return the tokens in a range."""


class Order:
    """The order in which a source serves its items (windows, for text), epoch after epoch.

    With at most `group` shards at hand, an epoch goes in rounds. A round shuffles a slice of each of `group - 1`
    shards together. Then the oldest shard leaves and the next one joins, which there was room and time to fetch.
    With all shards at hand, an epoch is one round.
    """

    def __init__(self, counts: Sequence[int], group: int | None, *key: object) -> None:
        """`counts` gives the number of items in each shard, and `key` seeds the shuffles."""
        self.counts = np.asarray(counts, dtype=np.int64)
        self.size = int(self.counts.sum())
        self.key = key
        self.group = min(group or len(counts), len(counts))
        all_at_hand = self.group == len(counts)
        self.mixed = self.group if all_at_hand else max(1, self.group - 1)
        """How many shards a round shuffles together."""
        self._cached_block = lru_cache(maxsize=2)(self._locate_block)
        self._cached_rounds = lru_cache(maxsize=2)(self._plan_rounds)
        self._cached_at_hand = lru_cache(maxsize=2)(self._shards_at_hand)

    def shards(self, epoch: int) -> NDArray[np.int64]:
        """Return the shards in the order in which they join an epoch."""
        return permutation(len(self.counts), *self.key, "shards", epoch)

    def locate(self, index: int) -> tuple[int, int]:
        """Return the shard, and the item in it, that comes at `index`."""
        epoch, offset = divmod(index, self.size)
        block, place = divmod(offset, BLOCK)
        shards, items = self._cached_block(epoch, block)
        return int(shards[place]), int(items[place])

    def at_hand(self, index: int) -> Sequence[int]:
        """Return the shards that are being read at an index, and then the one to fetch next: `group` at most."""
        epoch, offset = divmod(index, self.size)
        _, round_edges = self._cached_rounds(epoch)
        round_number = int(np.searchsorted(round_edges, offset, side="right")) - 1
        round_start = round_edges[round_number]
        round_length = round_edges[round_number + 1] - round_start
        # In a round's first quarter, another rank may still be reading the shard that would have to make room.
        prefetch = bool(4 * (offset - round_start) >= round_length)
        return self._cached_at_hand(epoch, round_number, prefetch)

    def _shards_at_hand(self, epoch: int, round_number: int, prefetch: bool) -> Sequence[int]:
        shard_order, _ = self._cached_rounds(epoch)
        shards = shard_order[round_number : round_number + self.group].tolist()
        if not prefetch:
            return tuple(shards[: self.mixed])
        if len(shards) < self.group:  # This is the epoch's last round.
            first_of_next_epoch = self.shards(epoch + 1)[: self.mixed].tolist()
            shards += [shard for shard in first_of_next_epoch if shard not in shards]
        return tuple(shards[: self.group])

    def _plan_rounds(self, epoch: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return an epoch's shards in order, and the offsets at which its rounds start, followed by its end."""
        shard_order = self.shards(epoch)
        counts = self.counts[shard_order]
        later_rounds = len(shard_order) - self.mixed
        # Before round r, the first r shards are used up, and the next ones are partly so.
        later_starts = np.cumsum(counts)[:later_rounds]
        if later_rounds:
            for place in range(1, self.mixed):
                slices_served = self.mixed - place
                later_starts += counts[place : place + later_rounds] * slices_served // self.mixed
        return shard_order, np.concatenate([[0], later_starts, [self.size]])

    def _locate_block(self, epoch: int, block: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the shard and the item for each offset in one block of an epoch."""
        shard_order, round_edges = self._cached_rounds(epoch)
        last_round = len(round_edges) - 2
        offsets = np.arange(block * BLOCK, min((block + 1) * BLOCK, self.size))
        round_of_offset = np.searchsorted(round_edges, offsets, side="right") - 1
        shards = np.empty_like(offsets)
        items = np.empty_like(offsets)
        for round_number in np.unique(round_of_offset).tolist():
            members = shard_order[round_number : round_number + self.mixed]
            slice_starts, slice_stops = self._slices(members, round_number == 0, round_number == last_round)

            # The round's slices are laid end to end, and one permutation runs over them all.
            slice_edges = np.concatenate([[0], np.cumsum(slice_stops - slice_starts)])
            in_round = round_of_offset == round_number
            offsets_in_round = offsets[in_round] - round_edges[round_number]
            shuffled = permuted(offsets_in_round, int(slice_edges[-1]), *self.key, epoch, round_number)
            member = np.searchsorted(slice_edges, shuffled, side="right") - 1
            shards[in_round] = members[member]
            items[in_round] = slice_starts[member] + shuffled - slice_edges[member]
        return shards, items

    def _slices(
        self, members: NDArray[np.int64], is_first_round: bool, is_last_round: bool
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return where the items that a round takes from each of its shards start and stop.

        A shard is cut into `mixed` slices. The round's oldest shard serves its last slice, and the newest its first.
        An epoch's first round also takes all before those slices, and its last round all after them.
        """
        counts = self.counts[members]
        slice_numbers = np.arange(self.mixed, 0, -1)
        starts = np.zeros_like(counts) if is_first_round else counts * (slice_numbers - 1) // self.mixed
        stops = counts if is_last_round else counts * slice_numbers // self.mixed
        return starts, stops


class Mixture:
    """The data mixture: which source serves each position of a run. The source's `Order` then picks the item."""

    def __init__(self, weights: Mapping[str, float], seed: int) -> None:
        self.names = sorted(weights)
        self.weights = [Fraction(str(weights[name])) for name in self.names]  # Exact, however long the run.
        self.seed = seed
        self._cached_block = lru_cache(maxsize=2)(self._shuffled_block)

    def pick(self, position: int) -> tuple[str, int]:
        """Return the source at a position, and how many items that source has served before."""
        block, place = divmod(position, BLOCK)
        sources, served = self._cached_block(block)
        return self.names[sources[place]], served[place]

    def served(self, position: int) -> dict[str, int]:
        """Return how many items each source serves before a position."""
        block, place = divmod(position, BLOCK)
        sources, _ = self._cached_block(block)
        earlier_in_block = sources[:place]
        before_block = self._served_before(block)
        return {name: before_block[source] + earlier_in_block.count(source) for source, name in enumerate(self.names)}

    def _served_before(self, block: int) -> list[int]:
        """Return how many items each source serves before a block."""
        # Each source takes its share of what the earlier ones left. The counts then never fall from one block to
        # the next, and a weight far below 1 / BLOCK still gets its due.
        positions_left = block * BLOCK
        weight_left = sum(self.weights)
        counts = []
        for weight in self.weights:
            count = int(positions_left * weight / weight_left)
            counts.append(count)
            positions_left -= count
            weight_left -= weight
        return counts

    def _shuffled_block(self, block: int) -> tuple[list[int], list[int]]:
        """Return the source at each position of a block, and how many items that source has served before."""
        counts = self._served_before(block)
        quotas = [after - before for before, after in zip(counts, self._served_before(block + 1), strict=True)]
        unshuffled = np.repeat(np.arange(len(quotas)), quotas)
        sources = unshuffled[permutation(BLOCK, self.seed, "sources", block)].tolist()
        served = []
        for source in sources:
            served.append(counts[source])
            counts[source] += 1
        return sources, served


class Windows:
    """A source of text as the training loader reads it: shuffled windows of `context + 1` tokens.

    Neighbouring windows overlap by one token, which is the last target of one and the first input of the next.
    """

    def __init__(
        self,
        name: str,
        shards: Sequence[Tokens],
        context: int,
        seed: int,
        group: int | None,
        expect: Callable[[Sequence[int]], None] | None = None,
        shift: bool = False,
    ) -> None:
        """`expect` is told before each read which shards should be at hand. `shift` moves the windows in each epoch."""
        self.shift = shift
        self.shards = shards
        self.context = context
        self.expect = expect
        windows_per_shard = [(len(shard) + context - 1) // context for shard in shards]
        self.order = Order(windows_per_shard, group, seed, name)
        if self.order.size == 0:
            raise LehrError(f"sources.{name} has no tokens to train on.")

    def __len__(self) -> int:
        return self.order.size

    def __getitem__(self, index: int) -> NDArray[np.int64]:
        """Return the window at an index, which may lie in any epoch."""
        if self.expect:
            self.expect(self.order.at_hand(index))
        shard_number, window_number = self.order.locate(index)
        shard = self.shards[shard_number]
        start = (window_number * self.context + self._offset(index // len(self))) % len(shard)
        tokens = np.empty(self.context + 1, dtype=np.int64)
        filled = 0
        while filled < len(tokens):
            missing = len(tokens) - filled
            chunk = shard.read(start, min(len(shard), start + missing))
            tokens[filled : filled + len(chunk)] = chunk
            filled += len(chunk)
            start = 0  # A shard's last window wraps round to the shard's start.
        return tokens

    def _offset(self, epoch: int) -> int:
        """Return how far an epoch's windows lie from the first epoch's."""
        if not self.shift:
            return 0
        return int(epoch * _GOLDEN_RATIO * self.context) % self.context


def _first_windows(sources: Mapping[str, Windows], mixture: Mixture, tokens: int) -> Iterator[NDArray[np.int64]]:
    """Yield stacks of the windows among the stream's first `tokens`, each window once.

    They do not depend on a run's length or batch, so runs that differ in those alone count the same.
    """
    context = next(iter(sources.values())).context
    positions = min(max(1, tokens // context), sum(map(len, sources.values())))
    for start in range(0, positions, _WINDOWS_AT_ONCE):
        picks = map(mixture.pick, range(start, min(positions, start + _WINDOWS_AT_ONCE)))
        windows = [sources[name][index] for name, index in picks if index < len(sources[name])]
        if windows:
            yield np.stack(windows)


def count_tokens(sources: Mapping[str, Windows], mixture: Mixture, vocab_size: int, tokens: int) -> NDArray[np.int64]:
    """Return each token's count in the stream's first `tokens`."""
    counts = np.zeros(vocab_size, dtype=np.int64)
    for windows in _first_windows(sources, mixture, tokens):
        counts += np.bincount(windows[:, 1:].ravel(), minlength=vocab_size)
    return counts


def count_bigrams(
    sources: Mapping[str, Windows], mixture: Mixture, vocab_size: int, tokens: int
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Return the first token, the second token and the count of each pair in the stream's first `tokens`, in order."""
    pairs = [(each[:, :-1] * vocab_size + each[:, 1:]).ravel() for each in _first_windows(sources, mixture, tokens)]
    distinct, counts = np.unique(np.concatenate(pairs), return_counts=True)
    return distinct // vocab_size, distinct % vocab_size, counts
