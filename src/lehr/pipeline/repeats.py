"""The warning that a model will see a source too many times. The plan gives it, and the stage as it starts."""

from collections.abc import Mapping

from lehr.params.scaled_recipe import HARMLESS_EPOCHS
from lehr.params.training import TrainingConfig

MOST_EPOCHS_WITH_DROPOUT = 40


def repeat_warnings(name: str, config: TrainingConfig, tokens_by_source: Mapping[str, float | None]) -> list[str]:
    """Return a warning for each source of a model's mixture that has too few tokens, of those whose size is known."""
    most_epochs = MOST_EPOCHS_WITH_DROPOUT if config.dropout or config.recipe else HARMLESS_EPOCHS
    total_tokens = config.curve.steps * config.batch_tokens
    total_weight = sum(config.mixture.values())
    warnings = []
    for source, weight in config.mixture.items():
        wanted = total_tokens * weight / total_weight
        available = tokens_by_source.get(source)
        if available and wanted > most_epochs * available:
            epochs = wanted / available
            times = f"{epochs:.1f}" if epochs < 10 else f"{epochs:.0f}"
            warnings.append(f"{name} will repeat {source} about {times} times. More than {most_epochs} helps little.")
    return warnings
