"""Direct preference optimisation (Rafailov et al. 2023), with the sigmoid loss that is TRL's default.

A reply's reward is beta times how much likelier the model has made it, in log-probability summed over its tokens. A
pair's margin is the chosen reply's reward less the rejected one's, and its loss is -log sigmoid(margin).
"""

import hashlib
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lehr.analysis.intervals import Array, Scored, difference, uncertainty
from lehr.analysis.scores import Score
from lehr.console import Progress, say
from lehr.data.corpus.leaks import Indices
from lehr.data.sft.examples import Example
from lehr.data.sft.preferences import PreferencePair
from lehr.disk import digest, read_json, write_json
from lehr.errors import LehrError
from lehr.methods.fine_tuning import FineTuning, disable_dropout
from lehr.model.language_model import Batch, LanguageModel
from lehr.model.loss import differentiable_losses, rows_at_once
from lehr.params.methods import Dpo
from lehr.pipeline.context import Context
from lehr.train.job import Evaluator, idle_loss
from lehr.train.loaders.pairs_feed import PairsFeed, collate, example_losses, pack

_LR_SHARE = 0.1  # Of a supervised fine-tune's. The loss is of sums over replies, so a small change moves it far.
_SIMILAR_LENGTH = 0.8  # Without packing, a pair joins a pass if it is at least this share of the longest there.
_PAIRS_AT_ONCE = 256  # The reference of so many is cached together.
_FIGURES = ("reward_accuracy", "reward_chosen", "reward_rejected")


def run(context: Context) -> dict[str, Any]:
    """Write the tuned model, with any LoRA adapters merged in, and its score on the held-out pairs."""
    settings = Dpo.model_validate(context.settings)
    tuning = FineTuning(context, settings)
    disable_dropout(tuning.model)
    feed = tuning.feed(PreferenceFeed)
    rewards = Rewards(tuning, settings.beta, feed)
    facts = tuning.tune(feed, partial(dpo_loss, beta=settings.beta), rewards, _LR_SHARE)
    return facts | {"reference_seconds": round(rewards.reference_seconds, 3)}


@dataclass(frozen=True, kw_only=True)
class PreferenceBatch(Batch):
    """A batch whose sequences are the two sides of some pairs."""

    reply_lengths: tuple[int, ...]
    """The tokens that carry loss in each sequence, in the order of `labelled`."""
    sides: Tensor
    """[pairs, 2]: the place in that order of each pair's chosen sequence, and of its rejected one."""
    reference: Tensor
    """[pairs, 2]: the log-probabilities of those two replies under the model that training started from."""


class PreferenceFeed(PairsFeed):
    """An item is a pair's index. A pair's loss needs both of its replies, so the two go into the same forward pass."""

    reference: Array
    """The `log_probabilities` of the pairs that the run reaches, under the model as it was given. `Rewards` sets it."""

    def weight(self, items: Sequence[int]) -> float:
        """Count the pairs. The loss is a mean over them, however long their replies are."""
        return len(items)

    def batches(self, items: Sequence[int], micro_batch: int) -> Iterator[Batch]:
        """Yield batches of at most `micro_batch` pairs of like length."""
        group: list[int] = []
        for item in sorted(items, key=self._longer_side, reverse=True):
            if group and (len(group) == micro_batch or not self._suits_a_pass([*group, item])):
                yield self._batch(group)
                group = []
            group.append(item)
        if group:
            yield self._batch(group)

    def _longer_side(self, item: int) -> int:
        return max(len(side.ids) for side in self.examples[item].sides)

    def _suits_a_pass(self, longest_first: list[int]) -> bool:
        width = self._longer_side(longest_first[0])
        max_tokens = self.most // 2  # Only a CPU has a limit. At half of it, one long pair usually sets the peak.
        if width <= self.packed:
            return sum(len(side.ids) for item in longest_first for side in self.examples[item].sides) <= max_tokens
        little_padding = self._longer_side(longest_first[-1]) >= _SIMILAR_LENGTH * width
        return little_padding and 2 * len(longest_first) * width <= max_tokens

    def _batch(self, items: list[int]) -> PreferenceBatch:
        sequences = [side for item in items for side in self.examples[item].sides]
        longest_first = sorted(sequences, key=lambda sequence: len(sequence.ids), reverse=True)
        if len(longest_first[0].ids) <= self.packed:
            rows = pack(longest_first, self.packed)
        else:
            rows = [[sequence] for sequence in sequences]
        laid_out = [sequence for row in rows for sequence in row]
        place = {id(sequence): index for index, sequence in enumerate(laid_out)}
        return PreferenceBatch(
            **vars(collate(rows)),
            reply_lengths=tuple(int(sequence.loss.sum()) for sequence in laid_out),
            sides=torch.tensor([place[id(sequence)] for sequence in sequences]).view(-1, 2),
            reference=torch.from_numpy(self.reference[items]).float(),
        )


