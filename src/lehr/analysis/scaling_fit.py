"""A scaling law with its intervals and its advice, and a verdict that rests on predicting runs that it has not seen."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any

import numpy as np

from lehr.analysis import law_checks
from lehr.analysis.ladder import Ladder, Point
from lehr.analysis.resampling import Resampled, resample_runs, simulate_studies
from lehr.analysis.scaling_law import NAMES, Array, Law
from lehr.console import short
from lehr.errors import LehrError
from lehr.params.scaled_recipe import HARMLESS_EPOCHS

SAMPLES = 1000
"""The number of bootstrap samples."""
MOST_POINTS = 5000
_MANY_SIZES = 100  # A table with so many different sizes is no ladder, and its runs count as independent.
# A law is pinned down if it stays within these three.
_MAX_HOLDOUT_ERROR = 0.03
_MAX_SCORE_RATIO = 1.25  # Between the ends of the score's interval, at ten times the compute.
_LEAST_STEP = 0.002  # Between the scores of the two largest sizes.
_MAX_SIZE_RATIO = 10  # Between the ends of the best size's interval. Beyond it, the law gets a caution.


class Undetermined(LehrError):
    """The points cannot determine a law at all."""

    def __init__(self, reasons: list[str], advice: list[str]) -> None:
        super().__init__(" ".join(["These points cannot determine a law.", *reasons, *advice]))
        self.reasons = reasons
        self.advice = advice


class Fit:
    """The scaling law through some runs, as the report, `lehr fit` and `lehr predict` use it.

    `text_tokens` is how many tokens a run can read before it repeats any, if that is known.
    """

    def __init__(self, points: Sequence[Point], text_tokens: float | None = None) -> None:
        if len(points) > MOST_POINTS:
            raise LehrError(f"a law is fitted to at most {MOST_POINTS:,} points, not {len(points):,}.")
        self.ladder = ladder = Ladder(points)
        self.parameters, self.tokens, self.loss, self.flops = (
            ladder.parameters,
            ladder.tokens,
            ladder.loss,
            ladder.flops,
        )
        self.text_tokens = text_tokens
        self.most_tokens = np.inf
        """The longest run that is advised. A ladder that repeats its text more often sets its own limit."""
        if text_tokens:
            self.most_tokens = max(HARMLESS_EPOCHS * text_tokens, ladder.tokens.max(initial=0))
        reasons = ladder.why_undetermined()
        if reasons:
            raise Undetermined(reasons, ladder.advice(self.most_tokens))

        self._problem = ladder.problem()
        self._best_position = self._problem.best()
        self.law = self._problem.law(self._best_position)

        # Embeddings and attention take small models far from 6 FLOPs a parameter, so the cost is fitted too.
        flops_per_token = self.flops / self.tokens
        self.power, log_cost = np.polyfit(np.log(self.parameters), np.log(flops_per_token), 1).tolist()
        self.cost = float(np.exp(log_cost))
        """A token costs `cost` × parameters^`power` FLOPs."""

    @cached_property
    def _resampled(self) -> Resampled:
        if len(np.unique(self.parameters)) >= _MANY_SIZES:
            return resample_runs(self._problem, self._best_position, SAMPLES)
        return simulate_studies(self._problem, self._best_position, self.ladder.sizes, SAMPLES)

    @property
    def samples(self) -> Law:
        """The laws of the bootstrap samples."""
        return self._resampled.laws

    def predict(self, parameters: float, tokens: float) -> dict[str, Any]:
        """Return a planned run's loss, with a 95% interval that includes its own noise, and how far out it lies."""
        sampled_loss = self.samples.loss(parameters, tokens) * self._resampled.run_noise
        return {
            "parameters": parameters,
            "tokens": tokens,
            "loss": _estimate(self.law.loss(parameters, tokens), sampled_loss),
            "times_parameters": parameters / float(self.parameters.max()),
            "times_tokens": tokens / float(self.tokens.max()),
            "epochs": tokens / self.text_tokens if self.text_tokens else None,
        }

    def optimal(self, flops: float) -> dict[str, Any]:
        """Return the compute-optimal size and tokens for a budget, and their expected loss, with 95% intervals."""
        parameters, tokens = self._best_run(self.law, flops)
        sampled_parameters, sampled_tokens = self._best_run(self.samples, flops)
        sampled_loss = self.samples.loss(sampled_parameters, sampled_tokens)
        return {
            "flops": flops,
            "times": flops / float(self.flops.max()),
            "parameters": _estimate(parameters, sampled_parameters),
            "tokens": _estimate(tokens, sampled_tokens),
            "loss": _estimate(self.law.loss(parameters, tokens), sampled_loss),
            "limited_by_text": bool(tokens >= self.most_tokens),
        }

    def _best_run(self, law: Law, flops: float) -> tuple[Any, Any]:
        """Return the best parameters and tokens. What the text is too short for goes into a larger model."""
        budget = flops / self.cost
        _, tokens = law.optimal(budget, self.power)
        tokens = np.minimum(tokens, self.most_tokens)
        return (budget / tokens) ** (1 / self.power), tokens

    @cached_property
    def holdout(self) -> dict[str, Any] | None:
        """How well the largest size is predicted by a law that has not seen it, if the rest can determine one."""
        return law_checks.largest_size_left_out(self.ladder)

    @cached_property
    def longest_holdout(self) -> dict[str, Any] | None:
        """The same for the runs of the most tokens."""
        return law_checks.longest_runs_left_out(self.ladder)

    @cached_property
    def measured_frontier(self) -> list[dict[str, Any]]:
        """The sizes that scored best for their compute, beside those that the law picks."""
        return law_checks.measured_frontier(self.ladder, self.law)

    @cached_property
    def doubts(self) -> list[str]:
        """The reasons why the law is not pinned down. There are none when it is."""
        doubts = []
        score = self._at_ten_times["loss"]
        if score["high"] > _MAX_SCORE_RATIO * score["low"]:
            ends = f"{score['low']:.3g} to {score['high']:.3g}"
            doubts.append(f"At ten times the compute, the score could be anything from {ends}.")

        largest, longest = self.holdout, self.longest_holdout
        if largest is None:
            doubts.append("Without the largest size too few points are left, so the law's predictions are untested.")
        elif largest["error"] > _MAX_HOLDOUT_ERROR:
            doubts.append(f"Left out, the largest size is predicted with an error of {largest['error']:.1%}.")
        elif largest["next_size_down_error"] < _LEAST_STEP:
            doubts.append("The largest size scores as the next size down does, so predicting it proves little.")
        if longest and longest["error"] > _MAX_HOLDOUT_ERROR:
            doubts.append(f"Left out, the longest runs are predicted with an error of {longest['error']:.1%}.")
        return doubts

    @cached_property
    def cautions(self) -> list[str]:
        """What a reader should know of the law's advice, whatever the verdict."""
        cautions = law_checks.frontier_cautions(self.measured_frontier)
        cautions += law_checks.misfit_cautions(self.ladder, self._best_position)
        size = self._at_ten_times["parameters"]
        if size["high"] > _MAX_SIZE_RATIO * size["low"]:
            cautions.append(f"The runs cannot tell the best size to within a factor of {_MAX_SIZE_RATIO}.")
        if self.text_tokens and self.tokens.max() > HARMLESS_EPOCHS * self.text_tokens:
            epochs = self.tokens.max() / self.text_tokens
            cautions.append(
                f"The longest runs read the text's {short(self.text_tokens)} tokens {epochs:.3g} times. "
                "The law takes every token for a new one, so it understates what more text would gain."
            )
        return cautions

    @cached_property
    def _at_ten_times(self) -> dict[str, Any]:
        return self.optimal(10 * float(self.flops.max()))

    def describe(self) -> dict[str, Any]:
        """Return the law, its intervals and the verdict on it, as JSON values."""
        samples = asdict(self.samples)
        relative_errors = self.law.loss(self.parameters, self.tokens) / self.loss - 1
        return {
            **{name: float(getattr(self.law, name)) for name in NAMES},
            "stderr": {name: float(samples[name].std(ddof=1)) for name in NAMES},
            "interval": {name: _interval(samples[name]) for name in NAMES},
            "verdict": "loose" if self.doubts else "pinned",
            "reasons": self.doubts,
            "advice": self.ladder.advice(self.most_tokens) if self.doubts else [],
            "cautions": self.cautions,
            "points": len(self.loss),
            "sizes": self.ladder.size_count,
            "budgets": self.ladder.budget_count,
            "error": float(np.abs(relative_errors).mean()),
            "cost": {"factor": self.cost, "power": self.power},
            "holdout": self.holdout,
            "longest_holdout": self.longest_holdout,
            "measured_frontier": self.measured_frontier,
        }


def frontier(fit: Fit, times: float = 100) -> list[dict[str, Any]]:
    """Return the compute-optimal frontier, from the smallest run's FLOPs to `times` the largest run's."""
    steps_per_decade = 6
    first_step = int(np.floor(steps_per_decade * np.log10(fit.flops.min() / fit.flops.max())))
    last_step = round(steps_per_decade * np.log10(times))
    largest_flops = float(fit.flops.max())
    return [fit.optimal(largest_flops * 10 ** (step / steps_per_decade)) for step in range(first_step, last_step + 1)]


def _interval(samples: Array) -> list[float]:
    """Return the 95% percentile interval of bootstrap samples."""
    return np.quantile(samples, [0.025, 0.975]).tolist()


def _estimate(value: float, samples: Array) -> dict[str, float]:
    """Return a value with its interval, which is widened to hold the value if need be."""
    low, high = _interval(samples)
    return {"value": float(value), "low": min(low, float(value)), "high": max(high, float(value))}
