"""The law of mixtures, on arrays: which mixtures to try, the fit, the best weights, and the interval on their gain.

Each score is L = Σ t_j r_j - k log(r_own + ε), where r are the sources' shares. The sum is RegMix's linear model (Liu
et al. 2024), and holds what the sources do for each other. The logarithm is the diminishing return of the score's own
source, which Ye et al. (2024) give an exponential. docs/benchmarks.md compares the three on real text.

For a given ε the law is linear in its coefficients, so hundreds of refits are one product of matrices.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lehr.analysis.intervals import Array, standard_error
from lehr.params.auto_recipe import worth_in_fresh_tokens
from lehr.params.scaled_recipe import HARMLESS_EPOCHS

Indices = NDArray[np.int64]

LARGER = 4
"""The run that checks the advice has this many times the parameters of the small runs, and of their tokens."""
_WIDEST_RATIO = 20  # Between two weights of a mixture that is tried.
_GOLDEN = (5**0.5 - 1) / 2
_OFFSETS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)  # For ε: what the other sources are worth as a score's own.
_UNITS = 1000  # Shares are advised in thousandths.
_DRAWS = 600
_DRAWS_AT_ONCE = 20  # Each has a thousand numbers for each source.

_worth = np.vectorize(worth_in_fresh_tokens, otypes=[float])


def least_mixtures(sources: int) -> int:
    """Return the fewest mixtures for a law: one for each coefficient, and one to tell the noise by."""
    return sources + 3


def determine_a_law(shares: Array) -> bool:
    """Whether some [mixtures, sources] are enough for a law, and vary enough."""
    sources = shares.shape[1]
    # Through three shares of a source, any ε fits equally well. Two sources in a fixed ratio cannot be told apart.
    show_each_bend = all(len(np.unique(column.round(3))) > 3 for column in shares.T)
    are_independent = np.linalg.matrix_rank(shares, tol=1e-3) == sources
    return bool(len(np.unique(shares, axis=0)) >= least_mixtures(sources) and show_each_bend and are_independent)


def spanning_mixtures(sources: int, count: int) -> list[list[float]]:
    """Return the weights of some mixtures, starting with the equal one. A longer list starts with a shorter one.

    They come in sets, in which each source takes each place of one geometric series. So no source is favoured, and
    each is tried at small shares as well as at large ones.
    """
    found = {(1.0,) * sources: None}
    random = np.random.RandomState(0)  # Unlike a Generator's, its draws are the same in every release of numpy.
    for number in range(2 * count):
        weights = np.geomspace(1, _WIDEST_RATIO ** (1 - number * _GOLDEN % 1), sources)
        percentages = [float(f"{weight:.2g}") for weight in 100 * random.permutation(weights) / weights.sum()]
        if len(set(percentages)) > 1:
            found |= dict.fromkeys(tuple(np.roll(percentages, shift).tolist()) for shift in range(sources))
    return [[int(weight) if weight.is_integer() else weight for weight in mixture] for mixture in found][:count]


class Budget(NamedTuple):
    """A run's `tokens`, and the tokens that each source has."""

    tokens: float
    available: Array

    def epochs(self, shares: Array) -> Array:
        """Return how often a mixture reads each source."""
        return shares * self.tokens / self.available

    def fresh(self, shares: Array) -> Array:
        """Return the shares of new text that would teach as much as some shares do, with their repeats."""
        return _worth(shares * self.tokens, self.available) / self.tokens

    @property
    def most_epochs(self) -> float:
        """The most that advice repeats a source. Where all the text is short, the limit leaves room for a choice."""
        return max(HARMLESS_EPOCHS, 2 * self.tokens / self.available.sum())

    @property
    def largest_shares(self) -> Array:
        """The shares at which the sources reach that limit."""
        return np.minimum(1, self.most_epochs * self.available / self.tokens)