def dpo_loss(model: LanguageModel, batch: Batch, beta: float) -> tuple[Tensor, dict[str, Tensor]]:
    """The objective: the summed loss of a batch's pairs, and the sums of their rewards for the log."""
    if not isinstance(batch, PreferenceBatch):
        loss = idle_loss(model, batch)
        return loss, dict.fromkeys(_FIGURES, loss.detach())
    rewards = beta * (_reply_log_probabilities(model, batch)[batch.sides] - batch.reference)  # [pairs, 2]
    chosen, rejected = rewards.unbind(1)
    figures = ((chosen > rejected).sum().float(), chosen.sum(), rejected.sum())
    return -F.logsigmoid(chosen - rejected).sum(), dict(zip(_FIGURES, figures, strict=True))


def _reply_log_probabilities(model: LanguageModel, batch: PreferenceBatch) -> Tensor:
    hidden = model.hidden(batch).flatten(0, 1)[batch.labelled]
    targets = batch.targets.flatten()[batch.labelled]
    head = model.head_weight()
    losses = differentiable_losses(hidden, head, targets, model.cap, rows_at_once(head))
    # `index_add` would sum in another order each time on a GPU, and a resume would not be exact.
    return -torch.stack([reply.sum() for reply in losses.split(list(batch.reply_lengths))])


class Rewards(Evaluator):
    """Scores held-out pairs against the reference: each reply's log-probability under the model as it was given.

    That model is scored once, before the first step, so no second model is ever in memory.
    """

    def __init__(self, tuning: FineTuning, beta: float, feed: PreferenceFeed) -> None:
        self.tuning = tuning
        self.beta = beta
        self.feed = feed
        self.size = len(tuning.scored_in_training)
        self.held_out_reference: dict[int, Array] = {}
        """By the `id` of each held-out pair."""
        self.reference_seconds = 0.0

    def before(self, model: LanguageModel) -> None:
        """Take the reference of the training pairs and of the held-out ones."""
        started, feed = time.perf_counter(), self.feed
        reached = self.tuning.settings.last_step(feed.steps) * feed.batch
        feed.reference = self._reference(model, feed.examples, feed.order[: feed.count], reached)
        self.reference_seconds = time.perf_counter() - started
        if pairs := self.tuning.held_out:
            reference = self._reference(model, pairs, np.arange(len(pairs)), len(pairs))
            self.held_out_reference = dict(zip(map(id, pairs), reference, strict=True))

    def scores(self, model: LanguageModel) -> dict[str, float]:
        """Return the loss on the fixed sample."""
        return {"preferences": _mean_loss(self._margins(model, self.tuning.scored_in_training))}

    def after(self, model: LanguageModel) -> dict[str, Any]:
        """Write the score on all held-out pairs. The evaluation could not take it, as it lacks the reference."""
        if pairs := self.tuning.held_out:
            score = preference_score(self._margins(model, pairs), [pair.key for pair in pairs])
            name, accuracy = self.tuning.context.spec.name, score.figures["accuracy"]
            say(f"{name}: ranks {accuracy:.1%} of {len(pairs):,} held-out pairs right")
            self.tuning.write_score(score)
        return {}

    def _margins(self, model: LanguageModel, pairs: Sequence[PreferencePair]) -> Array:
        """Return by how much each held-out pair's chosen reply is rewarded above its rejected one."""
        reference = np.stack([self.held_out_reference[id(pair)] for pair in pairs])
        rewards = self.beta * (log_probabilities(model, pairs, self.tuning) - reference)
        return rewards[:, 0] - rewards[:, 1]

    def _reference(self, model: LanguageModel, pairs: Sequence[PreferencePair], order: Indices, count: int) -> Array:
        """Return the reference of the first `count` pairs in some order, or a few more. That of the others is NaN."""
        reference = np.full((len(pairs), 2), np.nan)
        starts = range(0, min(count, len(order)), _PAIRS_AT_ONCE)
        progress = Progress(f"{self.tuning.context.spec.name}, its reference", len(starts))
        for done, start in enumerate(starts, 1):
            numbers = np.sort(order[start : start + _PAIRS_AT_ONCE])
            reference[numbers] = self._cached_reference(model, [pairs[number] for number in numbers])
            progress.update(done)
        return reference

    def _cached_reference(self, model: LanguageModel, pairs: Sequence[PreferencePair]) -> Array:
        """Return the reference of some pairs. It is cached, for a resume and for other runs on the same pairs."""
        tuning = self.tuning
        context, ranks = tuning.context, tuning.context.ranks
        examples = _digest_of([side for pair in pairs for side in pair.sides])
        # These decide how the sums round, and a cached result must be the one that this run would compute.
        rounding = [ranks.device.type, tuning.precision, tuning.settings.method, tuning.packed, torch.get_num_threads()]
        key = digest([context.digest("model"), tuning.settings.quantize, examples, rounding])
        file = context.project.work / "cache" / f"reference-{key}.json"
        cached = ranks.lead(lambda: read_json(file) if file.exists() else None)
        if cached is not None:
            return np.array(cached)
        reference = log_probabilities(model, pairs, tuning)
        unscored = np.flatnonzero(~np.isfinite(reference).all(1))
        if len(unscored):
            raise LehrError(
                f"params.yaml: {tuning.key}: some pairs do not fit in memory, or have no finite loss. "
                f"The first is {pairs[unscored[0]].chosen.where}. Try a lower `max_length`."
            )
        ranks.lead(lambda: write_json(file, reference.tolist(), indent=None))
        return reference


