"""Fine-tune a model on pairs of a better and a worse reply."""

import hashlib
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from lehr.analysis.intervals import Array
from lehr.analysis.scores import finite
from lehr.console import say
from lehr.data.sft.pairs import Example
from lehr.data.sft.preferences import PreferenceEncoder, PreferencePair
from lehr.data.tokenizer.spare_tokens import require_embeddings
from lehr.disk import digest, read_json, write_json
from lehr.errors import LehrError
from lehr.evaluate.preference_score import SCORE_FILE, preference_loss, preference_score
from lehr.model.language_model import LanguageModel
from lehr.params.tuning import PREFERENCES, Dpo
from lehr.pipeline.context import Context
from lehr.pipeline.stages.shared.tuning_stage import FineTuning
from lehr.train.dpo_loss import disable_dropout, dpo_objective
from lehr.train.loaders.preference_feed import PreferenceFeed, log_probabilities

_LR_SHARE = 0.1  # Of a supervised fine-tune's. The loss is of sums over replies, so a small change moves it far.


def run(context: Context) -> dict[str, Any]:
    """Write the tuned model, with any LoRA adapters merged in, and its score on the held-out pairs."""
    settings = Dpo.model_validate(context.settings)
    tuning = FineTuning(context, settings)
    disable_dropout(tuning.model)
    encoder = PreferenceEncoder(settings, tuning.tokenizer, tuning.max_length)
    training, validation = tuning.read(encoder)
    sequences = (side.ids for pair in training + validation for side in pair.sides)
    require_embeddings(tuning.tokenizer, tuning.model.vocab_size, sequences)
    feed = PreferenceFeed(training, settings.epochs, settings.batch_examples, settings.seed, tuning.packed)
    say(f"{context.spec.name}: {len(training):,} pairs, {len(validation):,} held out; {feed.steps:,} steps")

    rewards = _Rewards(tuning, settings.beta, feed, validation)
    fixed = tuning.scored_in_training(validation)

    def validate(model: LanguageModel) -> dict[str, float]:
        return {PREFERENCES: preference_loss(rewards.margins(model, fixed))}

    facts = tuning.train(
        encoder,
        feed,
        [pair.chosen for pair in validation],
        _LR_SHARE,
        prepare=rewards.take_reference,
        validate=validate if fixed else None,
        validation_size=len(fixed),
        conclude=rewards.write_score if validation else None,
        objective=dpo_objective(settings.beta),
    )
    chosen = [pair.chosen for pair in training]
    facts |= tuning.example_facts(encoder, chosen, len(validation), facts["out_of_memory"])
    return facts | {"reference_seconds": round(rewards.reference_seconds, 3)}


class _Rewards:
    """Holds the reference: the log-probability of every reply under the model that training starts from.

    That model is scored once, before the first step, so no second model is ever in memory.
    """

    def __init__(
        self, tuning: FineTuning, beta: float, feed: PreferenceFeed, validation: Sequence[PreferencePair]
    ) -> None:
        self.tuning = tuning
        self.context = tuning.context
        self.beta = beta
        self.feed = feed
        self.validation = validation
        self.held_out_reference: dict[int, Array] = {}
        """By the `id` of each held-out pair."""
        self.reference_seconds = 0.0

    def take_reference(self, model: LanguageModel) -> None:
        """Score the untrained model. Every rank calls this."""
        started = time.perf_counter()
        self.feed.reference = self._remembered(model, self.feed.pairs)
        self.reference_seconds = time.perf_counter() - started
        if self.validation:
            reference = self._remembered(model, self.validation)
            self.held_out_reference = dict(zip(map(id, self.validation), reference, strict=True))

    def margins(self, model: LanguageModel, pairs: Sequence[PreferencePair]) -> Array:
        """Return by how much each held-out pair's chosen reply is rewarded above its rejected one."""
        reference = np.stack([self.held_out_reference[id(pair)] for pair in pairs])
        rewards = self.beta * (log_probabilities(model, pairs, self.context.ranks, self.tuning.packed) - reference)
        return rewards[:, 0] - rewards[:, 1]

    def write_score(self, model: LanguageModel) -> None:
        """Score the trained model on all held-out pairs, for its evaluation to report. Every rank calls this."""
        score = preference_score(self.margins(model, self.validation), [pair.key for pair in self.validation])
        figures = score.figures
        say(f"{self.context.spec.name}: ranks {figures['accuracy']:.1%} of {figures['items']:,} held-out pairs right")
        if self.context.ranks.leader and score.items is not None:
            stored = {"format": 1, "figures": finite(figures), "items": score.items.tolist()}
            write_json(self.context.out / SCORE_FILE, stored, indent=None)

    def _remembered(self, model: LanguageModel, pairs: Sequence[PreferencePair]) -> Array:
        """Return the reference of some pairs. It is cached, for a resume and for other runs on the same pairs."""
        context, tuning, ranks = self.context, self.tuning, self.context.ranks
        examples = _digest_of([side for pair in pairs for side in pair.sides])
        # These decide how the sums round, and a cached result must be the one that this run would compute.
        rounding = [ranks.device.type, tuning.precision, tuning.settings.method, tuning.packed, torch.get_num_threads()]
        key = digest([context.digest("model"), examples, rounding])
        file = context.project.work / "cache" / f"reference-{key}.json"
        cached = ranks.lead(lambda: read_json(file) if file.exists() else None)
        if cached is not None:
            return np.array(cached)
        reference = log_probabilities(model, pairs, ranks, tuning.packed, f"{context.spec.name}, its reference")
        unscored = np.flatnonzero(~np.isfinite(reference).all(1))
        if len(unscored):
            raise LehrError(
                f"params.yaml: {tuning.key}: {len(unscored):,} pairs do not fit in memory, or have no finite loss. "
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
