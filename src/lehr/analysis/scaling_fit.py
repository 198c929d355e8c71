"""A scaling law with its intervals and its advice, and a verdict that rests on predicting runs that it has not seen."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lehr.analysis.intervals import Array
from lehr.analysis.ladder import Ladder, Noise, Point
from lehr.analysis.scaling_law import NAMES, Law
from lehr.analysis.summary import BudgetHoldout, Estimate, LawFit, MeasuredOptimum, Optimum, Prediction, SizeHoldout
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
# A law gets a caution beyond any of these.
_MAX_SIZE_RATIO = 10  # Between the ends of the best size's interval.
_MOST_REGRET = 0.01  # By which the size that it picks scores worse than the best that was trained.
_LEAST_MISFIT = 0.005  # A smaller pattern in the errors does no harm, however certain it is.
_MOST_NOISE = 0.015  # Seeds seldom move a score by this much, on average.
_OUTLIER = 0.05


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
        self.text_tokens = text_tokens
        self.most_tokens = np.inf
        """The longest run that is advised. A ladder that repeats its text more often sets its own limit."""
        if text_tokens:
            self.most_tokens = max(HARMLESS_EPOCHS * text_tokens, ladder.tokens.max(initial=0))
        reasons = ladder.why_undetermined()
        if reasons:
            raise Undetermined(reasons, ladder.advice(self.most_tokens))

        self.largest_flops = float(ladder.flops.max())
        self._problem = ladder.problem()
        self._best_position = self._problem.best()
        self.law = self._problem.law(self._best_position)

        # Embeddings and attention take small models far from 6 FLOPs a parameter, so the cost is fitted too.
        flops_per_token = ladder.flops / ladder.tokens
        self.power, log_cost = np.polyfit(np.log(ladder.parameters), np.log(flops_per_token), 1).tolist()
        self.cost = float(np.exp(log_cost))
        """A token costs `cost` × parameters^`power` FLOPs."""

    @cached_property
    def _bootstrap(self) -> tuple[Law, Array]:
        """Other laws that the same study could have given, and for each, the factor by which one more run is off."""
        problem, position, random = self._problem, self._best_position, np.random.default_rng(0)
        residuals, _ = problem.linearised(position)
        starts = np.tile(position, (SAMPLES, 1))
        if len(np.unique(self.ladder.parameters)) >= _MANY_SIZES:
            # Runs are drawn with replacement, as Besiroglu et al. 2024 do.
            counts = random.multinomial(len(residuals), np.full(len(residuals), 1 / len(residuals)), SAMPLES)
            positions, _ = problem.solve(starts, problem.log_loss, counts)
            one_more_run = -random.choice(residuals, SAMPLES)
        else:
            # A few sizes are too few to draw from. So the study is simulated anew: a parametric bootstrap.
            noise, one_more_run = Noise(problem, position, self.ladder.sizes).draw(SAMPLES, random)
            positions, _ = problem.solve(starts, problem.log_loss + residuals + noise)
        return problem.law(positions), np.exp(one_more_run)

    def predict(self, parameters: float, tokens: float) -> Prediction:
        """Return a planned run's loss, with a 95% interval that includes its own noise, and how far out it lies."""
        samples, run_noise = self._bootstrap
        return Prediction(
            parameters=parameters,
            tokens=tokens,
            loss=_estimate(self.law.loss(parameters, tokens), samples.loss(parameters, tokens) * run_noise),
            times_parameters=parameters / self.ladder.parameters.max(),
            times_tokens=tokens / self.ladder.tokens.max(),
            epochs=tokens / self.text_tokens if self.text_tokens else None,
        )

    def optimal(self, flops: float) -> Optimum:
        """Return the compute-optimal size and tokens for a budget, and their expected loss, with 95% intervals."""
        samples, _ = self._bootstrap
        parameters, tokens, loss = map(_estimate, self._best_run(self.law, flops), self._best_run(samples, flops))
        times, limited = flops / self.largest_flops, bool(tokens.value >= self.most_tokens)
        return Optimum(
            flops=flops, times=times, parameters=parameters, tokens=tokens, loss=loss, limited_by_text=limited
        )

    def _best_run(self, law: Law, flops: float) -> tuple[Any, Any, Any]:
        """Return the best parameters, tokens and loss. What the text is too short for goes into a larger model."""
        budget = flops / self.cost
        _, tokens = law.optimal(budget, self.power)
        tokens = np.minimum(tokens, self.most_tokens)
        parameters = (budget / tokens) ** (1 / self.power)
        return parameters, tokens, law.loss(parameters, tokens)

    def frontier(self) -> list[Optimum]:
        """Return the optima from the smallest run's FLOPs to 100 times the largest run's, six for each power of ten."""
        first = int(np.floor(6 * np.log10(self.ladder.flops.min() / self.largest_flops)))
        # With two digits, a user can ask `lehr predict --compute` for the very same budget.
        return [self.optimal(self.largest_flops * float(f"{10 ** (step / 6):.2g}")) for step in range(first, 13)]

    def describe(self) -> LawFit:
        """Return the law, its intervals and the verdict on it."""
        ladder, samples = self.ladder, vars(self._bootstrap[0])
        largest, longest = _largest_size_left_out(ladder), _longest_runs_left_out(ladder)
        frontier = _measured_frontier(ladder, self.law)
        at_ten_times = self.optimal(10 * self.largest_flops)
        doubts = _doubts(at_ten_times.loss, largest, longest)
        return LawFit(
            **vars(self.law),
            stderr={name: samples[name].std(ddof=1) for name in NAMES},
            interval={name: _interval(samples[name]) for name in NAMES},
            verdict="loose" if doubts else "pinned",
            reasons=doubts,
            advice=ladder.advice(self.most_tokens) if doubts else [],
            cautions=self._cautions(frontier, at_ten_times.parameters),
            points=len(ladder.loss),
            sizes=ladder.size_count,
            budgets=ladder.budget_count,
            error=_errors(self.law.loss(ladder.parameters, ladder.tokens), ladder.loss)["error"],
            cost={"factor": self.cost, "power": self.power},
            holdout=largest,
            longest_holdout=longest,
            measured_frontier=frontier,
        )

    def _cautions(self, frontier: list[MeasuredOptimum], best_size: Estimate) -> list[str]:
        """Say what a reader should know of the law's advice, whatever the verdict."""
        cautions = []
        worst = max(frontier, key=lambda row: row.regret, default=None)
        if worst is None:
            cautions.append(
                "No two sizes were trained with the same compute, so the runs cannot confirm the best size."
            )
        elif worst.regret > _MOST_REGRET:
            cautions.append(
                f"The law disagrees with the runs' own frontier. At {worst.flops:.2g} FLOPs it picks "
                f"{short(worst.law_parameters)} parameters, but {short(worst.parameters)} scored "
                f"{worst.regret / (1 + worst.regret):.1%} better."
            )
        cautions += _misfit(self.ladder, *self._problem.linearised(self._best_position))
        if best_size.high > _MAX_SIZE_RATIO * best_size.low:
            cautions.append(f"The runs cannot tell the best size to within a factor of {_MAX_SIZE_RATIO}.")
        if self.text_tokens and (epochs := self.ladder.tokens.max() / self.text_tokens) > HARMLESS_EPOCHS:
            cautions.append(
                f"The longest runs read the text's {short(self.text_tokens)} tokens {epochs:.3g} times. "
                "The law takes every token for a new one, so it understates what more text would gain."
            )
        return cautions


