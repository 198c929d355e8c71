"""Bits per byte, and the windowed scoring that the other tasks share."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lehr.console import Progress
from lehr.data.sft.chat import Chat, own_template
from lehr.data.tokenizer.tokenizer import Tokenizer, require_embeddings
from lehr.model.language_model import Batch, LanguageModel
from lehr.model.loss import IGNORE
from lehr.train.parallel.ranks import Ranks

_TOKENS_PER_BATCH = {"cpu": 2048, "cuda": 16384, "mps": 8192}

Measure = Callable[[LanguageModel, Batch], Tensor]
"""A function that gives some numbers for each row of a batch, as [rows, numbers]. The first is the loss in nats."""


class Window(NamedTuple):
    """A row of a forward pass. It reads a sequence's ids from `begin`, and scores those from `start` to `stop`."""

    sequence: int
    begin: int
    start: int
    stop: int


def windows(sequence: int, length: int, first: int, context: int, stride: int) -> Iterator[Window]:
    """Yield sliding windows that score each id from `first` on exactly once.

    The first window scores up to `context` ids, and each later one `stride` more, with the rest of the context before.
    """
    first_stop = min(length, first + context)
    if first < length:
        yield Window(sequence, begin=max(0, first_stop - 1 - context), start=first, stop=first_stop)
    for start in range(first_stop, length, stride):
        yield Window(sequence, begin=start + stride - 1 - context, start=start, stop=min(length, start + stride))


def _token_nats(model: LanguageModel, batch: Batch) -> Tensor:
    return model(batch, per_token=True)


def row_nats(model: LanguageModel, batch: Batch) -> Tensor:
    """Return each row's summed loss, as [rows, 1]. The sum is on the CPU, since Apple's GPU has no float64."""
    return _token_nats(model, batch).cpu().double().sum(1, keepdim=True)


