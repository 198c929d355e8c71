"""The training stream: a closed form of the seed and the position, whatever the number of ranks.

Fixed quotas in each shuffled block of positions choose the source. Each epoch of a source shuffles its shards, then
the windows within each group of shards. So a seek is instant, and only one group needs to be on disk.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from lehr.data.shuffle import permutation, permuted
from lehr.errors import LehrError

BLOCK = 1024


class Tokens(Protocol):
    """One shard's tokens."""

    def __len__(self) -> int: ...

    def read(self, start: int, stop: int) -> NDArray[np.integer]:
        """The tokens in a range."""


class Order:
    """The order in which a source serves its items (windows, for text), epoch after epoch."""

    def __init__(self, counts: Sequence[int], group: int | None, *key: object) -> None:
        self.counts = np.asarray(counts, dtype=np.int64)
        self.size = int(self.counts.sum())
        self.group, self.key = group or len(counts), key
        self._located = lru_cache(maxsize=2)(self._locate_block)

    def shards(self, epoch: int) -> NDArray[np.int64]:
        """The shards in the order of an epoch. Each run of `group` of them is read together."""
        return permutation(len(self.counts), *self.key, "shards", epoch)

    def locate(self, index: int) -> tuple[int, int]:
        """The shard, and the item in it, that comes at `index`."""
        epoch, offset = divmod(index, self.size)
        shards, items = self._located(epoch, offset // BLOCK)
        return int(shards[offset % BLOCK]), int(items[offset % BLOCK])

    def _locate_block(self, epoch: int, block: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        order = self.shards(epoch)
        starts = np.concatenate([[0], np.cumsum(self.counts[order])])
        edges = np.append(starts[: -1 : self.group], self.size)
        offsets = np.arange(block * BLOCK, min((block + 1) * BLOCK, self.size))
        groups = np.searchsorted(edges, offsets, side="right") - 1
        for group in np.unique(groups).tolist():
            inside, first, size = groups == group, edges[group], int(edges[group + 1] - edges[group])
            offsets[inside] = first + permuted(offsets[inside] - first, size, *self.key, epoch, group)
        places = np.searchsorted(starts, offsets, side="right") - 1
        return order[places], offsets - starts[places]


class Mixture:
    """Which source serves each position."""

    def __init__(self, weights: Mapping[str, float], seed: int) -> None:
        self.names = sorted(weights)
        self.weights = [Fraction(str(weights[name])) for name in self.names]
        self.seed = seed
        self._block = lru_cache(maxsize=2)(self._shuffled_block)

    def pick(self, position: int) -> tuple[str, int]:
        """The source at a position, and how many items it has served before."""
        sources, served = self._block(position // BLOCK)
        return self.names[sources[position % BLOCK]], served[position % BLOCK]

    def served(self, position: int) -> dict[str, int]:
        """How many items each source serves before a position."""
        block, offset = divmod(position, BLOCK)
        sources = self._block(block)[0][:offset]
        return {n: q + sources.count(i) for i, (n, q) in enumerate(zip(self.names, self._quotas(block), strict=True))}

    def _quotas(self, blocks: int) -> list[int]:
        # Each source takes its share of what the earlier ones left. The counts then never fall from one block to
        # the next, and a weight far below 1 / BLOCK still gets its due.
        left, weight_left, counts = blocks * BLOCK, sum(self.weights), []
        for weight in self.weights:
            counts.append(int(left * weight / weight_left))
            left, weight_left = left - counts[-1], weight_left - weight
        return counts

    def _shuffled_block(self, block: int) -> tuple[list[int], list[int]]:
        counts = self._quotas(block)
        quotas = [after - before for before, after in zip(counts, self._quotas(block + 1), strict=True)]
        sources = np.repeat(np.arange(len(quotas)), quotas)[permutation(BLOCK, self.seed, "sources", block)].tolist()
        served = []
        for source in sources:
            served.append(counts[source])
            counts[source] += 1
        return sources, served


class Windows:
    """A source of text as windows of `context + 1` tokens that overlap by one."""

    def __init__(self, name: str, shards: Sequence[Tokens], context: int, seed: int, group: int | None) -> None:
        self.shards, self.context = shards, context
        self.order = Order([-(-len(shard) // context) for shard in shards], group, seed, name)
        if self.order.size == 0:
            raise LehrError(f"sources.{name} has no tokens to train on.")

    def __len__(self) -> int:
        return self.order.size

    def __getitem__(self, index: int) -> NDArray[np.int64]:
        """The window at an index, which may lie in any epoch. A shard's last window wraps round to its start."""
        number, window = self.order.locate(index)
        shard, start = self.shards[number], window * self.context
        tokens = np.empty(self.context + 1, dtype=np.int64)
        filled = 0
        while filled < len(tokens):
            part = shard.read(start, min(len(shard), start + len(tokens) - filled))
            tokens[filled : filled + len(part)] = part
            filled, start = filled + len(part), 0
        return tokens
