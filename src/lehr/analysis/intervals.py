"""Standard errors of scores, and intervals on the difference between two groups of models.

Every score is a ratio of sums over items: bits over bytes for passages, right answers over ones for a task.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]

_BLOCKS = 32


def standard_error(values: Array, sizes: Array) -> float | None:
    """Return the standard error of sum(values) / sum(sizes), had the items been drawn afresh. It is never zero.

    One item has none, and neither do copies of one document.
    """
    if len(sizes) <= 1:
        return None
    if _are_answers(values, sizes) and values.min() == values.max():
        # Answers that are all right or all wrong show no spread. Agresti and Coull (1998) add two of each kind.
        accuracy = (values.sum() + 2) / (len(values) + 4)
        return float(np.sqrt(accuracy * (1 - accuracy) / (len(values) + 4)))
    error = float(np.sqrt((_influence(values, sizes) ** 2).sum()))
    return None if is_rounding(error, values.sum() / sizes.sum()) else error


def by_unit(items: Array, sizes: Array, documents: NDArray[Any] | None) -> Array:
    """Sum [..., passages] into the units that an interval takes to be independent.

    A document's passages resemble each other, so a unit is a whole document. Only one that makes up much of the text is
    cut into stretches, since a few documents would otherwise give no interval, or one too wide to tell anything.
    """
    if documents is None or not len(sizes):
        return items
    starts_document = np.r_[True, documents[1:] != documents[:-1]]
    bytes_before = np.cumsum(sizes) - sizes
    offset_in_document = bytes_before - np.maximum.accumulate(bytes_before * starts_document)
    stretch = offset_in_document // (sizes.sum() / _BLOCKS)
    starts_unit = starts_document | np.r_[True, stretch[1:] != stretch[:-1]]
    return np.add.reduceat(items, np.flatnonzero(starts_unit), axis=-1)


def uncertainty(values: Array, sizes: Array, documents: NDArray[Any] | None = None) -> dict[str, float | None]:
    """Return a score's `stderr`, and its 95% interval from `low` to `high`. What the items cannot tell is None.

    `documents` gives each item's document, where the items are passages.
    """
    from scipy.special import betaincinv, stdtrit

    values, sizes = by_unit(np.stack([values, sizes]), sizes, documents)
    error = standard_error(values, sizes)
    low = high = None
    if _are_answers(values, sizes):  # Clopper and Pearson's interval holds for any number of questions.
        right = values.sum()
        wrong = len(values) - right
        low = float(betaincinv(right, wrong + 1, 0.025)) if right else 0.0
        high = float(betaincinv(right + 1, wrong, 0.975)) if wrong else 1.0
    elif error is not None:
        score = float(values.sum() / sizes.sum())
        margin = float(stdtrit(_degrees_of_freedom(sizes), 0.975)) * error
        low, high = max(0.0, score - margin), score + margin  # No loss is below zero.
    return {"stderr": error, "low": low, "high": high}


def pooled(items: Array) -> list[list[Any]]:
    """Sum [2, items] into blocks of neighbours: few enough for JSON, and still enough for a paired interval."""
    count = items.shape[1]
    starts = np.unique(np.arange(_BLOCKS) * count // _BLOCKS)
    return [[float(f"{total:.8g}") for total in row] for row in np.add.reduceat(items, starts, axis=1)]


def is_rounding(spread: float, score: float) -> bool:
    """Whether a standard error is so small beside its score that it shows only float32's rounding."""
    return spread <= 1e-7 * abs(score)


def _are_answers(values: Array, sizes: Array) -> bool:
    """Whether the items are questions, each answered right or wrong."""
    return bool((sizes == 1).all() and np.isin(values, (0, 1)).all())


def _degrees_of_freedom(sizes: Array) -> float:
    """Items of unequal sizes count as fewer, by Kish's effective sample size."""
    effective_items = sizes.sum() ** 2 / (sizes**2).sum()
    return max(1.0, float(effective_items) - 1)


def _influence(values: Array, sizes: Array) -> Array:
    """Return each item's pull on the ratio. `values` is [items] or [seeds, items], and so is the result.

    A long item draws the ratio to itself, which shrinks its residual. The root undoes that, as in the HC2 estimator
    (MacKinnon and White 1985).
    """
    share = sizes / sizes.sum()
    residuals = values - values.sum(-1, keepdims=True) * share
    return residuals / (sizes.sum() * np.sqrt(1 - share))


@dataclass(frozen=True)
class Scored:
    """Two groups of models on the same items of one evaluation. A group's models differ only in their seeds."""

    first: Array
    """[seeds, items]: each item's bits, or its 0 or 1."""
    second: Array
    """[seeds, items]"""
    sizes: Array
    """[items]: each item's bytes, or 1."""
    weight: float = 1.0
    """Its part in a mean over several sets."""


@dataclass(frozen=True)
class Difference:
    """The second group's mean score less the first's, with a 95% interval if anything was seen to vary."""

    value: float
    low: float | None = None
    high: float | None = None
    over: list[str] = field(default_factory=list)
    """What the interval covers: `documents`, `seeds` or both."""


class _Variance(NamedTuple):
    """The variance that one source of noise gives a difference. With no degrees of freedom, it is unknown."""

    variance: float
    degrees_of_freedom: float


