"""`recipe: auto`: the settings that suit a text and a model. The plan and `lehr size` both choose by these rules.

The plan applies them to a model's usual length, which follows from the text and the model alone. It never applies them
to the `tokens` that the user wrote, so a longer run takes the same steps as a shorter one, up to where that one decays.
docs/training.md and docs/continued-pretraining.md have the rules as tables, and docs/benchmarks.md the runs that they
were set by.
"""

import math
from collections.abc import Callable
from itertools import pairwise
from typing import Any, Literal

from lehr.params import scaled_recipe as scaled
from lehr.params.base import Settings
from lehr.params.model import Shape

Values = dict[str, Any]

# Layers and width. Each has about 1.5 times the parameters of the one before, and the largest 2 times.
SHAPES = (
    *((1, 32), (1, 48), (1, 64), (2, 64), (2, 80), (2, 96), (3, 96), (3, 128), (4, 128), (4, 160), (5, 192)),
    *((5, 256), (7, 256), (8, 320), (8, 384), (9, 448), (10, 512), (12, 640), (12, 768), (16, 896), (20, 1024)),
    *((24, 1280), (24, 1792), (28, 2304)),
)
RUN_EPOCHS = 16
"""The most epochs that a new model takes, unless the user asks for more."""
USEFUL_EPOCHS = 8
"""On 0.3 and 0.6 MB of novels, twice as many scored little better."""
PHASE_EPOCHS = scaled.HARMLESS_EPOCHS
LONGEST_RUN = 10_000_000
"""Tokens. A larger run is for the user to ask for, as this one already takes a laptop a quarter of an hour."""
LONGEST_ON_A_DOWNLOAD = 2_000_000
DOWNLOADED_CONTEXTS = (128, 2048)
"""The range of a phase's default context. Many downloads claim 128,000 tokens, which is too long for a default."""
SHORT_RUN = 20_000_000
"""Tokens. The shortcuts for short runs have not been tried on longer ones."""
_ONE_EPOCH_TEXT = 32_000_000  # Less text is repeated, by the square root of how much less it is.
_ONE_EPOCH_ON_A_DOWNLOAD = 250_000
_SMALL_WIDTH = 192  # Up to here, small heads and a narrow feed-forward learn more in a second.
_REPEATS_WORTH = 15  # However often a text is repeated, that adds at most this many times its size.
_CHINCHILLA = 20  # Tokens per parameter.
_TUNING_SHARE = 0.15  # From novels to plays, higher rates learnt the plays no better, and forgot far more.
_SCORES_IN_A_RUN = 8
_EARLY_STEPS = (4, 16, 64, 256)


def run_tokens(text_tokens: float, written_size: int = 0) -> int:
    """Return the usual length of a new model's training. A large shape of the user's own gets what it needs.

    `written_size` is the non-embedding parameters of such a shape.
    """
    tokens = min(math.sqrt(text_tokens * _ONE_EPOCH_TEXT), LONGEST_RUN)
    tokens = max(tokens, _CHINCHILLA * written_size)
    return _round_count(min(tokens, RUN_EPOCHS * text_tokens))


def phase_tokens(text_tokens: float, is_download: bool) -> int:
    """Return the usual length of a phase. A trained model needs few passes, and forgets more with each."""
    if is_download:
        tokens = min(max(text_tokens, math.sqrt(text_tokens * _ONE_EPOCH_ON_A_DOWNLOAD)), LONGEST_ON_A_DOWNLOAD)
    else:
        tokens = run_tokens(text_tokens)
    return _round_count(min(tokens, PHASE_EPOCHS * text_tokens))


def _round_count(tokens: float) -> int:
    return max(1, round(scaled.rounded(tokens)))


def context_for(text_tokens: float, shortest: int, longest: int) -> int:
    """Return the power of two that cuts a text into at least 64 sequences, within these limits."""
    fitting = 2 ** max(0, int(text_tokens / 64).bit_length() - 1)
    return min(max(fitting, shortest), longest)


