"""`recipe: scaled`: the batch size, the learning rate, the weight decay and the dropout that suit a run of any size.

`recipe: auto` builds on these formulas, and docs/training.md gives the evidence for each. A stage applies some of them
itself, so a change to one needs a new revision of that stage.
"""

import math
from collections.abc import Collection
from typing import Literal

from lehr.params.base import Settings

DECAY_KEYS = ("weight_decay", "embedding_decay")
OPTIMIZER_KEYS = ("lr", *DECAY_KEYS)
"""What the recipe sets in the `optimizer` block, unless the user has."""
DROPOUT_KEYS = ("dropout", "embedding_dropout")
HARMLESS_EPOCHS = 4
"""Up to here, repeated text is nearly as good as new text (Muennighoff et al. 2023)."""

# The formulas scale from a run of a million tokens, which is cheap enough to tune well.
_BASE_TOKENS = 1_000_000
_BASE_BATCH = 2048
_BASE_LR = 0.024
_HIGHEST_LR = 0.06
_MOST_EPOCHS = 16  # The weight decay grows no further. Little is known beyond this.
_MOST_SHRINKING = 0.03  # The share of a weight that one step's decay may take.


def _ideal_batch(tokens: int) -> float:
    growing_fast = _BASE_BATCH * (tokens / _BASE_TOKENS) ** (2 / 3)
    # Large runs follow the flatter law of Bergsma et al. 2025, through nanochat's 2^19 tokens a step for 1.3B tokens.
    growing_slowly = 2**19 * (tokens / 1.3e9) ** 0.383
    return min(growing_fast, growing_slowly)


def batch_tokens(tokens: int, context: int) -> int:
    """Return the batch size for a run of so many tokens. It is the context times a power of two, for even shares."""
    sequences = _ideal_batch(tokens) / context
    return context * 2 ** max(0, round(math.log2(sequences)))


def learning_rate(tokens: int, batch: int) -> float:
    """Return Muon's peak learning rate. It is the same at every ideal batch, and a larger batch has less noise."""
    return min(_BASE_LR * (batch / _ideal_batch(tokens)) ** 0.5, _HIGHEST_LR)


def weight_decays(tokens: int, batch: int, lr: float, parameters: int, epochs: float) -> tuple[float, float]:
    """Return the weight decay of the blocks' matrices, and that of the embeddings and the head.

    Decay makes the weights a moving average of the updates. What is chosen here is how many times that average turns
    over in the run: `lr * weight_decay * steps` (Wang and Aitchison 2024).
    """
    on_fresh_text = (tokens / parameters) ** 0.5
    repeats = min(max(epochs, 1), _MOST_EPOCHS)
    turnovers = on_fresh_text * repeats**1.2
    steps = tokens / batch
    # Embeddings and the head gain from decay only when they could learn the text by heart.
    shrinking = (turnovers / steps, (turnovers - on_fresh_text) / steps)
    of_matrices, of_embeddings = (min(each, _MOST_SHRINKING) / lr for each in shrinking)
    return of_matrices, of_embeddings


def dropouts(epochs: float) -> tuple[float, float]:
    """Return the dropout in the blocks, and that of the embeddings. On fresh text, dropout only slows learning."""
    doublings = math.log2(min(max(epochs, 2), _MOST_EPOCHS) / 2)
    return 0.07 * doublings, 0.1 * doublings


def regularisation(
    keys: Collection[str], tokens: int, batch: int, lr: float, parameters: int, epochs: float
) -> dict[str, float]:
    """Return those of the weight decays and the dropouts that `keys` names."""
    values = (*weight_decays(tokens, batch, lr, parameters, epochs), *dropouts(epochs))
    by_key = zip((*DECAY_KEYS, *DROPOUT_KEYS), values, strict=True)
    return {key: rounded(value) for key, value in by_key if key in keys}


class PlannedRecipe(Settings):
    """The recipe of one run, as the plan hands it to the stage. Only the stage knows the text's exact size."""

    name: Literal["scaled"]
    tokens: int
    """The run's length. A cooldown has that of its trunk, whose rates it goes on with."""
    sets: tuple[str, ...]
    """The keys that the user left to the recipe: `batch_tokens`, and those of `OPTIMIZER_KEYS` and `DROPOUT_KEYS`."""

    def values(self, batch: int, written_lr: float | None, parameters: int, epochs: float) -> dict[str, float]:
        """Return the learning rate, and the values of the other keys that were left to it but for the batch size."""
        lr = written_lr or rounded(learning_rate(self.tokens, batch))
        return {"lr": lr} | regularisation(self.sets, self.tokens, batch, lr, parameters, epochs)


def rounded(value: float) -> float:
    """Keep two digits, so that a user can write the same run out by hand, and no machine's last bit of `**` counts."""
    return float(f"{value:.2g}")
