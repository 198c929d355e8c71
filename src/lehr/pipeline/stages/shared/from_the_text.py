"""What a run takes from its training text before the first step: initial weights, and the recipe's values."""

from collections.abc import Mapping

import torch

from lehr.data.tokens.counts import count_bigrams
from lehr.data.tokens.stream import Mixture, Windows
from lehr.model.language_model import LanguageModel
from lehr.params.optimizer import OptimizerSettings
from lehr.params.training import TrainingConfig
from lehr.train import counted_start
from lehr.train.job import Regularisation
from lehr.train.optim.optimizers import with_scaled_rates
from lehr.train.parallel.ranks import Ranks


@torch.no_grad()
def start_from_counts(
    model: LanguageModel, config: TrainingConfig, windows: Mapping[str, Windows], ranks: Ranks
) -> None:
    """Fit the embeddings and the head to the text's bigrams. One rank does, so that all start from the same bits."""
    tables = torch.zeros(2, *model.head_weight().shape)
    if ranks.leader:
        mixture = Mixture(config.mixture, config.data_seed)
        bigrams = count_bigrams(windows, mixture, model.vocab_size, counted_start.COUNTED_TOKENS)
        logits = counted_start.BigramLogits.of(*bigrams, model.vocab_size)
        tables = torch.stack(counted_start.factorise(logits, tables.shape[2], config.seed))
    for module, table in zip(model.token_tables(), ranks.total(tables), strict=True):
        module.weight.copy_(table)


def text_tokens(windows: Mapping[str, Windows]) -> dict[str, float]:
    """Return the exact tokens in an epoch of each source of text."""
    return {source: len(each) * each.context for source, each in windows.items()}


def regularisation(
    config: TrainingConfig, parameters: int, available: Mapping[str, float], step: int
) -> Regularisation:
    """Return the dropouts and the weight decays of the update that leads to a step."""
    now = config.settled(parameters, available, step)
    return Regularisation(
        dropout=now.dropout,
        embedding_dropout=now.embedding_dropout,
        weight_decay=now.optimizer.weight_decay,
        embedding_decay=now.optimizer.embedding_decay,
        dropout_seed=config.seed + step if config.recipe and config.recipe.name == "auto" else None,
    )


def optimizer_settings(config: TrainingConfig) -> OptimizerSettings:
    """Return the `optimizer` block, with the rates that a counted start takes where the user set none."""
    if config.counted_start:
        return with_scaled_rates(config.optimizer, counted_start.LR_SHARES)
    return config.optimizer
