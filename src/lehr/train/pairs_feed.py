"""Batches of fine-tuning examples."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Any

from lehr.data.pairs import Example
from lehr.data.shuffle import permutation
from lehr.model.base import Batch
from lehr.model.loss import IGNORE


def collate(examples: Sequence[Example]) -> Batch:
    """One row an example, with loss on the completions alone."""
    targets = [[t if counts else IGNORE for t, counts in zip(e.ids[1:], e.loss[1:], strict=True)] for e in examples]
    return Batch.padded([example.ids[:-1] for example in examples], targets)


class PairsFeed:
    """Each epoch is a fresh permutation. The last batch may be short."""

    uneven = True

    def __init__(self, examples: Sequence[Example], epochs: float, batch: int, seed: int) -> None:
        self.examples, self.batch = examples, batch
        order = [i for epoch in range(math.ceil(epochs)) for i in permutation(len(examples), seed, epoch).tolist()]
        self.order = order[: math.ceil(epochs * len(examples))]
        self.steps = math.ceil(len(self.order) / batch)
        self.length = max(len(example.ids) for example in examples)
        self.seen = [0, *accumulate(len(examples[index].ids) for index in self.order)]

    def items(self, step: int) -> Sequence[int]:
        """The examples of a step."""
        return self.order[step * self.batch : (step + 1) * self.batch]

    def weight(self, items: Sequence[int]) -> float:
        """Their completions' tokens."""
        return sum(sum(self.examples[item].loss[1:]) for item in items)

    def batches(self, items: Sequence[int], micro_batch: int) -> Iterable[Batch]:
        """Examples of like length go together."""
        ordered = sorted((self.examples[item] for item in items), key=lambda example: len(example.ids))
        return (collate(ordered[start : start + micro_batch]) for start in range(0, len(ordered), micro_batch))

    def tokens(self, steps: int) -> int:
        """Prompt and completion tokens."""
        return self.seen[min(steps * self.batch, len(self.order))]

    def progress(self, steps: int) -> dict[str, Any]:
        """The epoch."""
        return {"epoch": round(min(steps * self.batch, len(self.order)) / len(self.examples), 4)}
