"""The Chinchilla scaling law, and the optimiser that fits it (Hoffmann et al. 2022, approach 3).

The loss of a model of N parameters after D tokens is L = E + A / N^alpha + B / D^beta.
"""

from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from lehr.analysis.intervals import Array

DELTA = 1e-3
"""Where the Huber loss on log loss turns from a square into a line."""
NAMES = ("E", "A", "B", "alpha", "beta")
EXPONENT_LIMITS = (0.01, 4.0)

# The optimiser moves a position of five numbers: log E, the log of the size term and of the token term at the mean
# point, alpha and beta. The points' geometric mean loss is the unit, so the same limits suit any study.
_LOWEST = np.array([-12, -12, -12, EXPONENT_LIMITS[0], EXPONENT_LIMITS[0]])
_HIGHEST = np.array([2, 2, 2, EXPONENT_LIMITS[1], EXPONENT_LIMITS[1]])
_MAX_STEPS = 400
_CELLS_AT_ONCE = 1 << 16  # Fits times points: what stays in a CPU's cache.


@dataclass(frozen=True)
class Law:
    """One law or, with arrays for its five numbers, one for each bootstrap sample."""

    E: Any
    A: Any
    B: Any
    alpha: Any
    beta: Any

    def loss(self, parameters: Any, tokens: Any) -> Any:
        """Return the loss of a model of that size after that many tokens."""
        return self.E + self.A * parameters**-self.alpha + self.B * tokens**-self.beta

    def optimal(self, budget: float, power: float = 1) -> tuple[Any, Any]:
        """Return the compute-optimal parameters N and tokens D: the best of those with N^power × D = budget."""
        # This is where the loss's derivative along the budget is zero.
        balance = np.log(self.alpha * self.A / (power * self.beta * self.B))
        log_parameters = (balance + self.beta * np.log(budget)) / (self.alpha + power * self.beta)
        # There must be at least one parameter and one token.
        parameters = np.exp(np.clip(log_parameters, 0, np.log(budget) / power))
        return parameters, budget / parameters**power


