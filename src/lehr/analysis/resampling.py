"""Other laws that the same study could have given, from which a law's intervals are read.

A ladder's runs are not independent. The cooldowns of one size share a trunk, and a shape may be a little better or
worse than its parameter count says. So each run's log loss is taken to be the law, plus noise that its size shares,
plus noise of its own. Five sizes are too few to draw from with replacement. The study is therefore simulated anew, and
refitted: a parametric bootstrap. docs/scaling.md has the coverage that this reaches.
"""

from dataclasses import dataclass

import numpy as np

from lehr.analysis.ladder import Levels
from lehr.analysis.scaling_law import NAMES, Array, Law, Problem

# How many times the variance of a size's mean loss exceeds what independent runs would give. Before the residuals are
# seen, each of these is as likely as another. With none below 1, intervals would be too wide where nothing is shared.
_INFLATIONS = np.geomspace(0.02, 1000, 30)
# The likelihood is raised to this power, which was set by simulation. At 1, small ladders' intervals cover up to 99%.
_SHARPENING = 1.5


@dataclass(frozen=True)
class Resampled:
    """Bootstrap samples of a law."""

    laws: Law
    run_noise: Array
    """For each sample, the factor by which one more run's loss is off that sample's law."""


class Noise:
    """What a law's residuals say about the noise that a size's runs share, and about each run's own."""

    def __init__(self, problem: Problem, position: Array, sizes: Levels) -> None:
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


def simulate_studies(problem: Problem, position: Array, sizes: Levels, count: int) -> Resampled:
    """Refit the law to studies that have its losses, with new noise."""
    noise, of_one_more_run = Noise(problem, position, sizes).draw(count, np.random.default_rng(0))
    return Resampled(problem.law(problem.refit(position, noise)), np.exp(of_one_more_run))


def resample_runs(problem: Problem, position: Array, count: int) -> Resampled:
    """Refit the law to runs that are drawn with replacement, as Besiroglu et al. 2024 do. That takes many sizes."""
    random = np.random.default_rng(0)
    residuals, _ = problem.linearised(position)
    equal_chances = np.full(len(residuals), 1 / len(residuals))
    counts = random.multinomial(len(residuals), equal_chances, count).astype(float)  # How often each run is in.
    positions, _ = problem.solve(np.tile(position, (count, 1)), counts)
    return Resampled(problem.law(positions), np.exp(-random.choice(residuals, count)))