def shape_of(layers: int, width: int, context: int) -> Shape:
    """Return a shape in the proportions that suit its width."""
    if width > _SMALL_WIDTH:
        return Shape(layers=layers, width=width, heads=width // 64, feed_forward=3 * width, context=context)
    heads = max(1, width // 32)
    return Shape(layers=layers, width=width, heads=heads, feed_forward=2 * width, context=context)


def worth_in_fresh_tokens(tokens: float, text_tokens: float) -> float:
    """Return how much new text would teach as much as so many tokens of this text (Muennighoff et al. 2023)."""
    if tokens <= text_tokens:
        return tokens
    repeats = tokens / text_tokens - 1
    return text_tokens * (1 + _REPEATS_WORTH * (1 - math.exp(-repeats / _REPEATS_WORTH)))


def imbalance(non_embedding_parameters: int, tokens: int, text_tokens: float) -> float:
    """Return the logarithm of a run's tokens per non-embedding parameter, over the best such ratio.

    The best ratio is 6 at a million tokens, and rises to Chinchilla's 20 at billions.
    """
    fresh_tokens = worth_in_fresh_tokens(tokens, text_tokens)
    best_ratio = min(_CHINCHILLA, 6 * (fresh_tokens / 1e6) ** 0.15)
    return math.log(fresh_tokens / non_embedding_parameters / best_ratio)


def completed_shape(written: Shape, text_tokens: float, context: int, size_of: Callable[[Shape], int]) -> Shape:
    """Return a `model` block with the sizes that the user left out. `size_of` counts non-embedding parameters."""
    values = written.model_dump(exclude_unset=True)
    if "width" in values:  # Its heads and its feed-forward then have their plain defaults.
        layers, _ = min(SHAPES, key=lambda size: abs(size[1] - written.width))
        chosen = {"layers": layers}
    else:
        tokens = run_tokens(text_tokens)
        ladder = [shape_of(layers, width, context) for layers, width in SHAPES]
        # Where the text and not the time is the limit, a regularised model gains from being a little larger.
        headroom = math.log(1.25) if tokens > USEFUL_EPOCHS * text_tokens else 0
        best = min(ladder, key=lambda shape: abs(imbalance(size_of(shape), tokens, text_tokens) + headroom))
        heads = written.heads or _multiple_of(written.kv_heads or 1, best.query_heads)
        # Rotary positions turn a head's channels in pairs, and ternary weights share their scales in whole groups.
        width = _multiple_of(math.lcm(2 * heads, written.group if written.weights == "ternary" else 1), best.width)
        chosen = {"layers": best.layers, "width": width, "heads": heads, "feed_forward": 2 * width}
        values = {key: value for key, value in values.items() if value is not None}
    # Every letter of the pattern gets a layer, and a codebook lies between two.
    chosen["layers"] = max(chosen["layers"], len(written.pattern), 2 if written.codebook else 1)
    return Shape.model_validate(chosen | {"context": context} | values)


def _multiple_of(factor: int, least: int) -> int:
    return factor * math.ceil(least / factor)


def batch_tokens(tokens: int, context: int) -> int:
    """Return the batch size for a usual length. It errs on the small side, which also suits a shorter run."""
    return scaled.batch_tokens(max(1, tokens // 2), context)


def averaging(epochs: float) -> float | None:
    """Return `average_weights`. An average gains only where the text is repeated."""
    return 0.99 if epochs > scaled.HARMLESS_EPOCHS else None


def shortcuts(tokens: int) -> Values:
    """Return the settings by which the races are won, or for a long run, their plain values. The keys are dotted."""
    is_short = tokens <= SHORT_RUN
    return {
        "counted_start": is_short,
        "sampled_softmax": {} if is_short else None,
        "optimizer.momentum": 0.9 if is_short else 0.95,
        "optimizer.orthogonal_steps": 3 if is_short else 5,
    }


def scoring(tokens: int, batch: int) -> Values:
    """Return when to score a model that trains on about so many tokens, and on how much text."""
    interval = max(1, tokens // batch // _SCORES_IN_A_RUN)
    # Scoring then takes about a twentieth of the tokens, and so a sixtieth of the time.
    eval_tokens = min(32_768, max(2048, tokens // (20 * _SCORES_IN_A_RUN)))
    return {"eval_every": interval * batch, "eval_tokens": eval_tokens}


def with_early_scores(eval_every: int, batch: int) -> list[Values]:
    """Return a table that also scores a few early steps. A text that is mostly copies is learnt by heart early."""
    marks = [step * batch for step in _EARLY_STEPS if step * batch < eval_every]
    rows = [{"every": mark - previous, "until": mark} for previous, mark in pairwise([0, *marks])]
    return [*rows, {"every": eval_every}]


def tuning_rate(parameters: int) -> float:
    """Return AdamW's rate for a trained model: 5e-5 at 135M parameters, and 1e-5 at 7B."""
    return scaled.rounded(min(5e-5 * (parameters / 135e6) ** -0.4, 1e-3))


def muon_tuning_rate(parameters: int, tokens: int, batch: int) -> float:
    """Return Muon's rate for one of lehr's trained models: a share of a full training's, at the phase's batch."""
    return scaled.rounded(_TUNING_SHARE * scaled.learning_rate(max(tokens, _CHINCHILLA * parameters), batch))


class AutoRecipe(Settings):
    """What the plan leaves to the stage, which alone knows the text's exact size."""

    name: Literal["auto"]
    tokens: int
    """The model's usual length."""
    sets: tuple[str, ...]
    """The dotted keys that the user left to the recipe, apart from the length, the model's size and bookkeeping."""
    follows: tuple[str, ...]
    """Those of the weight decays and the dropouts that rise with the epochs."""

    def values(self, batch: int, lr: float | None, parameters: int, tokens: int, text_tokens: float) -> Values:
        """Return the values of `follows` after so many tokens: those of a run whose epochs end at the next doubling."""
        doublings = math.ceil(math.log2(max(1, tokens / text_tokens)))
        epochs = min(2**doublings, RUN_EPOCHS)
        length = math.ceil(epochs * text_tokens if doublings else min(self.tokens, text_tokens))
        # Weights that learn more slowly than usual must also decay more slowly.
        lr = max(lr or 0, scaled.learning_rate(self.tokens, batch))
        return scaled.regularisation(self.follows, length, batch, lr, parameters, epochs)


def nested(dotted: Values) -> Values:
    """Turn keys such as `optimizer.lr` into blocks, as params.yaml has them."""
    values: Values = {}
    for key, value in dotted.items():
        block, _, name = key.rpartition(".")
        place = values.setdefault(block, {}) if block else values
        place[name] = value
    return values
