"""Batches of fine-tuning examples.

Examples differ in length, so padding would waste much of a batch. They are sorted by length, short ones are packed
several to a row, and rows of like length go into one forward pass.
"""

import heapq
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from lehr.data.hashing import permutation
from lehr.data.sft.examples import Example
from lehr.errors import is_out_of_memory
from lehr.model.language_model import Batch, LanguageModel
from lehr.model.loss import IGNORE
from lehr.train.ranks import Ranks

# A packed row attends under a mask, which costs the square of its length. So rows stay short, and longer examples,
# which have little to gain, are not packed.
_LONGEST_PACKED_ROW = 1024
_ATTENTION_DOUBLES_COST_AT = 2048  # The length at which attention costs as much as the rest of the model.
_PADDING_WORTH_A_PASS = 128  # Less padding than this, in tokens, is cheaper than one more forward pass.
_SCORED_AT_ONCE = {"cpu": 4096, "cuda": 32_768, "mps": 8192}  # The tokens in a pass over the validation set.

Row = Sequence[Example]
"""The examples that lie end to end in one row of a batch."""


def collate(rows: Sequence[Row]) -> Batch:
    """Make the batch for one forward pass. It has positions only if some row holds several examples."""
    inputs = []
    targets = []
    for row in rows:
        inputs.append(np.concatenate([example.ids[:-1] for example in row]))
        targets.append(np.concatenate([_targets(example) for example in row]))
    batch = Batch.padded(inputs, targets)
    if all(len(row) == 1 for row in rows):
        return batch
    positions = np.stack([_positions(row, batch.inputs.shape[1]) for row in rows])
    has_branches = any(example.start for row in rows for example in row)
    return replace(batch, positions=torch.from_numpy(positions), has_branches=has_branches)


def _targets(example: Example) -> np.ndarray:
    return np.where(example.loss[1:], example.ids[1:], IGNORE)


def _positions(row: Row, width: int) -> np.ndarray:
    """Number each example's tokens from 0. The padding counts as one more, so that no position passes the context."""
    positions = [example.start + np.arange(_length(example)) for example in row]
    return np.concatenate([*positions, np.arange(width - _row_length(row))])


def passes(examples: Iterable[Example], rows: int, tokens: int, packed_width: int) -> Iterator[Batch]:
    """Yield batches of at most `rows` rows and `tokens` tokens. Examples up to `packed_width` long are packed."""
    return map(collate, layouts(examples, rows, tokens, packed_width))


def layouts(examples: Iterable[Example], rows: int, tokens: int, packed_width: int) -> Iterator[list[Row]]:
    """Yield the rows of each batch of `passes`."""
    longest_first = sorted(examples, key=_length, reverse=True)
    width = min(packed_width, tokens)
    unpacked_rows = [[example] for example in longest_first if _length(example) > width]
    yield from _batch_rows(unpacked_rows, rows, tokens)
    short_examples = [example for example in longest_first if _length(example) <= width]
    if short_examples:
        yield from _batch_rows(pack(short_examples, width), rows, tokens)


def branched_layouts(groups: Iterable[Sequence[Example]], rows: int, tokens: int, width: int) -> Iterator[list[Row]]:
    """Do what `layouts` does for groups of replies to one prompt, which a row then holds only once."""
    laid_out: list[list[Example]] = []
    for group in groups:
        row: list[Example] = []
        for example in group:
            start = int(example.loss.argmax()) - 1  # Each branch reads the prompt's last token, to predict its first.
            branch = replace(example, ids=example.ids[start:], loss=example.loss[start:], start=start)
            if row and _row_length(row) + _length(branch) <= min(width, tokens):
                row.append(branch)
            else:
                laid_out.append(row := [example])
    return _batch_rows(sorted(laid_out, key=_row_length, reverse=True), rows, tokens)


def _length(example: Example) -> int:
    """Count the positions that an example takes. Its last token is only a target."""
    return len(example.ids) - 1


def _row_length(row: Row) -> int:
    return sum(map(_length, row))