def _interval(samples: Array) -> list[float]:
    """Return the 95% percentile interval of bootstrap samples."""
    return np.quantile(samples, [0.025, 0.975]).tolist()


def _estimate(value: float, samples: Array) -> Estimate:
    """Return a value with its interval, which is widened to hold the value if need be."""
    low, high = _interval(samples)
    return Estimate(value=value, low=min(low, value), high=max(high, value))


# Tests of a law against its own runs


def _doubts(at_ten_times: Estimate, largest: SizeHoldout | None, longest: BudgetHoldout | None) -> list[str]:
    """Return the reasons why a law is not pinned down. There are none when it is."""
    doubts = []
    if at_ten_times.high > _MAX_SCORE_RATIO * at_ten_times.low:
        ends = f"{at_ten_times.low:.3g} to {at_ten_times.high:.3g}"
        doubts.append(f"At ten times the compute, the score could be anything from {ends}.")
    if largest is None:
        doubts.append("Without the largest size too few points are left, so the law's predictions are untested.")
    elif largest.error > _MAX_HOLDOUT_ERROR:
        doubts.append(f"Left out, the largest size is predicted with an error of {largest.error:.1%}.")
    elif largest.next_size_down_error < _LEAST_STEP:
        doubts.append("The largest size scores as the next size down does, so predicting it proves little.")
    if longest and longest.error > _MAX_HOLDOUT_ERROR:
        doubts.append(f"Left out, the longest runs are predicted with an error of {longest.error:.1%}.")
    return doubts


def _largest_size_left_out(ladder: Ladder) -> SizeHoldout | None:
    largest = ladder.sizes == ladder.sizes.max()
    predicted = _predict_from_the_rest(ladder, largest)
    if predicted is None:
        return None
    tokens, loss = ladder.tokens[largest], ladder.loss[largest]
    baseline = np.interp(np.log(tokens), *_curve(ladder, ladder.sizes.max() - 1, ladder.tokens))
    return SizeHoldout(
        **_errors(predicted, loss),
        points=_rows(tokens=tokens, loss=loss, predicted=predicted, next_size_down=baseline),
        parameters=ladder.parameters.max(),
        next_size_down_error=_errors(baseline, loss)["error"],
    )


def _longest_runs_left_out(ladder: Ladder) -> BudgetHoldout | None:
    longest = ladder.budgets == ladder.budgets.max()
    predicted = _predict_from_the_rest(ladder, longest)
    if predicted is None:
        return None
    points = _rows(parameters=ladder.parameters[longest], loss=ladder.loss[longest], predicted=predicted)
    return BudgetHoldout(**_errors(predicted, ladder.loss[longest]), points=points, tokens=ladder.tokens.max())


