"""Flags, laws and predictions in words. A law that is not pinned down gives no advice."""

from collections.abc import Callable
from typing import Any

from lehr.analysis.checks import BELOW_COUNTS, PARTLY_SEEN, UNCHECKED, Flag, explained, flags_of, flags_on
from lehr.console import short
from lehr.params.scaled_recipe import HARMLESS_EPOCHS

_MAX_NAMES = 5
_EXTRAPOLATION = 1.05  # A prediction at more than this many times the largest fitted run says so.
_LIMITED = "The text is too short for a longer run. With more text, a smaller model on more tokens would score better."


def flag_lines(summary: dict[str, Any], said: str = "") -> list[str]:
    """Explain the flags that a reader must know of, unless `said` does. Models with the same flag share a line."""
    examples: dict[tuple[str, ...], dict[str, Flag]] = {}
    for name, model in summary["models"].items():
        flags = [flag for flag in flags_of(model) if _matters(flag, model, summary["metric"]["scores"])]
        # One line for each kind will do, but each count of unseen items is news.
        by_kind = {flag.reason if flag.label == PARTLY_SEEN else flag.label: flag for flag in reversed(flags)}
        for kind, flag in reversed(by_kind.items()):
            scores = () if flag.ranked == "among_alike" or kind == UNCHECKED else flag.scores
            examples.setdefault((kind, *scores), {})[name] = flag
    lines = []
    for flag_of_model in examples.values():
        first, *others = flag_of_model
        flag = flag_of_model[first]
        line = explained(first, flag)
        if not others and (line in said or (flag.reason in said and not flag.remedy)):
            continue
        if len({each.reason for each in flag_of_model.values()}) > 1:  # The figures are the first model's alone.
            line += f" The same flag is on {first_few(others)}."
        elif others:
            line += f" The same goes for {first_few(others)}."
        lines.append(line)
    return lines


def _matters(flag: Flag, model: dict[str, Any], ranked_by: list[str]) -> bool:
    if flag.ranked in ("never", "last") or flag.label == PARTLY_SEEN:
        return True
    if flag.ranked == "among_alike":
        return bool(model["not_ranked"])
    return flag.label != BELOW_COUNTS and bool(flags_on([flag], ranked_by))


def first_few(names: list[str]) -> str:
    """List some names, and count those that would make the list long."""
    text = ", ".join(names[:_MAX_NAMES])
    if len(names) > _MAX_NAMES:
        text += f" and {len(names) - _MAX_NAMES} more"
    return text


def law_lines(fit: dict[str, Any], size: str = "parameters") -> list[str]:
    """State a fitted law and its held-out check, or else why there is none and what would help."""
    if fit["verdict"] == "undetermined":
        return [" ".join(["No scaling law yet.", *fit["reasons"]]), *_advice(fit)]
    basis = f"{fit['points']} runs of {fit['sizes']} sizes"
    if fit["verdict"] == "loose":
        return [f"The {basis} do not pin a scaling law down.", *_indented(fit["reasons"]), *_advice(fit)]
    return [*check_lines(fit), *fit["cautions"], f"{formula(fit)}, from {basis} (N: {size}, D: tokens)."]


def formula(fit: dict[str, Any]) -> str:
    """Write a law with enough digits that its predictions can be worked out from the text."""
    return f"L = {fit['E']:.5f} + {fit['A']:.6g} / N^{fit['alpha']:.5f} + {fit['B']:.6g} / D^{fit['beta']:.5f}"


def check_lines(fit: dict[str, Any]) -> list[str]:
    """Say how well a law predicts the runs that were left out of it."""
    largest, longest = fit["holdout"], fit["longest_holdout"]
    lines = [
        f"Left out, the largest size is predicted with a mean error of {largest['error']:.2%}. "
        f"Copying the next size down is off by {largest['next_size_down_error']:.2%}."
    ]
    if longest:
        tokens = short(longest["tokens"])
        lines.append(
            f"Left out, the runs of {tokens} tokens are predicted with a mean error of {longest['error']:.2%}."
        )
    return lines


def number_lines(fit: dict[str, Any]) -> list[str]:
    """Tabulate the law's coefficients, with their bootstrap intervals."""
    lines = [f"{'':6}{'fit':>10}{'std. error':>12}   95% interval"]
    for name, (low, high) in fit["interval"].items():
        value = stderr = "?"
        if fit["verdict"] == "pinned":
            value = f"{fit[name]:.5g}"
            stderr = f"{fit['stderr'][name]:.3g}"
        lines.append(f"{name:6}{value:>10}{stderr:>12}   {low:.4g} to {high:.4g}")
    return lines