class Curve(NamedTuple):
    """A score's law, or one for each of several draws. `source` is the index of the one inside the logarithm."""

    source: Indices
    offset: Array
    linear: Array
    slope: Array

    def returns(self, fresh: Array) -> Array:
        """Return [draws, mixtures]: by how much the own source lowers the score, for [mixtures, sources]."""
        return self.slope[:, None] * np.log(fresh.T[self.source] + self.offset[:, None])

    def score(self, shares: Array, fresh: Array) -> Array:
        """Return [draws, mixtures] for [mixtures, sources]."""
        return self.linear @ shares.T - self.returns(fresh)


def _design(shares: Array, fresh: Array, source: int, offset: float) -> Array:
    return np.column_stack([shares, -np.log(fresh[:, source] + offset)])


def _fit_curves(shares: Array, fresh: Array, losses: Array, own: int | None) -> Curve:
    """Fit each row of [draws, mixtures] by least squares. A score of no source takes the source that fits best."""
    sources = range(shares.shape[1]) if own is None else [own]
    forms = np.array([(source, offset) for source in sources for offset in _OFFSETS])
    designs = np.stack([_design(shares, fresh, int(source), offset) for source, offset in forms])
    coefficients = np.linalg.pinv(designs) @ losses.T  # [forms, coefficients, draws]
    best = ((designs @ coefficients - losses.T) ** 2).sum(1).argmin(0)
    chosen = coefficients[best, :, np.arange(len(losses))]
    return Curve(forms[best, 0].astype(int), forms[best, 1], chosen[:, :-1], chosen[:, -1])


class Advice(NamedTuple):
    """The best `shares`, and by how much they lower the metric from equal ones, with a 95% interval."""

    shares: Array
    gain: float
    low: float
    high: float