def _predict_from_the_rest(ladder: Ladder, left_out: NDArray[np.bool_]) -> Array | None:
    rest = ladder.only(~left_out)
    if rest.why_undetermined():
        return None
    problem = rest.problem()
    return problem.law(problem.best()).loss(ladder.parameters[left_out], ladder.tokens[left_out])


def _curve(ladder: Ladder, size: int, amounts: Array) -> tuple[Array, Array]:
    """Return the logarithms of one size's tokens or FLOPs, in order, and its mean loss over the seeds at each."""
    of_size = ladder.sizes == size
    known = np.unique(amounts[of_size])
    return np.log(known), np.array([ladder.loss[of_size & (amounts == amount)].mean() for amount in known])


def _errors(predicted: Array, loss: Array) -> dict[str, Any]:
    errors = np.abs(predicted / loss - 1)
    return {"error": float(errors.mean()), "worst_error": float(errors.max())}


def _rows(**columns: Array) -> list[dict[str, float]]:
    return [dict(zip(columns, row, strict=True)) for row in np.stack(list(columns.values()), 1).tolist()]


def _measured_frontier(ladder: Ladder, law: Law) -> list[MeasuredOptimum]:
    """At budgets that two sizes or more were trained across, set the size that scored best beside the law's pick.

    A size's score between two of its runs is interpolated.
    """
    sizes = [size for size in range(ladder.size_count) if len(np.unique(ladder.budgets[ladder.sizes == size])) > 1]
    curves = [_curve(ladder, size, ladder.flops) for size in sizes]
    parameters = np.array([ladder.parameters[ladder.sizes == size].mean() for size in sizes])
    flops_per_token = np.array([(ladder.flops / ladder.tokens)[ladder.sizes == size].mean() for size in sizes])
    rows = []
    for flops in np.geomspace(ladder.flops.min(), ladder.flops.max(), 25):
        measured = np.array([np.interp(np.log(flops), *curve, left=np.nan, right=np.nan) for curve in curves])
        known = np.isfinite(measured)
        if known.sum() < 2:
            continue
        rivals, measured = parameters[known], measured[known]
        best = measured.argmin()
        picked = law.loss(rivals, flops / flops_per_token[known]).argmin()
        figures = {"parameters": rivals[best], "loss": measured[best], "law_parameters": rivals[picked]}
        rows.append(MeasuredOptimum(flops=flops, **figures, regret=measured[picked] / measured[best] - 1))
    return rows


def _misfit(ladder: Ladder, residuals: Array, jacobian: Array) -> list[str]:
    """Say so if the law's errors are no mere noise: if they follow a pattern, or are too large."""
    worst = np.abs(residuals).argmax()
    error = abs(np.expm1(residuals[worst]))
    run = f"{short(ladder.parameters[worst])} parameters on {short(ladder.tokens[worst])} tokens"
    if _have_a_pattern(ladder, residuals, jacobian):
        return [f"The law's form misfits: its errors follow a pattern, and reach {error:.1%} at {run}."]
    mean_error = np.abs(residuals).mean()
    if mean_error > _MOST_NOISE:
        return [f"The law's form misfits: it is off by {mean_error:.1%} on average, and by {error:.1%} at {run}."]
    if error > _OUTLIER:
        return [f"The law is off by {error:.1%} at {run}. Check that run."]
    return []


def _have_a_pattern(ladder: Ladder, residuals: Array, jacobian: Array) -> bool:
    """Test by Fisher's F whether two terms that the law lacks would explain its errors.

    One lets the worth of tokens depend on the size. The other bends the curve over tokens once more.
    """
    from scipy.special import fdtrc

    log_size, log_tokens = (np.log(values) - np.log(values).mean() for values in (ladder.parameters, ladder.tokens))
    # Each size has a level of its own, since the noise that its runs share is no pattern.
    law_terms = np.column_stack([np.eye(ladder.size_count)[ladder.sizes], jacobian])
    more_terms = np.column_stack([law_terms, log_size * log_tokens, log_tokens**3])
    (left_by_law, law_rank), (left_by_more, rank) = (_unexplained(residuals, each) for each in (law_terms, more_terms))
    pattern = left_by_law - left_by_more
    added, free = rank - law_rank, len(residuals) - rank
    if added < 1 or free < 1 or np.abs(pattern).max() < _LEAST_MISFIT:
        return False
    ratio = ((pattern**2).sum() / added) / ((left_by_more**2).sum() / free + 1e-30)
    return bool(fdtrc(added, free, ratio) < 0.01)


def _unexplained(values: Array, terms: Array) -> tuple[Array, int]:
    """Return what least squares leaves of some values, and the number of independent terms."""
    weights, _, rank, _ = np.linalg.lstsq(terms, values, rcond=1e-9)
    return values - terms @ weights, int(rank)
