"""What the methods share that train a model on its own replies: writing those, and a loss over their logits."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lehr.analysis.intervals import Array, Scored, difference, uncertainty
from lehr.analysis.scores import Score, measure_of
from lehr.console import say
from lehr.data.hashing import content_hash
from lehr.data.sft.examples import Example
from lehr.data.sft.prompts import Prompt
from lehr.evaluate.scorer import Ending
from lehr.inference.generate import Completion, Sampler, complete
from lehr.methods.fine_tuning import FineTuning
from lehr.model.language_model import Batch, LanguageModel
from lehr.model.loss import summed_loss
from lehr.params.methods import OnPolicy
from lehr.train.job import Evaluator
from lehr.train.loaders.feed import OnPolicyFeed
from lehr.train.loaders.pairs_feed import PairsFeed, branched_layouts, collate, layouts

_MOST_HELD_OUT = 1024


@dataclass(frozen=True)
class Reply:
    """What the model wrote after a prompt."""

    ids: list[int]
    """With the stop token, if it wrote one."""
    text: str
    """Its answer: without reasoning, and up to any `stop` string."""
    is_cut_off: bool


@dataclass(frozen=True)
class Weighted(Example):
    """A prompt and a reply, whose tokens each count with a weight."""

    weight: float = 1.0


@dataclass(frozen=True, kw_only=True)
class WeightedBatch(Batch):
    """A batch of replies."""

    weights: Tensor
    """That of each token, in the order of `labelled`."""


def weighted_batch(rows: Sequence[Sequence[Any]]) -> WeightedBatch:
    """Make the batch of some rows of `Weighted` sequences."""
    weights = [np.full(each.loss.sum(), each.weight, np.float32) for row in rows for each in row]
    return WeightedBatch(**vars(collate(rows)), weights=torch.from_numpy(np.concatenate(weights)))


class Writer:
    """Has a model reply to prompts. Every rank makes the same calls, writes a share, and gets all the replies."""

    def __init__(self, tuning: FineTuning, settings: OnPolicy) -> None:
        self.tuning = tuning
        self.settings = settings
        self.sampler = Sampler(settings.temperature, settings.top_p)
        self.stop_texts = settings.stop_texts(tuning.encoder.chatted)

    def replies(
        self, model: LanguageModel, prompts: Sequence[Prompt], seeds: Sequence[int] | None, max_tokens: int = 0
    ) -> list[Reply]:
        """Return a reply to each prompt, sampled by its seed or, without seeds, greedy."""
        tuning, ranks = self.tuning, self.tuning.context.ranks
        encoder = tuning.encoder
        ending = Ending(max_tokens or self.settings.max_tokens, encoder.stops(), self.stop_texts, encoder.chatted)
        mine = []
        for number in ranks.share(range(len(prompts))):
            ids = prompts[number].ids
            room = min(ending.max_tokens, encoder.limit - len(ids))
            mine.append(Completion(ids, room, seeds[number] if seeds else 0))
        sampler = self.sampler if seeds else Sampler()
        complete(model, mine, ending.tokens, sampler, partial(ending.has_stop_text, tuning.tokenizer))
        rows: list[Any] = []
        for each in mine:
            text, has_stop_text = ending.answer(tuning.tokenizer, each)
            rows.append([each.with_stop, text, not has_stop_text and each.stop is None])
        numbered = ranks.gather(list(zip(ranks.share(range(len(prompts))), rows, strict=True)))
        return [Reply(*row) for _, row in sorted(pair for of_rank in numbered for pair in of_rank)]

    def seeds(self, *occasion: object, count: int) -> list[int]:
        """Return seeds that follow from the run's, so that neither a resume nor the number of ranks changes them."""
        return [content_hash(repr([self.settings.seed, *occasion, number])) >> 1 for number in range(count)]


