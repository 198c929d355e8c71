"""Decoding steps as a CUDA graph, which is several times as quick as launching their kernels one by one.

Its shapes are fixed, so it attends to the whole room of the cache under a mask.
"""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from lehr.model.cache import Cache, KeyValues
from lehr.model.devices import varying_shapes
from lehr.model.kernels.cuda_graphs import Recorder, Replay, noting_host_waits
from lehr.model.language_model import LanguageModel

_FEWEST_STEPS = 256  # That a graph has room for, if so many may come. Recording it takes the time of about 20 replays.
_recorder = Recorder()


def can_record(model: LanguageModel) -> bool:
    """Whether this thread may use a graph. All graphs share their memory, so only the main one does."""
    return threading.current_thread() is threading.main_thread() and model.is_recordable


class DecodingGraph:
    """Reads one more token into each row of a cache, for a number of steps. Meanwhile no row may be dropped."""

    def __init__(self, model: LanguageModel, cache: Cache, most_steps: int) -> None:
        self.model, self.cache = model, cache
        self.layers: list[KeyValues] = [state["cached"] for state in cache.states.values()]
        used = self.layers[0].used
        self.steps_left = min(most_steps, max(_FEWEST_STEPS, used // 2))
        # The attention kernel would pad any other mask, in each layer.
        self.columns = used + self.steps_left + -(used + self.steps_left) % 16
        for layer in self.layers:
            layer.make_room(self.columns - used)
            for buffer in layer.buffers:
                buffer[:, :, used : self.columns] = 0  # They are masked, but a weight of 0 times NaN is NaN.
        self.inputs = torch.empty(3, len(cache.lengths), dtype=torch.long, device=model.device)
        """Each row's token, its position, and the column of the cache that it goes into."""
        self.is_new = True
        self.replay: Replay | None = None

    def read(self, tokens: Sequence[int]) -> Tensor:
        """Return the logits after a token for each row. The next call overwrites them."""
        lengths = self.cache.lengths
        # A row that has ended goes on, and must not pass the end of a table of positions.
        positions = [min(length, self.model.context - 1) for length in lengths]
        self.inputs.copy_(torch.tensor([tokens, positions, [self.layers[0].used] * len(tokens)]))
        self.cache.lengths = [length + 1 for length in lengths]
        for layer in self.layers:
            layer.used += 1
        self.steps_left -= 1
        if not self.is_new:
            return self.replay() if self.replay else self._step()
        self.is_new = False
        with noting_host_waits(self.inputs.device) as waits:
            logits = self._step()
        if not waits:  # Routing, for one, reads each expert's load.
            with suppress(torch.OutOfMemoryError):
                self.replay = _recorder.record(self._step, self.inputs.device)
        return logits

    def _step(self) -> Tensor:
        tokens, positions, column = self.inputs[:, :, None]  # Each is [rows, 1].
        tokens_back = column - torch.arange(self.columns, device=column.device)
        mask = (tokens_back >= 0) & (tokens_back <= positions)
        fixed = _FixedCache(positions, mask[:, None, None])
        for name, layer in zip(self.cache.states, self.layers, strict=True):
            buffers = [buffer[:, :, : self.columns] for buffer in layer.buffers]
            fixed.states[name]["cached"] = _FixedKeyValues(buffers, column[0])
        with varying_shapes():
            return self.model.decode(tokens, fixed)


class _FixedCache(Cache):
    """A cache for one step, whose positions and mask are given."""

    def __init__(self, positions: Tensor, mask: Tensor) -> None:
        super().__init__(separable=True, takes_padding=True)
        self.positions, self.mask = positions, mask

    def advance(self, rows: int, count: int, device: torch.device) -> tuple[Tensor, Tensor]:
        return self.positions, self.mask


@dataclass
class _FixedKeyValues:
    """Like `KeyValues`, but it writes to a column that only the device knows, and returns all columns."""

    buffers: list[Tensor]
    column: Tensor

    def extend(self, key: Tensor, value: Tensor) -> list[Tensor]:
        return [buffer.index_copy_(2, self.column, new) for buffer, new in zip(self.buffers, (key, value), strict=True)]