def _digest_of(examples: Sequence[Example]) -> str:
    """Return a hash of some examples' ids and loss masks."""
    sha256 = hashlib.sha256()
    for example in examples:
        sha256.update(len(example.ids).to_bytes(8, "little"))
        sha256.update(example.ids.astype("<i4").tobytes())
        sha256.update(example.loss.tobytes())
    return sha256.hexdigest()[:32]


def log_probabilities(model: LanguageModel, pairs: Sequence[PreferencePair], tuning: FineTuning) -> Array:
    """Return [pairs, 2]: the log-probability of each chosen and each rejected reply, or NaN if it does not fit."""
    sequences = [side for pair in pairs for side in pair.sides]
    losses = example_losses(model, sequences, tuning.context.ranks, tuning.packed)
    return -np.array([losses.get(index, np.nan) for index in range(len(sequences))]).reshape(-1, 2)


def _mean_loss(margins: Array) -> float:
    """Return the mean loss of some pairs' margins. It is log 2 before training."""
    return float(np.logaddexp(0, -margins).mean())


def preference_score(margins: Array, prompts: Sequence[int]) -> Score:
    """Score the share of pairs whose chosen reply has the higher reward, and the mean margin by which it has.

    `prompts` has each pair's key. Pairs of one prompt often share a reply, so the intervals are over prompts.
    """
    _, prompt_of_pair = np.unique(np.array(prompts, dtype=np.uint64), return_inverse=True)
    pairs = np.bincount(prompt_of_pair).astype(float)
    right = np.bincount(prompt_of_pair, weights=margins > 0).astype(float)
    spread = uncertainty(right, pairs)
    all_or_none = right.sum() in (0, pairs.sum())
    if all_or_none:  # They show no spread, so each prompt counts as one question.
        spread = uncertainty(right / pairs, np.ones(len(pairs)))
    elif spread["high"] is not None:
        spread["high"] = min(1.0, spread["high"])

    # The model that training started from has a margin of zero on every pair.
    summed_margins = np.bincount(prompt_of_pair, weights=margins).astype(float)[None]
    margin = difference([Scored(np.zeros_like(summed_margins), summed_margins, pairs)], paired=True)
    figures = {
        "task": "preferences",
        "accuracy": float(right.sum() / pairs.sum()),
        **spread,
        "chance": 0.5,
        "items": len(margins),
        "prompts": len(pairs),
        "margin": asdict(margin),
        "loss": _mean_loss(margins),
    }
    return Score(figures, np.stack([right, pairs]))
