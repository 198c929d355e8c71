"""Batches from a mixture that has images, audio or video in it."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lehr.data.media.clips import Clips, Ragged
from lehr.data.tokens.stream import Mixture, Order
from lehr.errors import LehrError
from lehr.inference.media_model import MediaModel
from lehr.model.language_model import Batch
from lehr.train.loaders.feed import MixtureFeed

_MARKERS = 2  # The most positions that an example takes beside its media and its text.


class Examples:
    """One source of media in a `MediaFeed`, where it stands in for a text source's windows.

    Its turn in the stream brings as many examples as fill a context on average, and their targets together weigh as
    much as a window of text. So a mixture's weights are shares of the tokens and of the loss, as they are for text.

    The source is stored in parts, so an example is named by its part and its index there.
    """

    def __init__(
        self, name: str, clips: Clips, captions: Path, tasks: list[str], context: int, seed: int, group: int | None
    ) -> None:
        self.tasks = tasks
        self.rows = [Ragged(clips.folder, part) for part in clips.parts["train"]]
        self.texts = [Ragged(captions, part) for part in clips.parts["train"]]
        self.sizes = []
        """For each part, [examples, 2]: each example's rows of media and tokens of text."""
        self.fitting = []
        """For each part, the indices of the examples that fit the context."""
        for rows, texts in zip(self.rows, self.texts, strict=True):
            sizes = np.stack([rows.lengths(), texts.lengths()], 1)
            self.sizes.append(sizes)
            self.fitting.append(np.flatnonzero(sizes.sum(1) + _MARKERS <= context))

        self.order = Order([len(indices) for indices in self.fitting], group, seed, name)
        self.overlong = sum(map(len, self.sizes)) - self.order.size
        self.longest = max(int(sizes.sum(1).max(initial=0)) for sizes in self.sizes) + _MARKERS
        if not self.order.size:
            shortest = min(int(sizes.sum(1).min()) for sizes in self.sizes) + _MARKERS
            raise LehrError(f"sources.{name}: no example fits a context of {context}. The shortest takes {shortest}.")

        part_totals = [sizes[indices].sum(0) for sizes, indices in zip(self.sizes, self.fitting, strict=True)]
        mean_rows, mean_tokens = np.sum(part_totals, 0) / self.order.size
        self.examples_per_turn = max(1, round(context / (mean_rows + mean_tokens + 1)))
        weight_per_example = context / self.examples_per_turn
        self.scales = {task: float(weight_per_example / _target_count(task, mean_rows, mean_tokens)) for task in tasks}
        """What one target of each task counts for in the loss."""

    def __len__(self) -> int:
        """The turns in an epoch."""
        return max(1, round(self.order.size / self.examples_per_turn))

    def turn(self, index: int) -> list[tuple[str, int, int]]:
        """Return the task, part and index of each example of a turn. An example takes the next task in each epoch."""
        examples = []
        for position in range(index * self.examples_per_turn, (index + 1) * self.examples_per_turn):
            part, item = self.order.locate(position)
            epoch = position // self.order.size
            task = self.tasks[(epoch + item) % len(self.tasks)]
            examples.append((task, part, int(self.fitting[part][item])))
        return examples

    def weight(self, index: int) -> float:
        """Return what a turn's targets count for in the loss."""
        weights = []
        for task, part, example in self.turn(index):
            rows, tokens = self.sizes[part][example]
            weights.append(self.scales[task] * _target_count(task, rows, tokens))
        return sum(weights)


def _target_count(task: str, rows: float, tokens: float) -> float:
    """Count the positions that carry loss in an example with so many rows of media and tokens of text."""
    if task == "speak":
        return float(rows + 1)  # The codes, and the marker that ends them.
    if task == "film":
        return float(rows)
    return float(tokens + 1)  # The text, and the stop token.


class MediaFeed(MixtureFeed):
    """The feed for a mixture of text and media. Each task of each source gets micro-batches of its own."""

    shape_steps: tuple[int, ...] = ()

    def __init__(
        self, sources: Mapping[str, Any], mixture: Mixture, sequences: int, context: int, model: MediaModel
    ) -> None:
        super().__init__(sources, mixture, sequences, context)
        self.media = {name: source for name, source in sources.items() if isinstance(source, Examples)}
        self.model = model

    def weight(self, items: Sequence[int]) -> float:
        """Add up the items' weights. A window of text weighs its length, and a turn of media about the same."""
        weights = []
        for name, index in map(self.mixture.pick, items):
            weights.append(self.media[name].weight(index) if name in self.media else self.length)
        return sum(weights)

    def batches(self, items: Sequence[int], micro_batch: int) -> Iterable[Batch]:
        """Yield the micro-batches of text first, and then those of media."""
        text_items = []
        media_examples: dict[str, list[tuple[str, int, int]]] = {name: [] for name in self.media}
        for item in items:
            name, index = self.mixture.pick(item)
            if name in self.media:
                media_examples[name] += self.media[name].turn(index)
            else:
                text_items.append(item)

        yield from super().batches(text_items, micro_batch)
        for name, source in self.media.items():
            for task in source.tasks:
                places = [(part, index) for its_task, part, index in media_examples[name] if its_task == task]
                yield from self._task_batches(source, task, places, micro_batch)

    def _task_batches(
        self, source: Examples, task: str, places: list[tuple[int, int]], micro_batch: int
    ) -> Iterable[Batch]:
        """Yield the examples at some parts and indices, in batches no larger than a micro-batch of text."""
        examples = [(source.rows[part][index], source.texts[part][index].tolist()) for part, index in places]
        longest = max((len(rows) + len(text) + _MARKERS for rows, text in examples), default=1)
        batch_size = max(1, micro_batch * self.length // longest)
        for start in range(0, len(examples), batch_size):
            yield self.model.batch(task, examples[start : start + batch_size], source.scales[task])
