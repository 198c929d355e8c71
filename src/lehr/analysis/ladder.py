"""The runs of a scaling study: whether they can determine a law, which would help, and how noisy they are."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lehr.analysis.intervals import Array
from lehr.analysis.scaling_law import NAMES, Problem
from lehr.console import short

_FEWEST_POINTS = 6  # The law has five numbers.
_FEWEST_LEVELS = 3  # Each of the law's two curves takes three points.
_LEVEL_WIDTH = 0.05  # Sizes, or token counts, that are closer than this in their logarithm count as one level.
# How many times the variance of a size's mean loss exceeds what independent runs would give. Before the residuals are
# seen, each of these is as likely as another. With none below 1, intervals would be too wide where nothing is shared.
_INFLATIONS = np.geomspace(0.02, 1000, 30)
# The likelihood is raised to this power, which was set by simulation. At 1, small ladders' intervals cover up to 99%.
_SHARPENING = 1.5


@dataclass(frozen=True)
class Point:
    """A finished run."""

    parameters: float
    tokens: float
    loss: float
    flops: float | None = None
    """The default is 6 × parameters × tokens."""


class Ladder:
    """Some runs as arrays, in the order of size and then of tokens."""

    def __init__(self, points: Sequence[Point]) -> None:
        # Sorted, the points give the same fit in whatever order they come.
        rows = sorted((p.parameters, p.tokens, p.loss, p.flops or 6 * p.parameters * p.tokens) for p in points)
        self._rows = np.array(rows, dtype=float).reshape(-1, 4)
        self.parameters, self.tokens, self.loss, self.flops = self._rows.T
        self.sizes = _levels(self.parameters)
        """Each run's size, as its rank from 0."""
        self.budgets = _levels(self.tokens)
        """Each run's number of tokens, as its rank from 0."""
        self.size_count = len(np.unique(self.sizes))
        self.budget_count = len(np.unique(self.budgets))

    def only(self, chosen: NDArray[np.bool_]) -> "Ladder":
        """Return some of the runs."""
        return Ladder([Point(*row) for row in self._rows[chosen]])

    def problem(self) -> Problem:
        """Return the task of fitting a law to these runs."""
        return Problem(self.parameters, self.tokens, self.loss)

    def why_undetermined(self) -> list[str]:
        """Return the reasons why these runs cannot determine a law. There are none if they can."""
        different_runs = len(set(zip(self.sizes, self.budgets, strict=True)))
        requirements = (
            ("different runs", different_runs, _FEWEST_POINTS),
            ("model sizes", self.size_count, _FEWEST_LEVELS),
            ("token budgets", self.budget_count, _FEWEST_LEVELS),
        )
        lacking = [f"{needed} {what} (not {count})" for what, count, needed in requirements if count < needed]
        if lacking:
            return [f"It takes {listed(lacking)}."]
        correlation = np.corrcoef(np.log([self.parameters, self.tokens]))[0, 1]
        if abs(correlation) > 0.99:
            return ["Tokens move in step with size, so their effects cannot be told apart."]
        return []

    def advice(self, most_tokens: float = np.inf) -> list[str]:
        """Name the runs that would help most. A wider range pins both terms, and the corners tell them apart."""
        if not len(self.loss):
            return ["Train four sizes, each to four token budgets."]
        advice = []
        smallest_and_longest = (self.parameters.min(), self.tokens.max())
        largest_and_shortest = (self.parameters.max(), self.tokens.min())
        for parameters, tokens in (smallest_and_longest, largest_and_shortest):
            log_distances = np.abs(np.log([self.parameters / parameters, self.tokens / tokens]))  # [2, points]
            if log_distances.max(0).min() >= 0.5:
                advice.append(f"Train the model of {short(parameters)} parameters on {short(tokens)} tokens.")

        new_budgets = _levels_to_add(self.tokens, self.budget_count, most_tokens)
        advice.append(f"Train every size on {listed([short(tokens) for tokens in new_budgets])} tokens as well.")
        new_sizes = self.sizes_to_add()
        noun = "sizes" if len(new_sizes) > 1 else "a size"
        advice.append(f"Add {noun} of about {listed([short(size) for size in new_sizes])} parameters.")
        return advice

    def sizes_to_add(self) -> list[float]:
        """Return the parameter counts that the advice names."""
        return _levels_to_add(self.parameters, self.size_count, np.inf)


