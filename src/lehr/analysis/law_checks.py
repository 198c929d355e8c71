"""Tests of a scaling law against its own runs: those that it was not fitted to, their frontier, and its errors."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lehr.analysis.ladder import Ladder
from lehr.analysis.scaling_law import Array, Law
from lehr.console import short

_MOST_REGRET = 0.01  # A law that picks a size which scores this much worse than the best disagrees with the runs.
_FRONTIER_BUDGETS = 25
_LEAST_MISFIT = 0.005  # A smaller pattern in the errors does no harm, however certain it is.
_MOST_NOISE = 0.015  # Seeds seldom move a score by this much, on average.
_OUTLIER = 0.05


def largest_size_left_out(ladder: Ladder) -> dict[str, Any] | None:
    """Predict the largest size by a law that has not seen it. Returns None if the rest cannot determine one."""
    largest = ladder.sizes == ladder.sizes.max()
    predicted = _predict_from_the_rest(ladder, largest)
    if predicted is None:
        return None
    tokens, loss = ladder.tokens[largest], ladder.loss[largest]
    # The guess that a law has to beat.
    baseline = np.interp(np.log(tokens), *_curve(ladder, ladder.sizes.max() - 1, ladder.tokens))
    return {
        "parameters": float(ladder.parameters.max()),
        **_errors(predicted, loss),
        "next_size_down_error": _errors(baseline, loss)["error"],
        "points": _rows(tokens=tokens, loss=loss, predicted=predicted, next_size_down=baseline),
    }


def longest_runs_left_out(ladder: Ladder) -> dict[str, Any] | None:
    """Predict the runs of the most tokens by a law that has not seen them, if the rest can determine one."""
    longest = ladder.budgets == ladder.budgets.max()
    predicted = _predict_from_the_rest(ladder, longest)
    if predicted is None:
        return None
    loss = ladder.loss[longest]
    return {
        "tokens": float(ladder.tokens.max()),
        **_errors(predicted, loss),
        "points": _rows(parameters=ladder.parameters[longest], loss=loss, predicted=predicted),
    }


def measured_frontier(ladder: Ladder, law: Law) -> list[dict[str, Any]]:
    """At budgets that two sizes or more were trained across, set the size that scored best beside the law's pick.

    A size's score between two of its runs is interpolated. `regret` is how much worse the law's pick scored.
    """
    sizes = [size for size in range(ladder.size_count) if len(np.unique(ladder.budgets[ladder.sizes == size])) > 1]
    curves = [_curve(ladder, size, ladder.flops) for size in sizes]
    parameters = np.array([ladder.parameters[ladder.sizes == size].mean() for size in sizes])
    flops_per_token = np.array([(ladder.flops / ladder.tokens)[ladder.sizes == size].mean() for size in sizes])
    rows = []
    for flops in np.geomspace(ladder.flops.min(), ladder.flops.max(), _FRONTIER_BUDGETS):
        measured = np.array([np.interp(np.log(flops), *curve, left=np.nan, right=np.nan) for curve in curves])
        known = np.isfinite(measured)
        if known.sum() < 2:
            continue
        rivals, measured = parameters[known], measured[known]
        best = measured.argmin()
        picked = law.loss(rivals, flops / flops_per_token[known]).argmin()
        rows.append(
            {
                "flops": float(flops),
                "loss": float(measured[best]),
                "parameters": float(rivals[best]),
                "law_parameters": float(rivals[picked]),
                "regret": float(measured[picked] / measured[best] - 1),
            }
        )
    return rows


def frontier_cautions(frontier: list[dict[str, Any]]) -> list[str]:
    """Say where the law's optimum disagrees with the runs' own frontier, or lies beyond what they can confirm."""
    if not frontier:
        return ["No two sizes were trained with the same compute, so the runs cannot confirm the best size."]
    worst = max(frontier, key=lambda row: row["regret"])
    if worst["regret"] > _MOST_REGRET:
        return [
            f"The law disagrees with the runs' own frontier. At {worst['flops']:.2g} FLOPs it picks "
            f"{short(worst['law_parameters'])} parameters, but {short(worst['parameters'])} scored "
            f"{worst['regret'] / (1 + worst['regret']):.1%} better."
        ]
    return []


def misfit_cautions(ladder: Ladder, position: Array) -> list[str]:
    """Say so if the law's errors are no mere noise: if they follow a pattern, or are too large."""
    residuals, jacobian = ladder.problem().linearised(position)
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


def _errors(predicted: Array, loss: Array) -> dict[str, float]:
    errors = np.abs(predicted / loss - 1)
    return {"error": float(errors.mean()), "worst_error": float(errors.max())}


def _rows(**columns: Array) -> list[dict[str, float]]:
    return [dict(zip(columns, row, strict=True)) for row in np.stack(list(columns.values()), 1).tolist()]
