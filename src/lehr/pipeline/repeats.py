"""The warning that a model will see a source too many times. The plan gives it, and the stage as it starts."""

from collections.abc import Mapping

from lehr.params.scaled_recipe import HARMLESS_EPOCHS
from lehr.params.training import TrainingConfig

MOST_EPOCHS_WITH_DROPOUT = 40


def repeat_warnings(name: str, config: TrainingConfig, tokens_by_source: Mapping[str, float | None]) -> list[str]:
    """Return a warning for each source of a model's mixture that has too few tokens, of those whose size is known."""
    if config.dropout or config.recipe:
        most_epochs, outcome = MOST_EPOCHS_WITH_DROPOUT, "more time gains nothing"
    else:
        most_epochs, outcome = HARMLESS_EPOCHS, "a model without dropout learns it by heart, and gets worse on new text"
    return [
        f"{name} will repeat {source} about {shown_epochs(epochs)} times. Beyond {most_epochs}, {outcome}."
        for source, epochs in config.epochs(tokens_by_source).items()
        if epochs > most_epochs
    ]


def shown_epochs(epochs: float) -> str:
    """Write a number of epochs, as every message does."""
    return f"{epochs:.2g}" if epochs < 10 else f"{epochs:.0f}"