class MixtureFit:
    """The laws of some scores, whose weighted mean is the metric."""

    def __init__(self, shares: Array, losses: Array, weights: Array, own: Sequence[int | None], budget: Budget) -> None:
        """`shares` is [mixtures, sources] and `losses` [mixtures, scores]. `own` has each score's source, if any."""
        self.shares, self.losses, self.weights, self.own, self.budget = shares, losses, weights, own, budget
        self._fresh = budget.fresh(shares)
        self.curves = self._refit(losses[None])

    def _refit(self, losses: Array, rows: NDArray[np.bool_] | slice = slice(None)) -> list[Curve]:
        """Return each score's curves through some rows of [draws, mixtures, scores]."""
        shares, fresh = self.shares[rows], self._fresh[rows]
        return [_fit_curves(shares, fresh, losses[:, rows, score], own) for score, own in enumerate(self.own)]

    def predict(self, shares: Array, budget: Budget, curves: Sequence[Curve] = ()) -> Array:
        """Return [mixtures, scores] of the small runs, if they repeated their text as often as `budget` does."""
        fresh = budget.fresh(shares)
        return np.stack([curve.score(shares, fresh)[0] for curve in curves or self.curves], -1)

    def left_out(self) -> Array:
        """Return [mixtures, scores]: each mixture's scores, by the law of all the others."""
        indices = np.arange(len(self.shares))
        refits = [self._refit(self.losses[None], indices != index) for index in indices]
        return np.vstack([self.predict(self.shares[[index]], self.budget, refits[index]) for index in indices])

    def advise(self, target: Budget, items: Sequence[Array] = ()) -> Advice:
        """Return the best mixture for a run of the target's length. `items` has [mixtures, 2, units] for each score.

        The best of a noisy fit looks better than it is. So the fit and the choice are both repeated on simulated
        scores, to see how far each draw's promise is off. That alone corrects too much, so one draw in five keeps
        the advised mixture, as if that had been named beforehand. That share was set by simulation.
        """
        sources = self.shares.shape[1]
        equal = np.full((1, sources), 1 / sources)
        fresh_by_units = target.fresh(np.linspace(0, 1, _UNITS + 1)[:, None])

        def gains(curves: Sequence[Curve], units: Indices) -> Array:
            """Return [draws, mixtures] for [mixtures, sources]."""
            shares = np.vstack([equal, units / _UNITS])
            fresh = np.vstack([target.fresh(equal), np.take_along_axis(fresh_by_units, units, 0)])
            metric = np.tensordot(self.weights, [curve.score(shares, fresh) for curve in curves], 1)
            return metric[:, :1] - metric[:, 1:]

        best = self._best_units(self.curves, target, fresh_by_units)
        promised = gains(self.curves, best).item()
        random = np.random.default_rng(0)
        draws = self._refit(self._simulated(random))
        parts = [slice(start, start + _DRAWS_AT_ONCE) for start in range(0, _DRAWS, _DRAWS_AT_ONCE)]
        in_parts = ([Curve._make(values[part] for values in curve) for curve in draws] for part in parts)
        choices = np.vstack([self._best_units(curves, target, fresh_by_units) for curves in in_parts])
        as_chosen = gains(draws, choices).diagonal() - gains(self.curves, choices)[0]
        as_named = gains(draws, best)[:, 0] - promised

        shares = best[0] / _UNITS
        of_documents = self._error_of_documents(np.vstack([equal, shares]), target, items)
        errors = np.where(np.arange(_DRAWS) % 5, as_chosen, as_named) + of_documents * random.standard_normal(_DRAWS)
        return Advice(shares, *(promised - np.quantile(errors, [0.5, 0.975, 0.025])).tolist())

    def _best_units(self, curves: Sequence[Curve], target: Budget, fresh_by_units: Array) -> Indices:
        """Return [draws, sources]: the mixture with the lowest metric, within the limits.

        The metric is a sum over the sources with diminishing returns, so it is best to take the cheapest units of all.
        """
        draws, sources = curves[0].linear.shape
        costs = np.zeros((draws, sources, _UNITS))
        for weight, curve in zip(self.weights, curves, strict=True):
            costs += weight * curve.linear[..., None] / _UNITS
            costs[np.arange(draws), curve.source] -= weight * np.diff(curve.returns(fresh_by_units))
        costs = np.maximum.accumulate(costs, axis=-1)  # Noise can make returns seem to grow.
        most = np.floor(_UNITS * target.largest_shares)
        least = np.minimum(np.round(_UNITS * self.shares.min(0)), most)  # The law knows nothing below what was tried.
        costs[:, np.arange(_UNITS) < least[:, None]] = -np.inf
        costs[:, np.arange(_UNITS) >= most[:, None]] = np.inf
        cheapest = np.argpartition(costs.reshape(draws, -1), _UNITS - 1)[:, :_UNITS]
        return np.stack([np.bincount(units // _UNITS, minlength=sources) for units in cheapest])

    def _simulated(self, random: np.random.Generator) -> Array:
        """Return [draws, mixtures, scores] around the law, with noise that goes together as the residuals do."""
        fitted = self.predict(self.shares, self.budget)
        count, sources = self.shares.shape
        degrees_of_freedom = count - sources - 2
        root_of_covariance = np.linalg.qr(self.losses - fitted, mode="r")
        noise = random.standard_normal((_DRAWS, count, len(root_of_covariance))) @ root_of_covariance
        # The size of the noise is itself an estimate, as in Student's t.
        return fitted + noise / np.sqrt(random.chisquare(degrees_of_freedom, (_DRAWS, 1, 1)))

    def _error_of_documents(self, pair: Array, target: Budget, items: Sequence[Array]) -> float:
        """Return the standard error that the choice of held-out text gives the difference between two mixtures."""
        variance = 0.0
        for weight, curve, sums in zip(self.weights, self.curves, items, strict=False):
            form = int(curve.source[0]), float(curve.offset[0])
            first, second = _design(pair, target.fresh(pair), *form)
            # The law's difference is a weighted sum of the runs' scores, and so of their bits on each document.
            contrast = (first - second) @ np.linalg.pinv(_design(self.shares, self._fresh, *form))
            variance += (weight * (standard_error(contrast @ sums[:, 0], sums[0, 1]) or 0)) ** 2
        return variance**0.5