def difference(sets: Sequence[Scored], paired: bool) -> Difference:
    """Compare the mean score over some evaluation sets. `paired` says that the groups' rows have the same seeds.

    Seeds and items are crossed random effects. The spread between seeds already holds the noise of one model on one
    item, so that noise is taken out of the spread between items.
    """
    first_by_seed, second_by_seed = _scores_by_seed(sets)
    value = float(second_by_seed.mean() - first_by_seed.mean())

    has_several_items = [len(scored.sizes) > 1 for scored in sets]
    if any(has_several_items) and not all(has_several_items):
        # One item shows no spread. To count its set's as zero would let less evidence give a narrower interval.
        return Difference(value)

    of_accuracies = all(_has_questions(scored) for scored in sets)
    if of_accuracies:
        sets = [_with_two_disagreements(scored) for scored in sets]
        first_by_seed, second_by_seed = _scores_by_seed(sets)
    total_weight = sum(scored.weight for scored in sets)
    sources = {
        "documents": [
            _variance_from_items(scored, paired, scored.weight / total_weight)
            for scored in sets
            if len(scored.sizes) > 1
        ],
        "seeds": [_variance_from_seeds(first_by_seed[:, None], second_by_seed[:, None], paired)],
    }
    over = [name for name, found in sources.items() if found and found[0].degrees_of_freedom]
    known = [source for name in over for source in sources[name]]
    error = float(np.sqrt(sum(source.variance for source in known)))
    if is_rounding(error, first_by_seed.mean()):  # An interval of no width would claim certainty.
        return Difference(value)

    centre = float(second_by_seed.mean() - first_by_seed.mean())
    margin = _critical_value(known) * error
    low, high = centre - margin, centre + margin
    if of_accuracies:
        low, high = max(-1.0, low), min(1.0, high)
    return Difference(value, low, high, over)


def mean_interval(sets: Sequence[Array], weights: Iterable[float] = (1,)) -> tuple[float | None, float | None]:
    """Return the 95% interval of the weighted mean score over some sets, each of which is [seeds, 2, items]."""
    from_zero = [
        Scored(np.zeros_like(items[:, 0]), items[:, 0], items[0, 1], weight)
        for items, weight in zip(sets, weights, strict=True)
    ]
    found = difference(from_zero, paired=True)
    return found.low, found.high


def _scores_by_seed(sets: Sequence[Scored]) -> tuple[Array, Array]:
    """Return each group's [seeds] scores, averaged over the sets."""
    weights = [scored.weight for scored in sets]
    first = np.average([scored.first.sum(1) / scored.sizes.sum() for scored in sets], 0, weights)
    second = np.average([scored.second.sum(1) / scored.sizes.sum() for scored in sets], 0, weights)
    return first, second


def _has_questions(scored: Scored) -> bool:
    several = len(scored.sizes) > 1  # A lone item may stand for a whole score.
    return several and _are_answers(scored.first, scored.sizes) and _are_answers(scored.second, scored.sizes)


def _with_two_disagreements(scored: Scored) -> Scored:
    """Add a question that only the first group gets right, and one that only the second does.

    Two models often agree on all of a few questions, which does not prove them equal. Bonett and Price (2012) mend
    the interval in this way.
    """
    first = np.hstack([scored.first, np.tile([1.0, 0.0], (len(scored.first), 1))])
    second = np.hstack([scored.second, np.tile([0.0, 1.0], (len(scored.second), 1))])
    return Scored(first, second, np.ones(len(scored.sizes) + 2), scored.weight)


def _critical_value(sources: Sequence[_Variance]) -> float:
    """Return the number of standard errors in half of a 95% interval, from Student's t.

    Satterthwaite's usual rule covers too rarely with few seeds, since seeds that agree by chance also lose their say
    in the degrees of freedom.
    """
    from scipy.special import stdtrit

    total = sum(source.variance for source in sources)
    if min(source.degrees_of_freedom for source in sources) < 2:
        # With two seeds or items, only Cochran and Cox's wider rule holds: each source's t, weighted by its variance.
        return float(sum(stdtrit(degrees, 0.975) * variance / total for variance, degrees in sources))
    # Satterthwaite squares each share. The lower power was set by simulation.
    terms = [(variance / total) ** (2 - 1.3 / degrees) / degrees for variance, degrees in sources]
    return float(stdtrit(1 / sum(terms), 0.975))


def _variance_from_items(scored: Scored, paired: bool, weight: float) -> _Variance:
    """Return the variance that the choice of one set's items gives a mean in which that set has some weight."""
    first = _influence(scored.first, scored.sizes)  # [seeds, items]
    second = _influence(scored.second, scored.sizes)
    spread = ((second.mean(0) - first.mean(0)) ** 2).sum()
    seed_noise = _variance_from_seeds(first, second, paired).variance
    return _Variance(max(0.0, spread - seed_noise) * weight**2, _degrees_of_freedom(scored.sizes))


def _variance_from_seeds(first: Array, second: Array, paired: bool) -> _Variance:
    """Return the variance that seeds give a difference of means. Each group is [seeds, columns], and columns add up."""
    groups = [second - first] if paired else [first, second]
    degrees_of_freedom = sum(len(group) - 1 for group in groups)
    if degrees_of_freedom == 0:
        return _Variance(0.0, 0.0)
    sum_of_squares = sum(((group - group.mean(0)) ** 2).sum() for group in groups)
    pooled_variance = sum_of_squares / degrees_of_freedom
    variance_of_mean = pooled_variance * sum(1 / len(group) for group in groups)
    return _Variance(float(variance_of_mean), degrees_of_freedom)