def optimum_line(optimum: dict[str, Any], pinned: bool) -> str:
    """Say what to train with a compute budget."""
    size = _estimate(optimum["parameters"], short, pinned)
    tokens = _estimate(optimum["tokens"], short, pinned)
    loss = _estimate(optimum["loss"], "{:.4g}".format, pinned)
    budget = f"{optimum['flops']:.2g} FLOPs ({short(optimum['times'])} times the largest run)"
    if not pinned:
        return f"These runs cannot tell what to train with {budget}."
    sentence = f"With {budget}, train {size} parameters on {tokens} tokens, for a loss of {loss}."
    return f"{sentence} {_LIMITED}" if optimum.get("limited_by_text") else sentence


def next_run_lines(optimum: dict[str, Any]) -> list[str]:
    """Name the run that is nearest to an optimum, what it will score, and how well its size is known."""
    run, sizes = optimum["run"], optimum["parameters"]
    loss = run["loss"]
    lines = [
        f"With {short(optimum['times'])} times the compute of the largest run, train {_run_name(run)}.",
        f"Expect {loss['value']:.3f} bits per byte (95% interval: {loss['low']:.3f} to {loss['high']:.3f}).",
    ]
    if optimum["limited_by_text"]:
        lines.append(_LIMITED)
    else:
        lines[-1] += f" The best size is between {short(sizes['low'])} and {short(sizes['high'])}."
        if not sizes["low"] <= run["parameters"] <= sizes["high"]:
            lines.append("No shape in the ladder's proportions is nearer to that.")
    return lines + _repeats(run)


def nearest_run_line(run: dict[str, Any]) -> str:
    """Follow an `optimum_line` with the run that can be built."""
    loss = _estimate(run["loss"], "{:.4g}".format, pinned=True)
    return " ".join([f"The nearest run is {_run_name(run)}, which should score {loss}.", *_repeats(run)])


def _run_name(run: dict[str, Any]) -> str:
    layers = run["model"]["layers"]
    shape = f"{layers} {'layer' if layers == 1 else 'layers'} of width {run['model']['width']}"
    return f"{shape} ({short(run['parameters'])} parameters) on {short(run['tokens'])} tokens"


def _repeats(prediction: dict[str, Any]) -> list[str]:
    epochs = prediction.get("epochs")
    if not epochs or epochs < _EXTRAPOLATION:
        return []
    effect = "a little worse" if epochs < HARMLESS_EPOCHS * _EXTRAPOLATION else "clearly worse"
    return [f"It reads the text {epochs:.3g} times. The law counts every token as new, so the score may be {effect}."]


def prediction_line(prediction: dict[str, Any], pinned: bool) -> str:
    """Say what a planned run will score, and how far beyond the fitted runs it lies."""
    run = f"{short(prediction['parameters'])} parameters on {short(prediction['tokens'])} tokens"
    if "model" in prediction:
        run = f"{prediction['model']}, {run}"
    loss = _estimate(prediction["loss"], "{:.4g}".format, pinned)
    sentences = [f"{run}: a loss of {loss}."]

    ratios = {"size": prediction["times_parameters"], "tokens": prediction["times_tokens"]}
    beyond = [f"{ratio:.3g} times the {quantity}" for quantity, ratio in ratios.items() if ratio > _EXTRAPOLATION]
    if beyond:
        sentences.append(f"That is {' and '.join(beyond)} of any run that was fitted.")
    return " ".join([*sentences, *_repeats(prediction), *prediction.get("notes", [])])


def _advice(fit: dict[str, Any]) -> list[str]:
    return ["What would help:", *_indented(fit["advice"])]


def _indented(lines: list[str]) -> list[str]:
    return [f"  {line}" for line in lines]


def _estimate(estimate: dict[str, float], write: Callable[[float], str], pinned: bool) -> str:
    """Write an estimate with its interval, or the interval alone if the law is not pinned down."""
    if write(estimate["low"]) == write(estimate["high"]):
        return write(estimate["value"])
    interval = f"{write(estimate['low'])} to {write(estimate['high'])}"
    return f"{write(estimate['value'])} ({interval})" if pinned else interval