class RepliesFeed(PairsFeed, OnPolicyFeed):
    """An item is a prompt, for which each step samples replies. A subclass may weigh them in `weighed`."""

    def __init__(self, *arguments: Any, writer: Writer) -> None:
        super().__init__(*arguments)
        self.writer = writer
        self.samples = writer.settings.samples_a_prompt
        self.length = min(self.length + writer.settings.max_tokens, writer.tuning.encoder.limit)
        self.cumulative_tokens *= self.samples
        self.branches = self.samples > 1 and self.packed and writer.tuning.model.takes_branches
        self.sampled_tokens: dict[int, int] = {}
        self.taught: dict[int, list[Weighted]] = {}

    def sample(self, model: LanguageModel, step: int) -> dict[str, float]:
        """Sample from the very weights that the step then updates."""
        items, count = list(dict.fromkeys(self.items(step))), self.samples
        prompts = [self.examples[item] for item in items for _ in range(count)]
        seeds = [seed for item in items for seed in self.writer.seeds(step, item, count=count)]
        replies = self.writer.replies(model, prompts, seeds)
        groups = {item: replies[place * count : (place + 1) * count] for place, item in enumerate(items)}
        self.sampled_tokens = {item: sum(len(reply.ids) for reply in group) for item, group in groups.items()}
        self.taught, figures = self.weighed(groups)
        length, cut_off = np.mean([(len(reply.ids), reply.is_cut_off) for reply in replies], axis=0)
        return figures | {"length": length, "cut_off": cut_off}

    def weighed(self, groups: dict[int, list[Reply]]) -> tuple[dict[int, list[Weighted]], dict[str, float]]:
        """Return the sequences to train on for each prompt's replies, and figures for the log."""
        prompts = self.examples
        return {item: [Weighted.after(prompts[item].ids, each.ids) for each in groups[item]] for item in groups}, {}

    def weight(self, items: Sequence[int]) -> float:
        """Count all sampled tokens. A reply that was cut off counts here, and in the loss too."""
        return sum(self.sampled_tokens[item] for item in items)

    def batches(self, items: Sequence[int], micro_batch: int) -> Iterator[Batch]:
        """Yield batches that are no larger than `micro_batch` rows of the longest possible sequence."""
        groups = [self.taught[item] for item in items]
        limits = micro_batch, min(micro_batch * self.length, self.most), self.packed
        if self.branches:
            return map(weighted_batch, branched_layouts(groups, *limits))
        return map(weighted_batch, layouts(chain.from_iterable(groups), *limits))


class HeldOutReplies(Evaluator, ABC):
    """Has the model reply to the same held-out prompts before and after training, so that the change can be paired."""

    def __init__(self, writer: Writer) -> None:
        self.writer = writer
        self.tuning = writer.tuning
        self.prompts = sorted(self.tuning.held_out, key=lambda prompt: prompt.key)[:_MOST_HELD_OUT]
        self.size = len(self.tuning.scored_in_training)
        self.untrained: Array = np.empty(0)

    @abstractmethod
    def measure(self, model: LanguageModel, prompts: Sequence[Prompt]) -> Array:
        """Return the figures of each prompt's reply, along the last axis."""

    @abstractmethod
    def score(self, before: Array, after: Array) -> Score:
        """Return the `paired_score` of those figures."""

    def before(self, model: LanguageModel) -> None:
        """Measure the model as it was given."""
        self.untrained = self.measure(model, self.prompts)

    def after(self, model: LanguageModel) -> dict[str, Any]:
        """Write the score. The evaluation could not take it, as it has neither the rewards nor a teacher."""
        if self.prompts:
            score = self.score(self.untrained, self.measure(model, self.prompts))
            self.tuning.write_score(score)
            change = f"{score.figures['before']:.3f} to {score.figures[measure_of(score.figures) or '']:.3f}"
            say(f"{self.tuning.context.spec.name}: {self.tuning.method.score_label} went from {change}")
        return {}


def loss_of_logits(model: LanguageModel, batch: Batch, loss: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Sum `loss(logits, tokens)` over a few of a batch's labelled tokens at a time, so that not all logits exist.

    `tokens` are the places of those rows in `batch.labelled`. A row's logits may be shifted by a constant.
    """
    hidden = model.hidden(batch).flatten(0, 1)[batch.labelled]

    def with_gradient(logits: Tensor, tokens: Tensor, vocab_size: int) -> tuple[Tensor, Tensor]:
        with torch.enable_grad():
            values = logits.requires_grad_()[:, :vocab_size].float()
            total = loss(values if model.cap is None else model.cap * torch.tanh(values / model.cap), tokens)
            return total.detach(), torch.autograd.grad(total, logits)[0]

    places = torch.arange(len(hidden), device=hidden.device)
    return summed_loss(hidden, model.head_weight(), places, with_gradient, may_shift=model.cap is None)


def paired_change(before: Array, after: Array) -> dict[str, Any]:
    """Return the change in the mean of a value that each prompt has, with its 95% interval."""
    return asdict(difference([Scored(before[None], after[None], np.ones(len(after)))], paired=True))


def paired_score(measure: str, before: Array, after: Array, **figures: Any) -> Score:
    """Return the score of a value that each held-out prompt has, with what it was before training."""
    sizes = np.ones(len(after))
    # A reward may be negative, where `uncertainty` takes all to be losses.
    shift = min(0.0, 2 * float(after.min()))
    spread = uncertainty(after - shift, sizes)
    spread |= {end: value + shift for end in ("low", "high") if (value := spread[end]) is not None}
    own = {measure: float(after.mean()), **spread, "before": float(before.mean()), "items": len(after)}
    return Score(
        {"task": "replies", **own, "change": paired_change(before, after), **figures}, np.stack([after, sizes])
    )
