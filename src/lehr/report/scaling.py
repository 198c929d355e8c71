"""Scaling laws and their predictions in words. A law that is not pinned down gives no advice."""

from collections.abc import Callable

from lehr.analysis.summary import Estimate, LawFit, NoFit, Optimum, Prediction, Run, ScalingLaw, SizeHoldout
from lehr.console import short
from lehr.params.scaled_recipe import HARMLESS_EPOCHS
from lehr.report.layout import Answer, Column, Table

SIZE_NAMES = {"all": "parameters", "non_embedding": "non-embedding parameters"}
_EXTRAPOLATION = 1.05  # A prediction at more than this many times the largest fitted run says so.
_LIMITED = "The text is too short for a longer run. With more text, a smaller model on more tokens would score better."


def law_answer(law: ScalingLaw) -> Answer:
    """Set a law's prediction of its largest size beside the real scores, and say what to train next."""
    fit = law.fit
    if isinstance(fit, NoFit):
        return Answer("scaling", "There is no scaling law yet", [*fit.reasons, *law.notes, *fit.advice])
    table = _left_out_table(fit.holdout, law.metric, fit.sizes) if fit.holdout else None
    cautions = [*fit.cautions, *law.notes]
    if fit.verdict == "loose" or fit.holdout is None:
        headline = f"The {fit.points} runs of {fit.sizes} sizes cannot tell what to train next"
        return Answer(
            "scaling", headline, [*fit.reasons, *cautions, " ".join(["What would help:", *fit.advice])], table
        )

    optimum = min(law.frontier, key=lambda each: abs(each.times - 10))
    command = ["To add that run to params.yaml: lehr predict --add"] if optimum.run else []
    headline = f"The smaller models predict the largest to within {fit.holdout.worst_error:.2%}"
    return Answer("scaling", headline, [*advice_lines(optimum), *command, *cautions], table)


def _left_out_table(holdout: SizeHoldout, metric: str, sizes: int) -> Table:
    records = []
    for point in holdout.points:
        tokens, predicted, measured = point["tokens"], point["predicted"], point["loss"]
        records.append(
            {"tokens": tokens, "predicted": predicted, "measured": measured, "error": predicted / measured - 1}
        )
    styles = {"tokens": short, "predicted": "{:.4f}".format, "measured": "{:.4f}".format, "error": "{:+.2%}".format}
    caption = (
        f"Bits per byte on {metric} (lower is better) at {short(holdout.parameters)} parameters, "
        f"by a law fitted to the {sizes - 1} smaller sizes."
    )
    return Table([Column.figure(key, write) for key, write in styles.items()], records, caption)


def law_lines(fit: LawFit, size: str) -> list[str]:
    """State a law and its held-out check, or else why it is loose and what would help. `size` is what N counts."""
    basis = f"{fit.points} runs of {fit.sizes} sizes"
    if fit.verdict == "pinned":
        return [*check_lines(fit), *fit.cautions, f"{formula(fit)}, from {basis} (N: {size}, D: tokens)."]
    reasons, advice = ([f"  {line}" for line in lines] for lines in (fit.reasons, fit.advice))
    return [f"The {basis} do not pin a scaling law down.", *reasons, "What would help:", *advice]


def formula(fit: LawFit) -> str:
    """Write a law with enough digits that its predictions can be worked out from the text."""
    return f"L = {fit.E:.5f} + {fit.A:.6g} / N^{fit.alpha:.5f} + {fit.B:.6g} / D^{fit.beta:.5f}"


def check_lines(fit: LawFit) -> list[str]:
    """Say how well a law predicts the runs that were left out of it."""
    lines = []
    if largest := fit.holdout:
        lines.append(
            f"Left out, the largest size is predicted with a mean error of {largest.error:.2%}. "
            f"Copying the next size down is off by {largest.next_size_down_error:.2%}."
        )
    if longest := fit.longest_holdout:
        runs = f"the runs of {short(longest.tokens)} tokens"
        lines.append(f"Left out, {runs} are predicted with a mean error of {longest.error:.2%}.")
    return lines


