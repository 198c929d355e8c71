"""The runs of a scaling study: whether they can determine a law, and which further runs would help."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lehr.analysis.scaling_law import Array, Problem
from lehr.console import short

Levels = NDArray[np.int64]

_FEWEST_POINTS = 6  # The law has five numbers.
_FEWEST_LEVELS = 3  # Each of the law's two curves takes three points.
_LEVEL_WIDTH = 0.05  # Sizes, or token counts, that are closer than this in their logarithm count as one level.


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
        rows = sorted(_as_row(point) for point in points)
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
            if not self._has_run_near(parameters, tokens):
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

    def _has_run_near(self, parameters: float, tokens: float) -> bool:
        log_distances = np.abs(np.log([self.parameters / parameters, self.tokens / tokens]))  # [2, points]
        return bool((log_distances.max(0) < 0.5).any())


def listed(words: list[str]) -> str:
    """Join words as a sentence does."""
    if len(words) == 1:
        return words[0]
    return f"{', '.join(words[:-1])} and {words[-1]}"


def _as_row(point: Point) -> tuple[float, float, float, float]:
    flops = point.flops or 6 * point.parameters * point.tokens
    return point.parameters, point.tokens, point.loss, flops


def _levels_to_add(values: Array, level_count: int, limit: float) -> list[float]:
    """Return values that would bring the levels to four, or else one more. Those below the others come cheap."""
    highest, lowest = float(values.max()), float(values.min())
    candidates = [highest * 2, lowest / 2, highest * 4, lowest / 4, lowest / 8]
    possible = [value for value in candidates if value < lowest or value <= limit]
    return sorted(possible[: max(1, 4 - level_count)])


def _levels(values: Array) -> Levels:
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