@dataclass(frozen=True)
class Scorer:
    """Runs a model over sequences of any length, with the batches shared among the ranks. Every text task uses one.

    All ranks make the same calls, and get the same results.
    """

    model: LanguageModel
    tokenizer: Tokenizer
    ranks: Ranks
    context: int
    label: str | None = None
    """What to call the work in progress lines. Without a label, none are printed."""

    @torch.no_grad()
    def measure(
        self,
        sequences: Sequence[Sequence[int]],
        firsts: Sequence[int],
        stride: int | None = None,
        measure: Measure = row_nats,
        fill_last: bool = False,
        per_token: bool = False,
    ) -> tuple[list[Window], NDArray[np.float64]]:
        """Measure each sequence's ids, from its entry in `firsts` on. Returns the windows, and [windows, numbers].

        With `fill_last`, a last window that scores fewer ids than the others reads as much more before them. With
        `per_token`, the second result is the loss of every scored id, in order.
        """
        self.require_known(sequences)
        ranks = self.ranks
        stride = min(stride or self.context, self.context)
        rows: list[Window] = []
        for index, ids in enumerate(sequences):
            rows += windows(index, len(ids), firsts[index], self.context, stride)
        if fill_last:
            rows = [row._replace(begin=max(0, row.stop - 1 - self.context)) for row in rows]
        # The batches do not depend on the number of ranks, so neither does the score.
        batches = self.batches([row.stop - 1 - row.begin for row in rows])

        progress = Progress(self.label or "", len(batches))
        measured_here: dict[int, list[float]] = {}
        for first_batch in range(0, len(batches), ranks.size):
            batch_number = first_batch + ranks.rank
            if batch_number < len(batches):
                row_numbers = batches[batch_number]
                batch = _batch_of([rows[number] for number in row_numbers], sequences)
                numbers = (_token_nats if per_token else measure)(self.model, batch.to(ranks.device)).cpu()
                for number, of_row, targets in zip(row_numbers, numbers, batch.targets, strict=True):
                    measured_here[number] = (of_row[targets != IGNORE] if per_token else of_row).tolist()
            else:  # A sharded model's forward pass needs every rank.
                self.model(Batch.idle().to(ranks.device), per_token=True)
            if self.label:
                progress.update(first_batch + ranks.size)

        measured: dict[int, list[float]] = {}
        for from_one_rank in ranks.gather(measured_here):
            measured |= from_one_rank
        if not rows:
            return rows, np.zeros((0, 1))
        in_order = [measured[number] for number in range(len(rows))]
        return rows, np.concatenate(in_order) if per_token else np.array(in_order)

    def require_known(self, sequences: Iterable[Sequence[int]]) -> None:
        """Stop at a token that the tokenizer has and the model lacks."""
        require_embeddings(self.tokenizer, self.model.vocab_size, sequences)

    @cached_property
    def chat(self) -> Chat | None:
        """The model's chat template, if it has one."""
        source = own_template(self.tokenizer)
        return Chat(self.tokenizer, source) if source else None

    @cached_property
    def start_ids(self) -> list[int]:
        """The special tokens that the tokenizer puts before a text in other tools, such as Llama's BOS."""
        encoding = self.tokenizer.backend.encode("a")  # In an empty text, a start token and an end token look alike.
        first_own = next((place for place, added in enumerate(encoding.special_tokens_mask) if not added), 0)
        return encoding.ids[:first_own]

    def batches(self, lengths: Sequence[int]) -> list[list[int]]:
        """Group the indices of `lengths` into batches of similar length, longest first, so that little is padding."""
        order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
        batches = []
        start = 0
        while start < len(order):
            longest = lengths[order[start]]
            batch_size = max(1, self.tokens_a_pass // longest)
            batches.append(order[start : start + batch_size])
            start += batch_size
        return batches

    @property
    def tokens_a_pass(self) -> int:
        """The size of a batch, in tokens."""
        return _TOKENS_PER_BATCH[self.ranks.device.type]


def _batch_of(rows: Sequence[Window], sequences: Sequence[Sequence[int]]) -> Batch:
    inputs = []
    targets = []
    for row in rows:
        ids = sequences[row.sequence]
        inputs.append(ids[row.begin : row.stop - 1])
        # The position before `start` predicts the first scored id. Those before it only give context.
        unscored = [IGNORE] * (row.start - 1 - row.begin)
        targets.append([*unscored, *ids[row.start : row.stop]])
    return Batch.padded(inputs, targets)


def by_sequence(rows: Sequence[Window], numbers: NDArray[np.float64], count: int) -> NDArray[np.float64]:
    """Given one number for each window, return their sum for each of `count` sequences."""
    sequence_of_row = np.array([row.sequence for row in rows], dtype=int)
    return np.bincount(sequence_of_row, weights=numbers, minlength=count).astype(float)


def text_figures(nats: float, size: int, tokens: int) -> dict[str, float]:
    """Turn the summed loss of a text of `size` UTF-8 bytes into bits per byte, loss per token and perplexity."""
    return {
        "bpb": nats / (math.log(2) * size),
        "nats_per_token": nats / tokens,
        "perplexity": math.exp(min(nats / tokens, 700)),  # A float overflows a little above e**709.
        "bytes": size,
        "tokens": tokens,
    }


def score_text(model: LanguageModel, tokenizer: Tokenizer, texts: Sequence[str], ranks: Ranks) -> dict[str, float]:
    """Score each text apart, after the boundary token, and each of its own tokens once."""
    documents = [[tokenizer.boundary, *ids] for ids in tokenizer.encode_all(texts)]
    scorer = Scorer(model, tokenizer, ranks, model.context)
    _, nats = scorer.measure(documents, firsts=[1] * len(documents))
    size = sum(len(text.encode()) for text in texts)
    tokens = sum(len(document) - 1 for document in documents)
    return text_figures(float(nats.sum()), size, tokens)


def first_texts(texts: Iterable[str], tokenizer: Tokenizer, tokens: int) -> list[str]:
    """Return the start of some texts, about `tokens` long: the fixed validation set that is scored during training."""
    chosen = []
    tokens_left = tokens
    for text in texts:
        head = text[: 16 * tokens_left]  # There is no need to tokenise all of a huge text.
        head_tokens = max(1, len(tokenizer.encode(head)))
        # Where only a share of the head's tokens fits, the same share of its characters is taken.
        characters = len(head) * min(tokens_left, head_tokens) // head_tokens
        chosen.append(text[: max(1, characters)])
        tokens_left -= head_tokens
        if tokens_left <= 0:
            break
    return chosen
