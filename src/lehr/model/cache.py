"""What a model remembers between the steps of generation, for a batch whose rows may differ in length."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

State = dict[str, Any]
"""What one layer remembers: `KeyValues`, or tensors with the rows first. A plug-in keeps what it likes."""


def _with_spare_room(columns: int) -> int:
    """Room that grows with the length makes the cost of copying constant for each token."""
    return columns + 64 + columns // 4


@dataclass
class KeyValues:
    """An attention layer's KV cache: two buffers of [rows, heads, columns, size], with room for the tokens to come.

    All rows end in one column, so a shorter row starts with padding, and a step writes to one place.
    """

    buffers: list[Tensor]
    used: int
    """The columns that have been written."""
    window: int | None
    """The most keys that a query sees. Older ones are forgotten."""

    def extend(self, key: Tensor, value: Tensor) -> list[Tensor]:
        """Add keys and values, and return them behind the earlier ones that are in reach."""
        count = key.shape[2]
        past = self.make_room(count)
        for buffer, new in zip(self.buffers, (key, value), strict=True):
            buffer.narrow(2, self.used, count).copy_(new)
        self.used += count
        return [buffer.narrow(2, self.used - count - past, past + count) for buffer in self.buffers]

    def make_room(self, count: int) -> int:
        """Grow, if so many more columns do not fit. Return the number of earlier ones that are in reach."""
        past = min(self.used, self.window - 1) if self.window else self.used
        if self.used + count > self.buffers[0].shape[2]:
            for index, old in enumerate(self.buffers):
                self.buffers[index] = old.new_empty(*old.shape[:2], _with_spare_room(past + count), old.shape[3])
                self.buffers[index][:, :, :past] = old[:, :, self.used - past : self.used]
            self.used = past
        return past

    @classmethod
    def joined(cls, layers: Sequence["KeyValues"], rows: Sequence["CachedRow"]) -> "KeyValues":
        """Copy a row from each of some layers into a new one."""
        lengths = [layer.used - row.padding for layer, row in zip(layers, rows, strict=True)]
        used = max(lengths)
        buffers = []
        for index, first in enumerate(layers[0].buffers):
            buffer = first.new_empty(len(rows), first.shape[1], _with_spare_room(used), first.shape[3])
            buffer[:, :, : used - min(lengths)] = 0  # Padding is masked, but a weight of 0 times NaN is NaN.
            for target, layer, row, length in zip(buffer, layers, rows, lengths, strict=True):
                target[:, used - length : used] = layer.buffers[index][row.place, :, :length]
            buffers.append(buffer)
        return cls(buffers, used, layers[0].window)


class CachedRow(NamedTuple):
    """A row of a cache, less the `padding` tokens that it read last."""

    cache: "Cache"
    place: int
    padding: int = 0


@dataclass
class Cache:
    """Each layer's state, and how many tokens each row has read."""

    separable: bool
    """Whether its rows can be joined and dropped. They cannot where a plug-in or transformers lays the state out."""
    takes_padding: bool
    """Whether tokens at the end of a row can be taken back. A recurrent layer's memory has absorbed them."""
    states: dict[Any, State] = field(default_factory=lambda: defaultdict(dict))
    lengths: list[int] = field(default_factory=list)
    ragged: bool = False
    """Whether rows of unequal length were joined in it. It then reads one token at a time."""

    def advance(self, rows: int, count: int, device: torch.device) -> tuple[Tensor, Tensor | None]:
        """Count some more tokens for each row. Return their positions, and the columns that each row may attend to.

        Those are [rows or 1, count], and [rows, 1, 1, columns] or else None for all.
        """
        before = self.lengths or [0] * rows
        self.lengths = [length + count for length in before]
        if not self.ragged:
            return torch.arange(before[0], before[0] + count, device=device)[None], None
        assert count == 1
        positions = torch.tensor(before, device=device)[:, None]
        tokens_back = torch.arange(max(before), -1, -1, device=device)
        return positions, (tokens_back <= positions)[:, None, None]

    @classmethod
    def joined(cls, rows: Sequence[CachedRow]) -> "Cache":
        """Copy rows of other caches into a new one. A row may come several times."""
        first = rows[0].cache
        lengths = [row.cache.lengths[row.place] - row.padding for row in rows]
        cache = cls(first.separable, first.takes_padding, lengths=lengths, ragged=len(set(lengths)) > 1)
        for layer, state in first.states.items():
            for name, kept in state.items():
                parts = [row.cache.states[layer][name] for row in rows]
                if isinstance(kept, KeyValues):
                    cache.states[layer][name] = KeyValues.joined(parts, rows)
                else:
                    cache.states[layer][name] = torch.stack(
                        [part[row.place] for part, row in zip(parts, rows, strict=True)]
                    )
        return cache

    def drop(self, row: int) -> None:
        """Forget a row. The last one takes its place, so that no other is copied."""

        def without_row(rows: Any) -> Any:
            if row < len(rows) - 1:
                rows[row] = rows[-1]
            return rows[:-1]

        self.lengths = without_row(self.lengths)
        for state in self.states.values():
            for name, kept in state.items():
                if isinstance(kept, KeyValues):
                    kept.buffers = [without_row(buffer) for buffer in kept.buffers]
                else:
                    state[name] = without_row(kept)
