"""Comparisons, laws and predictions in words. A law that is not pinned down gives ranges, and no single number."""

from collections.abc import Callable
from itertools import chain, groupby
from typing import Any

from lehr.console import short

_MOST_COMPARISONS = 8
_TOLD_BY_THE_TABLE = ("size", "tokens", "fine-tuning", "a further phase")


def comparison_lines(comparisons: list[dict[str, Any]], metric: str | None) -> list[str]:
    """What each choice does to the score that the table ranks by."""
    asked = [each for each in comparisons if each["factor"] not in _TOLD_BY_THE_TABLE and metric in each["differences"]]
    by_factor = [list(group) for _, group in groupby(asked, lambda each: each["factor"])]
    lines = []
    for each in chain.from_iterable(group[: max(1, _MOST_COMPARISONS // len(by_factor))] for group in by_factor):
        first, second, found = each["first"], each["second"], each["differences"][metric]
        line = (
            f"{each['factor']} {first['label']} to {second['label']}, from {first['models'][0]}: {found['value']:+.4f}"
        )
        if found["low"] is not None:
            line += f" ({found['low']:+.4f} to {found['high']:+.4f} over {' and '.join(found['over'])})"
            line += {"first": ", worse", "second": ", better", None: ", no clear difference"}[found["better"]]
        lines.append(" ".join(f"{line}. {' '.join(each['notes'])}".split()))
    lines += [f"The dashboard has all {len(asked)}."] * (len(asked) > len(lines))
    return ["What one change does, with 95% intervals:", *(f"  {line}" for line in lines)] if lines else []


def law_lines(fit: dict[str, Any], size: str = "parameters") -> list[str]:
    """The law, its check and its verdict."""
    if fit["verdict"] == "undetermined":
        return [" ".join(["No scaling law yet.", *fit["reasons"]]), *_advice(fit)]
    basis = f"{fit['points']} runs of {fit['sizes']} sizes"
    if fit["verdict"] == "loose":
        return [f"The {basis} do not pin a scaling law down.", *(f"  {each}" for each in fit["reasons"]), *_advice(fit)]
    formula = f"{fit['E']:.4f} + {fit['A']:.4g} / N^{fit['alpha']:.4f} + {fit['B']:.4g} / D^{fit['beta']:.4f}"
    holdout = fit["holdout"]
    return [
        f"L = {formula}, from {basis} (N: {size}, D: tokens).",
        f"Left out, the largest size is predicted with a mean error of {holdout['error']:.2%}. "
        f"Copying the next size down is off by {holdout['next_size_down_error']:.2%}.",
    ]


def number_lines(fit: dict[str, Any]) -> list[str]:
    """Each of the law's numbers, with its bootstrap interval."""
    lines = [f"{'':6}{'fit':>10}{'std. error':>12}   95% interval"]
    for name, (low, high) in fit["interval"].items():
        figures = (
            f"{fit[name]:>10.5g}{fit['stderr'][name]:>12.3g}" if fit["verdict"] == "pinned" else f"{'?':>10}{'?':>12}"
        )
        lines.append(f"{name:6}{figures}   {low:.4g} to {high:.4g}")
    return lines


def optimum_line(optimum: dict[str, Any], pinned: bool) -> str:
    """What to train with a budget."""
    size, tokens = (_figure(optimum[key], short, pinned) for key in ("parameters", "tokens"))
    loss = _figure(optimum["loss"], "{:.4g}".format, pinned)
    budget = f"{optimum['flops']:.2g} FLOPs ({optimum['times']:.3g} times the largest run)"
    verb = "train" if pinned else "the best run could have"
    return f"With {budget}, {verb} {size} parameters on {tokens} tokens, for a loss of {loss}."


def prediction_line(prediction: dict[str, Any], pinned: bool) -> str:
    """What a planned run will score."""
    run = f"{short(prediction['parameters'])} parameters on {short(prediction['tokens'])} tokens"
    name = f"{prediction['model']}, " if "model" in prediction else ""
    line = f"{name}{run}: a loss of {_figure(prediction['loss'], '{:.4g}'.format, pinned)}."
    beyond = [
        f"{times:.3g} times the {what}"
        for what, times in (("size", prediction["times_parameters"]), ("tokens", prediction["times_tokens"]))
        if times > 1.05
    ]
    line += f" That is {' and '.join(beyond)} of any run that was fitted." if beyond else ""
    return " ".join([line, *prediction.get("notes", [])])


def _advice(fit: dict[str, Any]) -> list[str]:
    return ["What would help:", *(f"  {each}" for each in fit["advice"])]


def _figure(estimate: dict[str, float], write: Callable[[float], str], pinned: bool) -> str:
    span = f"{write(estimate['low'])} to {write(estimate['high'])}"
    return f"{write(estimate['value'])} ({span})" if pinned else span
