"""Supervised fine-tuning: the cross-entropy of completions, or of a conversation's replies."""

from typing import Any

from lehr.console import warn
from lehr.methods.fine_tuning import CompletionLoss, FineTuning
from lehr.params.methods import Sft
from lehr.pipeline.context import Context
from lehr.train.job import objective_of
from lehr.train.loaders.pairs_feed import PairsFeed


def run(context: Context) -> dict[str, Any]:
    """Write the tuned model, with any LoRA adapters merged in."""
    settings = Sft.model_validate(context.settings)
    tuning = FineTuning(context, settings)
    if settings.prompt != "":
        _warn_of_empty_prompts(tuning)
    return tuning.tune(tuning.feed(PairsFeed), objective_of(settings.objective), CompletionLoss(tuning))


def _warn_of_empty_prompts(tuning: FineTuning) -> None:
    # An example has no prompt if the loss starts straight after the boundary token.
    bare = [example for example in tuning.training if example.loss[1] and example.ids[0] == tuning.tokenizer.boundary]
    if bare:
        warn(f"{tuning.key}: {len(bare):,} examples have an empty prompt, and are kept. The first is {bare[0].where}.")
