"""Running a model over sequences of any length, with the batches shared among the ranks."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lehr.analysis.intervals import Array
from lehr.console import Progress
from lehr.data.corpus.leaks import batched
from lehr.data.sft.chat import Chat, own_template
from lehr.data.sft.chat_templates import past_reasoning
from lehr.data.tokens.tokenizer import Tokenizer, lost_bytes, require_embeddings
from lehr.errors import LehrError, is_out_of_memory
from lehr.hardware import SCORING_TOKENS
from lehr.inference.generate import Completion, complete
from lehr.model.devices import release_memory
from lehr.model.kernels.matmul import product
from lehr.model.language_model import Batch, LanguageModel
from lehr.model.loss import IGNORE, rows_at_once
from lehr.train.ranks import Ranks

_PROMPTS_AT_ONCE = 128  # The share of the answers that a rank takes at a time.

Sequences = Sequence[Sequence[int]]
Measure = Callable[[LanguageModel, Batch], Iterable[Tensor]]
"""A function that gives some numbers for each row of a batch."""


def _summed_nats(model: LanguageModel, batch: Batch) -> Tensor:
    """Return each row's summed loss, as [rows, 1]. The sum is on the CPU, since Apple's GPU has no float64."""
    return model(batch, per_token=True).cpu().double().sum(1, keepdim=True)


def _token_nats(model: LanguageModel, batch: Batch) -> list[Tensor]:
    """Return the loss of each of a row's targets."""
    rows = zip(model(batch, per_token=True).cpu(), batch.targets.cpu(), strict=True)
    return [nats[targets != IGNORE] for nats, targets in rows]


def _nats_and_misses(model: LanguageModel, batch: Batch) -> Tensor:
    """Return [rows, 2]: each row's summed loss, and how many of its targets were not the likeliest token."""
    assert batch.labelled is not None
    # Only the positions with a target get logits. `labelled` holds their indices in the flattened batch.
    hidden = model.hidden(batch).flatten(0, 1)[batch.labelled]  # [targets, width]
    targets = batch.targets.flatten()[batch.labelled]
    head = model.head_weight().float()
    chunks = []
    for states, wanted in zip(hidden.split(rows_at_once(head)), targets.split(rows_at_once(head)), strict=True):
        logits = product(states.float(), head)  # [some targets, vocabulary]
        if model.cap is not None:
            logits = model.cap * torch.tanh(logits / model.cap)
        nats = F.cross_entropy(logits, wanted, reduction="none")
        chunks.append(torch.stack([nats, (logits.argmax(1) != wanted).float()], 1))
    per_target = torch.cat(chunks)  # [targets, 2]

    rows, length = batch.targets.shape
    row_of_target = batch.labelled.cpu() // length
    totals = torch.zeros(rows, 2, dtype=torch.float64)
    return totals.index_add_(0, row_of_target, per_target.cpu().double())


class Ending(NamedTuple):
    """Where an answer ends: at the first of these."""

    max_tokens: int
    tokens: Sequence[int]
    texts: Sequence[str]
    after_reasoning: bool = False
    """Whether the answer starts only where any reasoning has ended."""

    def answer(self, tokenizer: Tokenizer, completion: Completion) -> tuple[str, bool]:
        """Return a completion's answer so far, and whether one of the `texts` has ended it."""
        text = tokenizer.decode(completion.ids)
        if self.after_reasoning:
            text = past_reasoning(tokenizer.decode(completion.prompt[-8:]), text)
        end = min((text.find(stop) for stop in self.texts if stop in text), default=None)
        return text[:end], end is not None

    def has_stop_text(self, tokenizer: Tokenizer, completion: Completion) -> bool:
        """Whether one of the `texts` has ended the answer. Without any, nothing is decoded."""
        return bool(self.texts) and self.answer(tokenizer, completion)[1]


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


