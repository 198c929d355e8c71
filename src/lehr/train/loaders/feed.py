"""Where batches come from: the `Feed` protocol, the feeds for pretraining on text, and reading a feed ahead.

A feed is a function of the step alone, or of the step and the weights. So a resume needs no state from it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from functools import lru_cache
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lehr.data.tokens.stream import Mixture, Windows
from lehr.model.language_model import Batch, LanguageModel
from lehr.params.optimizer import LearningRateCurve
from lehr.params.training import SampledSoftmax

COUNTED_TOKENS = 1_000_000
"""The tokens from which a `SampledFeed`'s frequencies are taken."""
_SAMPLING_POWER = 0.5  # Other tokens are drawn by their frequency to this power.
_PAD_TO = 64  # Products of few shapes are faster, as oneDNN and cuBLAS plan each shape anew.
_MOST_OF_VOCABULARY = 0.75  # Sampling more than this share saves less than it costs.


class Feed(Protocol):
    """A data loader. An item is one sequence or one example, named by a number.

    In each step, every rank asks for the `items`, takes its share of them, and runs the `batches` of that share.
    """

    length: int
    """The most tokens in an item."""
    uneven: bool
    """Whether items differ in size. An item that does not fit in memory on its own is then skipped."""
    shape_steps: tuple[int, ...]
    """The steps at which a new shape of batch begins. It is empty if shapes vary too much to compile for each."""

    def items(self, step: int) -> Sequence[int]:
        """Return the global batch of a step. It is the same on every rank."""

    def weight(self, items: Sequence[int]) -> float:
        """Count the positions of these items that carry loss."""

    def batches(self, items: Sequence[int], micro_batch: int) -> Iterable[Batch]:
        """Yield the micro-batches that cover these items, each of at most `micro_batch` rows."""

    def tokens(self, steps: int) -> int:
        """Count the tokens in the first `steps` steps."""

    def progress(self, steps: int) -> dict[str, Any]:
        """Return what the log should say of the data after `steps` steps."""


class OnPolicyFeed(ABC):
    """A second base class for a feed that makes its batches from the model as it then is, such as from its replies."""

    steps: int
    """Those of the whole schedule."""

    @abstractmethod
    def sample(self, model: LanguageModel, step: int) -> dict[str, float]:
        """Make what `weight` and `batches` give for a step's items. Every rank calls this, after the last update.

        The model is ready to be scored, and torch's generators are seeded by the step. A resume is exact as long as
        nothing is kept from earlier steps. So `tokens` cannot count what was sampled.

        It returns figures for the log. A `no_signal` of 1 says that the step has nothing to learn from.
        """

    def why_no_signal(self) -> str:
        """Return the error of a run whose first steps all had no signal."""
        return "there is nothing to learn from."


class MixtureFeed:
    """The feed for pretraining: windows of text from a weighted mixture of sources.

    An item is a position in the stream, which the mixture maps to a source and to one of its windows.
    """

    uneven = False
    shape_steps: tuple[int, ...] = (0,)

    def __init__(self, sources: Mapping[str, Windows], mixture: Mixture, sequences: int, context: int) -> None:
        self.sources = sources
        self.mixture = mixture
        self.sequences = sequences
        """The sequences in a global batch."""
        self.length = context

    def items(self, step: int) -> Sequence[int]:
        """Return the positions in the stream that a step covers."""
        return range(step * self.sequences, (step + 1) * self.sequences)

    def weight(self, items: Sequence[int]) -> float:
        """Count all tokens, as every one carries loss."""
        return len(items) * self.length

    def batches(self, items: Sequence[int], micro_batch: int) -> Iterable[Batch]:
        """Yield the windows at these positions. The targets are the inputs, one token further on."""
        for start in range(0, len(items), micro_batch):
            picks = map(self.mixture.pick, items[start : start + micro_batch])
            rows = [self.sources[name][index] for name, index in picks]
            windows = torch.from_numpy(np.stack(rows))  # [rows, context + 1]
            yield Batch(windows[:, :-1].contiguous(), windows[:, 1:].contiguous())

    def tokens(self, steps: int) -> int:
        """Count the tokens in the first `steps` steps."""
        return steps * self.sequences * self.length

    def progress(self, steps: int) -> dict[str, Any]:
        """Return each source's share of the sequences so far, and its epochs."""
        total = steps * self.sequences
        served = self.mixture.served(total)
        return {
            "mixture": {name: round(count / total, 6) for name, count in served.items()},
            "epochs": {name: round(count / len(self.sources[name]), 6) for name, count in served.items()},
        }


class ShortFirstFeed(MixtureFeed):
    """Sequence length warm-up: the same tokens, with the first `steps` steps cut into rows of `short` tokens.

    Where a window has k pieces, a round of k steps shares its windows, and each step takes one piece of every window.
    So a batch draws on k times as many places in the text.
    """

    def __init__(self, feed: MixtureFeed, short: int, steps: int) -> None:
        super().__init__(feed.sources, feed.mixture, feed.sequences, feed.length)
        self.short = short
        self.pieces = feed.length // short
        self.until = steps - steps % self.pieces
        """The first step with whole windows. Only whole rounds are short, so that no piece is left out."""
        self.shape_steps = (0, self.until)
        # A sampled softmax reads the whole batch beside a rank's share of it.
        self._cached_round = lru_cache(maxsize=2)(self._read_round)

    def batches(self, items: Sequence[int], micro_batch: int) -> Iterable[Batch]:
        """Yield micro-batches that have as many tokens as they would have in whole windows."""
        if not items:
            return
        step = items[0] // self.sequences
        if step >= self.until:
            yield from super().batches(items, micro_batch)
            return

        piece = step % self.pieces
        round_start = (step - piece) * self.sequences  # The position of the round's first window.
        windows: list[int] = []
        for item in items:
            place_in_batch = item % self.sequences
            first_window = round_start + place_in_batch * self.pieces
            windows.extend(range(first_window, first_window + self.pieces))
        columns = slice(piece * self.short, (piece + 1) * self.short)
        for batch in self._cached_round(tuple(windows), micro_batch * self.pieces):
            yield Batch(batch.inputs[:, columns].contiguous(), batch.targets[:, columns].contiguous())

    def _read_round(self, windows: Sequence[int], micro_batch: int) -> list[Batch]:
        return list(super().batches(windows, micro_batch))