class Problem:
    """The points that a law is fitted to. `Fit` solves it many times over: from many starts, and for the bootstrap."""

    def __init__(self, parameters: Array, tokens: Array, loss: Array) -> None:
        logs = np.log([parameters, tokens, loss])  # [3, points]
        self._mean_logs = logs.mean(1)
        self._log_parameters, self._log_tokens, self.log_loss = logs - self._mean_logs[:, None]

    def best(self) -> Array:
        """Return the position with the lowest summed Huber loss, from a grid of starts."""
        floors = (0.2, 0.6, 0.9)  # E, as a share of the mean loss.
        size_shares = (0.25, 0.75)  # The size term's share of the rest.
        exponents = (0.1, 0.3, 0.6, 1.2)
        starts = []
        for floor, size_share, alpha, beta in product(floors, size_shares, exponents, exponents):
            terms = [floor, (1 - floor) * size_share, (1 - floor) * (1 - size_share)]
            starts.append([*np.log(terms), alpha, beta])
        minima, costs = self.solve(np.array(starts), self.log_loss)
        return minima[costs.argmin()]

    def law(self, positions: Array) -> Law:
        """Turn one position, or [fits, 5], into a law in the points' own units."""
        log_floor, log_size_term, log_token_term, alpha, beta = positions.T
        mean_log_parameters, mean_log_tokens, mean_log_loss = self._mean_logs
        return Law(
            E=np.exp(log_floor + mean_log_loss),
            A=np.exp(log_size_term + mean_log_loss + alpha * mean_log_parameters),
            B=np.exp(log_token_term + mean_log_loss + beta * mean_log_tokens),
            alpha=alpha,
            beta=beta,
        )

    def solve(self, starts: Array, log_loss: Array, counts: Any = 1.0) -> tuple[Array, Array]:
        """Return the minimum, [fits, 5], that each start leads to, and its cost.

        `counts` says how often each point counts. It and `log_loss` may have a row for each fit.
        """
        shape = (len(starts), len(self.log_loss))
        data = np.stack([np.broadcast_to(log_loss, shape), np.broadcast_to(counts, shape)])
        fits_at_once = max(1, _CELLS_AT_ONCE // len(self.log_loss))
        chunks = [slice(first, first + fits_at_once) for first in range(0, len(starts), fits_at_once)]
        minima, costs = zip(*(self._descend(starts[chunk], data[:, chunk]) for chunk in chunks), strict=True)
        return np.concatenate(minima), np.concatenate(costs)

    def linearised(self, position: Array) -> tuple[Array, Array]:
        """Return how far a position's log losses are above the points', and their derivatives as [points, 5]."""
        log_loss, jacobian = self._log_loss_and_jacobian(position[None])
        return log_loss[0] - self.log_loss, jacobian[0].T

    def _descend(self, starts: Array, data: Array) -> tuple[Array, Array]:
        """Run Levenberg-Marquardt with reweighting, on all fits at once: a thousand calls of scipy take far longer.

        `data` is [2, fits, points]: the log losses to fit, and how often each counts.
        """
        positions = starts.copy()
        costs = self._cost(starts, data)
        damping = np.full(len(starts), 1e-3)
        active = np.arange(len(starts))  # The fits that have not converged.
        for _ in range(_MAX_STEPS):
            new_positions, new_costs = self._best_trial(positions[active], data[:, active], damping[active])
            gain = costs[active] - new_costs
            improved = gain > 0
            positions[active[improved]] = new_positions[improved]
            costs[active[improved]] = new_costs[improved]
            damping[active] = np.maximum(damping[active] * np.where(improved, 0.2, 10), 1e-12)

            # A fit ends when its gain is negligible, or when even a heavily damped step gains nothing.
            still_gaining = gain > 1e-9 * costs[active] + 1e-20
            can_damp_more = damping[active] < 1e3
            active = active[np.where(improved, still_gaining, can_damp_more)]
            if not len(active):
                break
        return positions, costs

    def _best_trial(self, positions: Array, data: Array, damping: Array) -> tuple[Array, Array]:
        """Try one step of each fit at three lengths, and return the best position of the three, and its cost."""
        step = self._step(positions, data, damping)
        # Reweighting takes short steps along a valley, so longer ones are tried as well.
        trials = np.stack([np.clip(positions + stretch * step, _LOWEST, _HIGHEST) for stretch in (1, 2, 6)])
        trial_costs = np.stack([self._cost(trial, data) for trial in trials])  # [3, fits]
        best_trials = trials[trial_costs.argmin(0), np.arange(len(positions))]
        return best_trials, trial_costs.min(0)

    def _terms(self, positions: Array) -> tuple[Array, Array, Array]:
        """Return the law's three terms: the floor, [fits, 1], and those of size and of tokens, each [fits, points]."""
        log_floor, log_size_term, log_token_term, alpha, beta = positions.T[:, :, None]
        floor = np.exp(log_floor)
        size_term = np.exp(log_size_term - alpha * self._log_parameters)
        token_term = np.exp(log_token_term - beta * self._log_tokens)
        return floor, size_term, token_term

    def _cost(self, positions: Array, data: Array) -> Array:
        """Return each fit's Huber loss, summed over the points."""
        log_loss, counts = data
        error = np.abs(np.log(sum(self._terms(positions))) - log_loss)
        quadratic_part = np.minimum(error, DELTA)
        return (counts * quadratic_part * (error - quadratic_part / 2)).sum(1)

    def _log_loss_and_jacobian(self, positions: Array) -> tuple[Array, Array]:
        """Return each fit's log losses, [fits, points], and their derivatives by the position, [fits, 5, points]."""
        floor, size_term, token_term = self._terms(positions)
        predicted = floor + size_term + token_term
        derivatives = np.broadcast_arrays(
            floor, size_term, token_term, -self._log_parameters * size_term, -self._log_tokens * token_term
        )
        return np.log(predicted), np.stack(derivatives, 1) / predicted[:, None]

    def _step(self, positions: Array, data: Array, damping: Array) -> Array:
        """Return each fit's damped Gauss-Newton step, as [fits, 5]."""
        log_loss, counts = data
        predicted, jacobian = self._log_loss_and_jacobian(positions)
        residuals = predicted - log_loss

        # Under these weights, least squares has the Huber loss's gradient (iteratively reweighted least squares).
        weights = counts * DELTA / np.maximum(np.abs(residuals), DELTA)
        weighted_jacobian = jacobian * weights[:, None]
        downhill = -(weighted_jacobian @ residuals[:, :, None])[:, :, 0]  # [fits, 5]

        # A number that presses against its limit stays out of the step, so that the others can still move.
        at_lower_limit = (positions <= _LOWEST) & (downhill < 0)
        at_upper_limit = (positions >= _HIGHEST) & (downhill > 0)
        free = ~(at_lower_limit | at_upper_limit)
        curvature = weighted_jacobian @ jacobian.transpose(0, 2, 1)  # [fits, 5, 5]
        curvature = curvature * free[:, :, None] * free[:, None, :]
        ridge = damping * (np.trace(curvature, axis1=1, axis2=2) + 1e-12)
        damped_curvature = curvature + ridge[:, None, None] * np.eye(5)
        return np.linalg.solve(damped_curvature, (downhill * free)[:, :, None])[:, :, 0]