def _batch_rows(rows: list[list[Example]], max_rows: int, max_tokens: int) -> Iterator[list[Row]]:
    """Group rows, which come longest first, into batches. A batch ends when it is full, or has too much padding."""
    group: list[Row] = []
    width = 0  # The length of the group's first row, to which the others are padded.
    padding = 0
    for row in rows:
        length = _row_length(row)
        padding += width - length
        full = len(group) == max_rows or width * (len(group) + 1) > max_tokens
        wasteful = padding > max(_PADDING_WORTH_A_PASS, width * len(group) // 8)
        if group and (full or wasteful):
            yield group
            group = []
        if not group:
            width = length
            padding = 0
        group.append(row)
    if group:
        yield group


def pack(longest_first: list[Example], width: int) -> list[list[Example]]:
    """Pack examples into rows of at most `width` tokens, longest first. Of a few numbers of rows, take the cheapest."""

    def cost(rows: list[list[Example]]) -> float:
        longest = _row_length(rows[0])
        if longest > width:
            return math.inf
        return len(rows) * longest * (1 + longest / _ATTENTION_DOUBLES_COST_AT)

    # Try about as many rows as it takes if each is as long as the longest example. A row for each example always fits.
    example_count = len(longest_first)
    tight_count = math.ceil(_row_length(longest_first) / _length(longest_first[0]))
    row_counts = {example_count, *range(max(1, tight_count - 6), min(tight_count + 2, example_count))}
    packings = (_deal(longest_first, count) for count in sorted(row_counts))
    return min(packings, key=cost)


def _deal(longest_first: list[Example], row_count: int) -> list[list[Example]]:
    """Add each example to the row that is shortest so far. Return the rows, which are near equal, longest first."""
    heap: list[tuple[int, int, list[Example]]] = [(0, index, []) for index in range(row_count)]  # The index ends ties.
    for example in longest_first:
        length, index, row = heap[0]
        heapq.heapreplace(heap, (length + _length(example), index, [*row, example]))
    return [row for _, _, row in sorted(heap, reverse=True)]


def packed_width(model: LanguageModel) -> int:
    """Return the longest packed row for a model, or 0 if its packed examples would see each other."""
    return min(model.context, _LONGEST_PACKED_ROW) if model.isolates else 0


class PairsFeed:
    """The feed of a fine-tune. An item is an example's index, and each epoch has them in a new order.

    The last batch may be short. A method whose loss is not over tokens overrides `weight` and `batches`.
    """

    uneven = True
    shape_steps: tuple[int, ...] = ()
    most = 1 << 30
    """A limit on the tokens in a pass of several items, beside the micro-batch."""

    def __init__(
        self,
        examples: Sequence[Any],
        epochs: float,
        batch: int,
        seed: int,
        packed: int = 0,
        replay: Sequence[Any] = (),
        replayed: int = 0,
    ) -> None:
        """`batch` is the examples in a step. `packed` is the longest packed row, or 0 for no packing.

        Each epoch also has the next `replayed` examples of `replay`, which starts again when it runs out.
        """
        self.examples = [*examples, *replay]
        self.packed = packed
        self.replayed = replayed if replay else 0
        self.count = len(examples) + self.replayed
        self.batch = batch
        permutations = []
        for epoch in range(math.ceil(epochs)):
            of_replay = np.arange(epoch * self.replayed, (epoch + 1) * self.replayed) % max(1, len(replay))
            items = np.concatenate([np.arange(len(examples)), len(examples) + of_replay])
            permutations.append(items[permutation(self.count, seed, epoch)])
        # Without the rounding, 0.07 epochs of 100 examples would come to 8.
        total = max(1, math.ceil(round(epochs * self.count, 6)))
        self.order = np.concatenate(permutations)[:total]
        self.steps = math.ceil(len(self.order) / batch)
        lengths = [sum(len(side.ids) for side in example.sides) for example in self.examples]
        self.length = max(lengths)
        self.longest_item = lengths.index(self.length)
        self.cumulative_tokens = np.concatenate([[0], np.array(lengths)[self.order].cumsum()])

    def items(self, step: int) -> Sequence[int]:
        """Return the indices of a step's examples."""
        return self.order[step * self.batch : (step + 1) * self.batch].tolist()

    def tokens(self, steps: int) -> int:
        """Count the prompt and completion tokens in the first `steps` steps."""
        return int(self.cumulative_tokens[self._examples_seen(steps)])

    def progress(self, steps: int) -> dict[str, Any]:
        """Return the epochs so far."""
        return {"epoch": round(self._examples_seen(steps) / self.count, 4)}

    def _examples_seen(self, steps: int) -> int:
        return min(steps * self.batch, len(self.order))

    def weight(self, items: Sequence[int]) -> float:
        """Count the tokens of these examples that carry loss."""
        return sum(int(self.examples[item].loss.sum()) for item in items)

    def batches(self, items: Sequence[int], micro_batch: int) -> Iterable[Batch]:
        """Yield batches that are no larger than `micro_batch` rows of the longest example."""
        max_tokens = min(micro_batch * self.length, self.most)
        examples = (self.examples[item] for item in items)
        return passes(examples, micro_batch, max_tokens, self.packed)


@torch.no_grad()
def example_losses(
    model: LanguageModel, examples: Sequence[Example], ranks: Ranks, packed: int = 0
) -> dict[int, float]:
    """Return each example's summed loss by its index, in the order of batching. Every rank calls this.

    The batches do not depend on the number of ranks, so neither does the result. An example that does not fit in memory
    is left out.
    """
    index_of = {id(example): index for index, example in enumerate(examples)}
    max_tokens = _SCORED_AT_ONCE[ranks.device.type]
    batches = list(layouts(examples, max_tokens, max_tokens, packed))
    found: dict[int, float] = {}
    for rows in batches[ranks.rank :: ranks.size]:
        found |= {index_of[id(example)]: nats for example, nats in _scored(model, rows, ranks.device)}

    for from_one_rank in ranks.gather(found):
        found |= from_one_rank
    order = (index_of[id(example)] for rows in batches for row in rows for example in row)
    return {index: found[index] for index in order if index in found}


def _scored(model: LanguageModel, rows: list[Row], device: torch.device) -> list[tuple[Example, float]]:
    """Return each example of some rows with its summed loss. If they do not fit in memory, each half goes alone."""
    try:
        losses = model(collate(rows).to(device), per_token=True).cpu().double().numpy()
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    else:
        scored: list[tuple[Example, float]] = []
        for row, row_losses in zip(rows, losses, strict=True):
            starts = np.cumsum([0, *map(_length, row[:-1])])
            scored += zip(row, np.add.reduceat(row_losses[: _row_length(row)], starts).tolist(), strict=True)
        return scored
    half = len(rows) // 2  # This is outside of `except`, whose traceback holds the pass's tensors.
    return _scored(model, rows[:half], device) + _scored(model, rows[half:], device) if half else []
