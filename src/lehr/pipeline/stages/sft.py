"""Fine-tune a model on prompts and completions, or on conversations."""

from typing import Any

from lehr.console import say, warn
from lehr.data.sft.pairs import Encoder, Example
from lehr.data.tokenizer.spare_tokens import require_embeddings
from lehr.evaluate.completions import HeldOutCompletions
from lehr.model.language_model import LanguageModel
from lehr.params.tuning import Sft
from lehr.pipeline.context import Context
from lehr.pipeline.stages.shared.tuning_stage import FineTuning
from lehr.train.loaders.pairs_feed import PairsFeed, completion_loss
from lehr.train.objective import objective_of


def run(context: Context) -> dict[str, Any]:
    """Write the tuned model, with any LoRA adapters merged in."""
    settings = Sft.model_validate(context.settings)
    name, ranks = context.spec.name, context.ranks
    tuning = FineTuning(context, settings)
    encoder = Encoder(settings, tuning.tokenizer, tuning.max_length)
    training, validation = tuning.read(encoder)
    _warn_of_empty_prompts(tuning.key, encoder, training)
    require_embeddings(tuning.tokenizer, tuning.model.vocab_size, (example.ids for example in training + validation))
    feed = PairsFeed(training, settings.epochs, settings.batch_examples, settings.seed, tuning.packed)
    say(f"{name}: {len(training):,} examples, {len(validation):,} held out; {feed.steps:,} steps")
    held_out = HeldOutCompletions(validation, ranks, tuning.packed)
    fixed = tuning.scored_in_training(validation)

    def validate(model: LanguageModel) -> dict[str, float]:
        return {"completion": completion_loss(model, fixed, ranks, tuning.packed)}

    facts = tuning.train(
        encoder,
        feed,
        validation,
        validate=validate if fixed else None,
        validation_size=len(fixed),
        before_and_after=held_out.loss,
        objective=objective_of(settings.objective),
    )
    if facts["status"] == "done":
        facts["completion_loss"] = facts.pop("before_and_after")
        facts |= held_out.facts()
        before, after = facts["completion_loss"]["before"], facts["completion_loss"]["after"]
        if before is not None and after is not None:
            say(f"{name}: the held-out completion loss went from {before:.4f} to {after:.4f}")
    return facts | tuning.example_facts(encoder, training, len(validation), facts["out_of_memory"])


def _warn_of_empty_prompts(key: str, encoder: Encoder, training: list[Example]) -> None:
    settings = encoder.settings
    # An example has no prompt if the loss starts straight after the boundary token.
    bare = [example for example in training if example.loss[1] and example.ids[0] == encoder.tokenizer.boundary]
    if bare and settings.prompt != "":
        warn(f"{key}: {len(bare):,} examples have an empty prompt, and are kept. The first is {bare[0].where}.")