def number_lines(fit: LawFit) -> list[str]:
    """Tabulate the law's coefficients, with their bootstrap intervals."""
    lines = [f"{'':6}{'fit':>10}{'std. error':>12}   95% interval"]
    for name, (low, high) in fit.interval.items():
        value, stderr = ("?", "?") if fit.reasons else (f"{getattr(fit, name):.5g}", f"{fit.stderr[name]:.3g}")
        lines.append(f"{name:6}{value:>10}{stderr:>12}   {low:.4g} to {high:.4g}")
    return lines


def optimum_line(optimum: Optimum, pinned: bool = True) -> str:
    """Say what to train with a compute budget."""
    budget = f"{optimum.flops:.2g} FLOPs ({short(optimum.times)} times the largest run)"
    if not pinned:
        return f"These runs cannot tell what to train with {budget}."
    size, tokens, loss = _estimate(optimum.parameters, short), _estimate(optimum.tokens, short), _estimate(optimum.loss)
    sentence = f"With {budget}, train {size} parameters on {tokens} tokens, for a loss of {loss}."
    return f"{sentence} {_LIMITED}" if optimum.limited_by_text else sentence


def advice_lines(optimum: Optimum) -> list[str]:
    """Name the run that is nearest to a pinned law's optimum, what it will score, and how well its size is known."""
    run, sizes = optimum.run, optimum.parameters
    if run is None:
        return [optimum_line(optimum)]
    loss = run.loss
    lines = [
        f"With {short(optimum.times)} times the compute of the largest run, train {_run_name(run)}.",
        f"Expect {loss.value:.3f} bits per byte (95% interval: {loss.low:.3f} to {loss.high:.3f}).",
    ]
    if optimum.limited_by_text:
        lines.append(_LIMITED)
    else:
        lines[-1] += f" The best size is between {short(sizes.low)} and {short(sizes.high)}."
        if not sizes.low <= run.parameters <= sizes.high:
            lines.append("No shape in the ladder's proportions is nearer to that.")
    return lines + _repeats(run)


def nearest_run_line(run: Run) -> str:
    """Follow an `optimum_line` with the run that can be built."""
    return " ".join([f"The nearest run is {_run_name(run)}, which should score {_estimate(run.loss)}.", *_repeats(run)])


def _run_name(run: Run) -> str:
    layers = run.model["layers"]
    shape = f"{layers} {'layer' if layers == 1 else 'layers'} of width {run.model['width']}"
    return f"{shape} ({short(run.parameters)} parameters) on {short(run.tokens)} tokens"


def _repeats(prediction: Prediction) -> list[str]:
    epochs = prediction.epochs
    if not epochs or epochs < _EXTRAPOLATION:
        return []
    effect = "a little worse" if epochs < HARMLESS_EPOCHS * _EXTRAPOLATION else "clearly worse"
    return [f"It reads the text {epochs:.3g} times. The law counts every token as new, so the score may be {effect}."]


def prediction_line(prediction: Prediction, pinned: bool) -> str:
    """Say what a planned run will score, and how far beyond the fitted runs it lies."""
    run = f"{short(prediction.parameters)} parameters on {short(prediction.tokens)} tokens"
    sentences = [f"{run}: a loss of {_estimate(prediction.loss, pinned=pinned)}."]
    ratios = {"size": prediction.times_parameters, "tokens": prediction.times_tokens}
    beyond = [f"{ratio:.3g} times the {quantity}" for quantity, ratio in ratios.items() if ratio > _EXTRAPOLATION]
    if beyond:
        sentences.append(f"That is {' and '.join(beyond)} of any run that was fitted.")
    return " ".join([*sentences, *_repeats(prediction)])


def _estimate(estimate: Estimate, write: Callable[[float], str] = "{:.4g}".format, pinned: bool = True) -> str:
    """Write an estimate with its interval, or the interval alone if the law is not pinned down."""
    value, low, high = map(write, (estimate.value, estimate.low, estimate.high))
    if low == high:
        return value
    return f"{value} ({low} to {high})" if pinned else f"{low} to {high}"