@dataclass(frozen=True)
class Scorer:
    """A model as every text task runs it. All ranks make the same calls, and get the same results."""

    model: LanguageModel
    tokenizer: Tokenizer
    ranks: Ranks
    context: int
    label: str | None = None
    """What to call the work in progress lines. Without a label, none are printed."""

    def measure(
        self, sequences: Sequences, firsts: Sequence[int], fill_last: bool = False, misses: bool = False
    ) -> Array:
        """Return each sequence's summed loss, from its entry in `firsts` on, as [1, sequences].

        With `misses`, a second row counts the ids that were not the likeliest. With `fill_last`, a last window that
        scores fewer ids than the others reads as much more before them.
        """
        rows = self._windows(sequences, firsts, self.context)
        if fill_last:
            rows = [row._replace(begin=max(0, row.stop - 1 - self.context)) for row in rows]
        measured = self._run(_nats_and_misses if misses else _summed_nats, rows, sequences)
        totals = np.zeros((len(sequences), 2 if misses else 1))
        np.add.at(totals, [row.sequence for row in rows], np.reshape(measured, (-1, totals.shape[1])))
        return totals.T

    def token_nats(self, sequences: Sequences, stride: int) -> Array:
        """Return the loss of every id but each sequence's first, in order."""
        rows = self._windows(sequences, [1] * len(sequences), stride)
        return np.concatenate([[], *self._run(_token_nats, rows, sequences)])

    def answers(self, prompts: list[list[int]], ending: Ending) -> tuple[list[str], int]:
        """Return the greedy answer to each prompt, and how many prompts lost their start to fit into `room`."""
        require_embeddings(self.tokenizer, self.model.vocab_size, prompts)
        room = self.room(ending.max_tokens)
        kept = [ids[-room:] for ids in prompts]

        def answer_batch(numbers: list[int]) -> list[str]:
            batch = [completions[number] for number in numbers]
            complete(self.model, batch, ending.tokens, is_complete=partial(ending.has_stop_text, self.tokenizer))
            return [ending.answer(self.tokenizer, completion)[0] for completion in batch]

        completions = [Completion(ids, min(ending.max_tokens, self.context + 1 - len(ids))) for ids in kept]
        by_length = sorted(range(len(kept)), key=lambda number: -len(kept[number]))
        batches = [by_length[start : start + _PROMPTS_AT_ONCE] for start in range(0, len(kept), _PROMPTS_AT_ONCE)]
        return self._on_all_ranks(answer_batch, batches), sum(len(ids) > room for ids in prompts)

    def room(self, answer_tokens: int = 0) -> int:
        """Return the most ids that fit before an answer, which gets its tokens or half of the room, whichever is less.

        A sequence's last id is only a target, so it takes none of the context.
        """
        return self.context + 1 - min(answer_tokens, (self.context + 1) // 2)

    def is_overlong(self, ids: Sequence[int]) -> bool:
        """Whether a sequence does not fit the context."""
        return len(ids) > self.room()

    def lost_share(self, texts: Iterable[str]) -> float:
        """Return the share of some texts' bytes that the tokenizer cannot write."""
        lost = size = 0
        for batch in batched(texts):
            lost += lost_bytes(self.tokenizer, batch, self.tokenizer.encode_all(batch))
            size += sum(len(text.encode()) for text in batch)
        return lost / max(1, size)

    def start_ids(self, boundary: bool | None) -> list[int]:
        """Return what comes before every prompt: what `boundary` says, or else what the tokenizer puts there."""
        if boundary is not None:
            return [self.tokenizer.boundary] if boundary else []
        encoding = self.tokenizer.backend.encode("a")  # In an empty text, a start token and an end token look alike.
        first_own = next((place for place, added in enumerate(encoding.special_tokens_mask) if not added), 0)
        return encoding.ids[:first_own]

    @cached_property
    def chat(self) -> Chat | None:
        """The model's chat template, if it has one."""
        source = own_template(self.tokenizer)
        return Chat(self.tokenizer, source) if source else None

    @property
    def _batch_tokens(self) -> int:
        return SCORING_TOKENS[self.ranks.device.type]

    def _windows(self, sequences: Sequences, firsts: Sequence[int], stride: int) -> list[Window]:
        require_embeddings(self.tokenizer, self.model.vocab_size, sequences)
        rows: list[Window] = []
        for index, ids in enumerate(sequences):
            rows += windows(index, len(ids), firsts[index], self.context, stride)
        return rows

    def _run(self, measure: Measure, rows: Sequence[Window], sequences: Sequences) -> list[list[float]]:
        def measure_batch(numbers: list[int]) -> list[list[float]]:
            batch = _batch_of([rows[number] for number in numbers], sequences)
            try:
                return [of_row.tolist() for of_row in measure(self.model, batch.to(self.ranks.device))]
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
            # This is outside of `except`, whose traceback holds the pass's tensors.
            release_memory(self.ranks.device)
            half = len(numbers) // 2
            if not half:
                length = batch.inputs.shape[1]
                raise LehrError(f"out of memory in scoring {length:,} tokens at once. Set a lower report.context.")
            return measure_batch(numbers[:half]) + measure_batch(numbers[half:])

        batches = _similar_length_batches([row.stop - 1 - row.begin for row in rows], self._batch_tokens)
        return self._on_all_ranks(measure_batch, batches)

    @torch.no_grad()
    def _on_all_ranks(self, work: Callable[[list[int]], list[Any]], batches: list[list[int]]) -> list[Any]:
        def idle() -> None:  # A sharded model's forward pass needs every rank.
            self.model(Batch.idle().to(self.ranks.device), per_token=True)

        return in_turns(self.ranks, work, batches, self.label, idle)


def in_turns(
    ranks: Ranks,
    work: Callable[[list[int]], list[Any]],
    batches: list[list[int]],
    label: str | None,
    idle: Callable[[], None] = lambda: None,
) -> list[Any]:
    """Return the result of every index in some batches, in order. The ranks take the batches in turn.

    The batches do not depend on the number of ranks, so neither does a result. A rank with none left calls `idle`.
    """
    progress = Progress(label or "", len(batches))
    results: dict[int, Any] = {}
    for first in range(0, len(batches), ranks.size):
        if first + ranks.rank < len(batches):
            batch = batches[first + ranks.rank]
            results.update(zip(batch, work(batch), strict=True))
        else:
            idle()
        if label:
            progress.update(first + ranks.size)
    for from_one_rank in ranks.gather(results):
        results |= from_one_rank
    return [results[index] for index in range(sum(map(len, batches)))]


def _similar_length_batches(lengths: Sequence[int], tokens_per_batch: int) -> list[list[int]]:
    """Group the indices of `lengths` into batches, longest first, so that little is padding."""
    order = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    batches = []
    start = 0
    while start < len(order):
        batch_size = max(1, tokens_per_batch // lengths[order[start]])
        batches.append(order[start : start + batch_size])
        start += batch_size
    return batches


def _batch_of(rows: Sequence[Window], sequences: Sequences) -> Batch:
    inputs = []
    targets = []
    for row in rows:
        ids = sequences[row.sequence]
        inputs.append(ids[row.begin : row.stop - 1])
        # The position before `start` predicts the first scored id. Those before it only give context.
        unscored = [IGNORE] * (row.start - 1 - row.begin)
        targets.append([*unscored, *ids[row.start : row.stop]])
    return Batch.padded(inputs, targets)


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
    nats = Scorer(model, tokenizer, ranks, model.context).measure(documents, firsts=[1] * len(documents))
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