def listed(words: list[str]) -> str:
    """Join words as a sentence does."""
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else words[0]


def _levels_to_add(values: Array, level_count: int, limit: float) -> list[float]:
    """Return values that would bring the levels to four, or else one more. Those below the others come cheap."""
    highest, lowest = float(values.max()), float(values.min())
    candidates = [highest * 2, lowest / 2, highest * 4, lowest / 4, lowest / 8]
    possible = [value for value in candidates if value < lowest or value <= limit]
    return sorted(possible[: max(1, 4 - level_count)])


def _levels(values: Array) -> NDArray[np.int64]:
    """Return each value's level: the rank of its group of near-equal values."""
    levels = np.zeros(len(values), int)
    level = -1
    log_of_level_start = -np.inf
    for index in values.argsort():
        log_value = np.log(values[index])
        if log_value > log_of_level_start + _LEVEL_WIDTH:
            level += 1
            log_of_level_start = log_value
        levels[index] = level
    return levels


class Noise:
    """What a law's residuals say about the noise that a size's runs share, and about each run's own.

    A ladder's runs are not independent. The cooldowns of one size share a trunk, and a shape may be a little better
    or worse than its parameter count says. So each run's log loss is taken to be the law, plus both kinds of noise.
    """

    def __init__(self, problem: Problem, position: Array, sizes: NDArray[np.int64]) -> None:
        self._sizes = sizes
        self._runs_of_size = np.bincount(sizes)
        self._residuals, self._jacobian = problem.linearised(position)
        self._degrees_of_freedom = len(sizes) - len(NAMES)

    def draw(self, count: int, random: np.random.Generator) -> tuple[Array, Array]:
        """Return new noise for every run of `count` studies, as [count, runs], and for one more run of each.

        A few sizes say little about the two variances. So each study draws its own, from those that fit the residuals.
        """
        ratios = (_INFLATIONS - 1) / self._runs_of_size.max()  # The shared variance over a run's own.
        squares, log_likelihoods = np.array([self._evidence(ratio) for ratio in ratios]).T
        chances = np.exp(_SHARPENING * (log_likelihoods - log_likelihoods.max()))
        drawn = random.choice(len(ratios), count, p=chances / chances.sum())
        own_deviation = np.sqrt(squares[drawn] / random.chisquare(self._degrees_of_freedom, count))

        independent = random.standard_normal((count, len(self._sizes)))
        shared = self._scale_means(independent, np.sqrt(1 + ratios[drawn, None] * self._runs_of_size))
        of_one_more_run = np.sqrt(1 + ratios[drawn]) * random.standard_normal(count)
        return own_deviation[:, None] * shared, own_deviation * of_one_more_run

    def _evidence(self, ratio: float) -> tuple[float, float]:
        """Return the sum of squares that is left, and the log of the restricted (REML) likelihood."""
        inflation = 1 + ratio * self._runs_of_size
        # Shrinking each size's mean leaves noise that is independent, to which least squares applies.
        columns = self._scale_means(np.vstack([self._jacobian.T, self._residuals]), inflation**-0.5).T
        diagonal = np.abs(np.diag(np.linalg.qr(columns, mode="r"))) + 1e-12
        squares = diagonal[-1] ** 2
        log_determinants = np.log(inflation).sum() + 2 * np.log(diagonal[:-1]).sum()
        return squares, -(log_determinants + self._degrees_of_freedom * np.log(squares)) / 2

    def _scale_means(self, values: Array, factors: Array) -> Array:
        """Multiply each size's mean by its factor, in each row of [rows, runs]. Runs keep their distance from it."""
        first_runs = np.cumsum(self._runs_of_size) - self._runs_of_size  # A ladder is sorted by size.
        means = np.add.reduceat(values, first_runs, axis=1) / self._runs_of_size
        return values + (means * (factors - 1))[:, self._sizes]