class SampledFeed(MixtureFeed):
    """Sampled softmax (Jean et al. 2015): wraps a feed of text, and gives each batch its step's candidate tokens.

    In a small model the head is over half of all arithmetic. A step here scores the tokens that its own batch has as
    targets, and a sample of the others. Each logit is lowered by the logarithm of its token's chance of being among
    those, so the model still learns the full softmax's probabilities.

    The candidates follow from the step and its whole batch alone, so every rank, micro-batch and resume gets the same.
    """

    def __init__(
        self,
        feed: MixtureFeed,
        settings: SampledSoftmax,
        counts: NDArray[np.int64],
        curve: LearningRateCurve,
        seed: int,
    ) -> None:
        """`counts` has each token's count in the training text."""
        super().__init__(feed.sources, feed.mixture, feed.sequences, feed.length)
        self.feed = feed
        self.shape_steps = feed.shape_steps
        self.settings = settings
        self.curve = curve
        self.seed = seed

        frequencies = (counts + 1) / (counts + 1).sum()
        self.draw_chances = _chances(frequencies**_SAMPLING_POWER, settings.negatives)
        absent_from_batch = (1 - frequencies) ** (feed.sequences * feed.length)
        chances = 1 - (1 - self.draw_chances) * absent_from_batch
        self.log_chances = torch.from_numpy(np.log(chances)).float()
        self.pays = chances.mean() <= _MOST_OF_VOCABULARY
        """Whether a step leaves out enough tokens. A large batch has nearly all of them as targets."""

    def is_sampled(self, step: int) -> bool:
        """Whether a step samples. The end of each decay does not, so a cooldown too ends on the full softmax."""
        begun = [decay for decay in self.curve.decays if decay.start <= step]
        if not begun:
            return self.pays
        decay = begun[-1]
        return self.pays and step < decay.start + (1 - self.settings.full_for) * decay.steps

    def batches(self, items: Sequence[int], micro_batch: int) -> Iterable[Batch]:
        """Yield the wrapped feed's micro-batches, with their candidates."""
        batches = list(self.feed.batches(items, micro_batch))
        if not batches:
            return batches
        step = items[0] // self.feed.sequences
        if not self.is_sampled(step):
            return batches
        all_items = self.feed.items(step)
        whole_batch = batches if len(items) == len(all_items) else self.feed.batches(all_items, micro_batch)
        draws = np.random.default_rng([self.seed, step]).random(len(self.draw_chances))
        chosen = torch.from_numpy(draws < self.draw_chances)
        for batch in whole_batch:
            chosen[batch.targets.flatten()] = True

        candidates = chosen.nonzero().flatten()
        # The padding repeats the last id, which keeps the order. Its chance of infinity gives it no probability.
        padding = -len(candidates) % _PAD_TO
        log_chances = torch.cat([self.log_chances[candidates], torch.full((padding,), torch.inf)])
        candidates = torch.cat([candidates, candidates[-1].repeat(padding)])
        return [replace(batch, candidates=candidates, log_chances=log_chances) for batch in batches]


def _chances(weights: NDArray[np.float64], expected: int) -> NDArray[np.float64]:
    """Return chances that are proportional to the weights, up to 1, and add up to about `expected`."""
    scale = expected / weights.sum()
    for _ in range(30):
        scale *= expected / np.minimum(1, scale * weights).sum()
    return np.minimum(1, scale * weights)


class Prefetcher:
    """Makes the next step's batches in a thread while the GPU works. The feed never runs in two threads at once."""

    def __init__(self, feed: Feed, device: torch.device) -> None:
        self.feed = feed
        self.device = device
        self.thread = ThreadPoolExecutor(1, "prefetch")
        self.next: tuple[tuple[list[int], int], Future[list[Batch]]] | None = None
        """The items and the micro-batch that `start` was given, and their batches."""

    def start(self, items: Sequence[int], micro_batch: int) -> None:
        """Begin to make the batches that the next step will ask for."""
        request = (list(items), micro_batch)
        future = self.thread.submit(self._pinned_batches, items, micro_batch)
        self.next = (request, future)

    def batches(self, items: Sequence[int], micro_batch: int) -> list[Batch]:
        """Return the batches of some items. The prefetched ones serve, unless the step or the micro-batch changed."""
        if self.next is not None:
            request, future = self.next
            self.next = None
            if request == (list(items), micro_batch):
                return future.result()
            wait([future])
        return list(self.feed.batches(items, micro_batch))

    def _pinned_batches(self, items: Sequence[int], micro_batch: int) -> list[Batch]:
        batches = list(self.feed.batches(items, micro_batch))
        if self.device.type != "cuda":
            return batches
        torch.cuda.set_device(self.device)  # A new thread would otherwise take memory on the first GPU.
        return [_pinned(batch) for batch in batches]


def _pinned(batch: Batch) -> Batch:
    """Copy a batch to pinned memory, from which it reaches a GPU without the host waiting."""
    tensors: dict[str, Any] = {}
    for name, value in vars(batch).items():
        if isinstance(value, Tensor):
            tensors[name] = value.pin_memory()
    return replace(batch, **tensors)
