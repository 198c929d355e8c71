"""On-policy distillation (Agarwal et al. 2024), with TRL's default loss.

The student writes a reply to each prompt. At each of its tokens, the loss is the reverse KL divergence from the
teacher's distribution, so the student is corrected where it really goes, and drops what the teacher finds unlikely.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lehr.analysis.intervals import Array
from lehr.analysis.scores import Score
from lehr.data.sft.prompts import Prompt
from lehr.methods.fine_tuning import FineTuning, disable_dropout
from lehr.methods.on_policy import HeldOutReplies, RepliesFeed, Weighted, Writer, loss_of_logits, paired_score
from lehr.model.language_model import Batch, LanguageModel
from lehr.model.loss import rows_at_once
from lehr.params.methods import Distill
from lehr.pipeline.context import Context
from lehr.train.job import idle_loss
from lehr.train.loaders.pairs_feed import collate


def run(context: Context) -> dict[str, Any]:
    """Write the student, with any LoRA adapters merged in, and its divergence on the held-out prompts."""
    settings = Distill.model_validate(context.settings)
    tuning = FineTuning(context, settings)
    disable_dropout(tuning.model)
    teacher, writer = tuning.other_models["teacher"], Writer(tuning, settings)
    objective = partial(distillation_loss, teacher=teacher, temperature=settings.temperature)
    return tuning.tune(tuning.feed(RepliesFeed, writer=writer), objective, HeldOut(writer, teacher))


def reverse_kl(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Sum the divergence over rows of logits. Models of one tokenizer may pad their vocabularies differently."""
    size = min(student.shape[1], teacher.shape[1])
    own, wanted = (logits[:, :size].float() for logits in (student, teacher))
    if temperature != 1:
        own, wanted = own / temperature, wanted / temperature
    own = own.log_softmax(1)
    return (own.exp() * (own - wanted.log_softmax(1))).sum()


def _states(model: LanguageModel, batch: Batch) -> Tensor:
    """Return the hidden states at the labelled tokens. A student may have written one of its padding entries."""
    known = Batch(batch.inputs.clamp_max(model.vocab_size - 1), batch.targets, batch.positions)
    return model.hidden(known).flatten(0, 1)[batch.labelled]


def distillation_loss(
    model: LanguageModel, batch: Batch, teacher: LanguageModel, temperature: float
) -> tuple[Tensor, dict[str, Tensor]]:
    """The objective. The teacher's logits are made from its hidden states, for the student's few rows at a time."""
    if batch.labelled is None:
        return idle_loss(model, batch), {}
    with torch.no_grad():
        states = _states(teacher, batch).to(teacher.head_weight().dtype)

    def loss(logits: Tensor, tokens: Tensor) -> Tensor:
        return reverse_kl(logits, teacher.logits_of(states[tokens]), temperature)

    return loss_of_logits(model, batch, loss), {}


class HeldOut(HeldOutReplies):
    """The divergence on the student's own replies to held-out prompts, in nats a token."""

    def __init__(self, writer: Writer, teacher: LanguageModel) -> None:
        super().__init__(writer)
        self.teacher = teacher

    def scores(self, model: LanguageModel) -> dict[str, float]:
        """Measure it on the fixed sample."""
        return {"divergence": float(self.measure(model, self.tuning.scored_in_training).mean())}

    def score(self, before: Array, after: Array) -> Score:
        """Each prompt counts alike, since its two replies differ in length."""
        return paired_score("nats_per_token", before, after)

    def measure(self, model: LanguageModel, prompts: Sequence[Prompt]) -> Array:
        """Return the mean over each prompt's reply."""
        ranks = self.tuning.context.ranks
        replies = self.writer.replies(model, prompts, self.writer.seeds("held out", count=len(prompts)))
        divergences = torch.zeros(len(prompts), dtype=torch.float64)
        for number in ranks.share(range(len(prompts))):
            batch = collate([[Weighted.after(prompts[number].ids, replies[number].ids)]]).to(ranks.device)
            rows = rows_at_once(model.head_weight())
            for own, wanted in zip(*(_states(each, batch).split(rows) for each in (model, self.teacher)), strict=True):
                divergence = reverse_kl(model.logits_of(own), self.teacher.logits_of(wanted), temperature=1)
                divergences[number] += float(divergence) / len(replies[number].ids)
        return np.array(ranks.gather(divergences.tolist())).sum(0)
