"""The new model that should score best in a given time, and its settings. The rules are those of `recipe: auto`."""

from collections.abc import Callable
from dataclasses import dataclass

from lehr.params import auto_recipe as auto
from lehr.params import scaled_recipe as scaled
from lehr.params.model import Shape
from lehr.pipeline.repeats import MOST_EPOCHS_WITH_DROPOUT

MOST_EPOCHS = 0.8 * MOST_EPOCHS_WITH_DROPOUT


@dataclass(frozen=True)
class Choice:
    """A shape from the ladder, and the tokens to train it on."""

    shape: Shape
    tokens: int


def choose(context: int, text_tokens: float, affordable: Callable[[Shape], int]) -> Choice | None:
    """Pick the shape whose tokens come nearest to the best ratio. `affordable` gives the tokens that fit in the time.

    Returns None if the time is too short for any.
    """
    choices = []
    for layers, width in auto.SHAPES:
        shape = auto.shape_of(layers, width, context)
        in_time = affordable(shape)
        if in_time == 0:
            break
        tokens = min(in_time, round(MOST_EPOCHS * text_tokens))
        imbalance = auto.imbalance(shape, tokens, text_tokens)
        choices.append((abs(imbalance), Choice(shape, tokens)))
        if imbalance < 0:  # Every later shape has fewer tokens for each parameter still.
            break
    return min(choices, key=lambda choice: choice[0])[1] if choices else None


def run_settings(shape: Shape, tokens: int, text_tokens: float, vocab_size: int) -> auto.Values:
    """Return a run's settings for a shape and a length, as params.yaml has them. Each is a plain value.

    Unlike the plan, this knows how long the run is. So it can fit the regularisation to that, and start short.
    """
    batch = scaled.batch_tokens(tokens, shape.context)
    steps = max(1, round(tokens / batch))
    tokens = steps * batch
    epochs = tokens / text_tokens
    lr = scaled.rounded(scaled.learning_rate(tokens, batch))
    size = (tokens, batch, lr, shape.parameters(vocab_size), epochs)
    first_context = 32 if tokens < 2_000_000 else 64
    fits_context = shape.context > first_context and shape.context % first_context == 0
    starts_short = fits_context and tokens <= auto.SHORT_RUN and steps >= 10
    values = {
        "model": {"layers": shape.layers, "width": shape.width, "heads": shape.heads, "feed_forward": shape.hidden},
        "tokens": tokens,
        "batch_tokens": batch,
        "optimizer": {"name": "muon", "lr": lr} | scaled.regularisation(scaled.DECAY_KEYS, *size),
        **scaled.regularisation(scaled.DROPOUT_KEYS, *size),
        "shift_windows": epochs > 1,
        "average_weights": auto.averaging(epochs),
        "short_context": {"context": first_context, "until": 0.8} if starts_short else None,
    }
    return auto.nested(values | auto.shortcuts(tokens) | auto.scoring(tokens, batch))
