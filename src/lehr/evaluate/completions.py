"""A fine-tune's loss on its held-out completions, before and after training, with an interval on the change."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from lehr.analysis.intervals import Array, Scored, difference, pooled, standard_error
from lehr.data.sft.pairs import Example
from lehr.model.language_model import LanguageModel
from lehr.train.loaders.pairs_feed import example_losses
from lehr.train.parallel.ranks import Ranks


class HeldOutCompletions:
    """Scores the same examples twice, and keeps each one's loss so that the two scores can be paired."""

    def __init__(self, examples: Sequence[Example], ranks: Ranks, packed: int) -> None:
        self.examples = examples
        self.ranks = ranks
        self.packed = packed
        self._measured: list[Array] = []

    def loss(self, model: LanguageModel) -> float | None:
        """Return the mean loss, in nats a token, or None if there is no finite one. Every rank calls this."""
        nats, tokens = example_losses(model, self.examples, self.ranks, self.packed)
        if not tokens.sum() or not np.isfinite(nats).all():
            return None
        self._measured.append(np.stack([nats, tokens]))
        return float(nats.sum() / tokens.sum())

    def facts(self) -> dict[str, Any]:
        """Return the standard errors of the two losses, and the second less the first with its 95% interval."""
        if len(self._measured) != 2:
            return {}
        (before, tokens), (after, tokens_after) = self._measured
        errors = {"before": standard_error(before, tokens), "after": standard_error(after, tokens_after)}
        if not np.array_equal(tokens, tokens_after):  # Some examples fitted in memory only once.
            return {"completion_stderr": errors}
        change = difference([Scored(before[None], after[None], tokens)], paired=True)
        blocks = pooled(self._measured[1])  # For comparing this fine-tune with another on the same examples.
        return {"completion_stderr": errors, "completion_change": asdict(change), "completion_blocks": blocks}
