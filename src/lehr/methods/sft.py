"""Supervised fine-tuning: the cross-entropy of completions, or of a conversation's replies."""

import math
from typing import Any

from lehr.console import warn
from lehr.data.sft.examples import Example
from lehr.methods.fine_tuning import CompletionLoss, FineTuning
from lehr.params.methods import Sft
from lehr.pipeline.context import Context
from lehr.pipeline.stages.shared.replay import own_replies
from lehr.train.job import objective_of
from lehr.train.loaders.pairs_feed import PairsFeed


def run(context: Context) -> dict[str, Any]:
    """Write the tuned model, with any LoRA adapters merged in."""
    settings = Sft.model_validate(context.settings)
    tuning = FineTuning(context, settings)
    if settings.prompt != "":
        _warn_of_empty_prompts(tuning)
    feed = tuning.feed(PairsFeed, replay=_replay(tuning, settings), replayed=tuning.pace.replayed)
    return tuning.tune(feed, objective_of(settings.objective), CompletionLoss(tuning))


def _replay(tuning: FineTuning, settings: Sft) -> list[Example]:
    """Each epoch gets other replies, for as long as there are more prompts."""
    count = math.ceil(tuning.pace.replayed * tuning.pace.epochs)
    if not count:
        return []
    return own_replies(tuning, tuning.encoder.chat, count, tuning.encoder.limit, if_it_chats=settings.replay == "auto")


def _warn_of_empty_prompts(tuning: FineTuning) -> None:
    # An example has no prompt if the loss starts straight after the boundary token.
    bare = [example for example in tuning.training if example.loss[1] and example.ids[0] == tuning.tokenizer.boundary]
    if bare:
        warn(f"{tuning.key}: {len(bare):,} examples have an empty prompt, and are kept. The first is {bare[0].where}.")
