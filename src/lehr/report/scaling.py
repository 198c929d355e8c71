"""Scaling laws and their predictions in words. A law that is not pinned down gives no advice."""

from collections.abc import Callable

from lehr.analysis.summary import Estimate, LawFit, NoFit, Optimum, Prediction, ScalingLaw, SizeHoldout, Summary
from lehr.console import counted, short
from lehr.params.scaled_recipe import HARMLESS_EPOCHS
from lehr.report.layout import Answer, Column, Table, score_name

SIZE_NAMES = {"all": "parameters", "non_embedding": "non-embedding parameters"}
_EXTRAPOLATION = 1.05  # A prediction at more than this many times the largest fitted run says so.
_LIMITED = "The text is too short for a longer run. With more text, a smaller model on more tokens would score better."


def law_answer(summary: Summary, law: ScalingLaw) -> Answer:
    """Set a law's prediction of its largest size beside the real scores, and say what to train next."""
    fit = law.fit
    if isinstance(fit, NoFit):
        return Answer("scaling", "There is no scaling law yet", [*fit.reasons, *law.notes, *fit.advice])
    table = _left_out_table(fit.holdout, score_name(summary, law.metric), fit.sizes) if fit.holdout else None
    cautions = [*check_sentences(summary, law), *fit.cautions, *law.notes]
    if fit.verdict == "loose" or fit.holdout is None:
        headline = f"The {fit.points} runs of {fit.sizes} sizes cannot tell what to train next"
        return Answer("scaling", headline, [*fit.reasons, *cautions, _what_would_help(fit)], table)

    optimum = min(law.frontier, key=lambda each: abs(each.times - 10))
    advice = advice_lines(optimum, largest=largest_run(summary, law))
    command = [f"To add that run to params.yaml: {add_command(summary, law)}"] if optimum.run else []
    headline = f"The smaller models predict the largest to within {fit.holdout.worst_error:.2%}"
    return Answer("scaling", headline, [*advice, *command, *cautions], table)


def add_command(summary: Summary, law: ScalingLaw) -> str:
    """Return the command that adds a law's advised run. It needs no number for a study's only question."""
    number = summary.laws.index(law) + 1
    return "lehr predict --add" + (f" --law {number}" if number > 1 or summary.mixture_law else "")


def largest_run(summary: Summary, law: ScalingLaw) -> str:
    """Name the run whose compute the advice takes multiples of."""
    return max(law.models, key=lambda name: summary.models[name].flops or 0)


def check_sentences(summary: Summary, law: ScalingLaw) -> list[str]:
    """Set each run that `lehr predict --add` wrote beside its prediction."""
    sentences = []
    for check in law.checks:
        expected = check.predicted
        place = "inside" if expected.low <= check.measured <= expected.high else "outside"
        sentences.append(
            f"{summary.label(check.model)} was predicted to score {expected.value:.3f}, and scored "
            f"{check.measured:.3f} ({check.measured / expected.value - 1:+.2%}). "
            f"That is {place} the 95% interval, {_ends(expected)}."
        )
    return sentences


def _left_out_table(holdout: SizeHoldout, metric: str, sizes: int) -> Table:
    records = []
    for point in holdout.points:
        predicted, measured = point["predicted"], point["loss"]
        scores = {"predicted": predicted, "measured": measured, "error": predicted / measured - 1}
        records.append({"tokens": point["tokens"]} | scores)
    styles = {"tokens": short, "predicted": "{:.4f}".format, "measured": "{:.4f}".format, "error": "{:+.2%}".format}
    caption = (
        f"Bits per byte on {metric} (lower is better) at {short(holdout.parameters)} parameters, "
        f"by a law fitted to the {sizes - 1} smaller sizes."
    )
    return Table([Column.figure(key, write) for key, write in styles.items()], records, caption)


def _what_would_help(fit: LawFit) -> str:
    return " ".join(["What would help:", *fit.advice])


def law_lines(fit: LawFit, size: str) -> list[str]:
    """State a law and its held-out check, or else why it is loose and what would help. `size` is what N counts."""
    basis = f"{fit.points} runs of {fit.sizes} sizes"
    if fit.verdict == "pinned":
        return [*check_lines(fit), *fit.cautions, f"{formula(fit)}, from {basis} (N: {size}, D: tokens)."]
    return [f"The {basis} do not pin a scaling law down.", *fit.reasons, _what_would_help(fit)]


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


def advice_lines(optimum: Optimum, pinned: bool = True, largest: str = "") -> list[str]:
    """Say what to train with a compute budget, what that will score, and how well the best size is known."""
    times = "" if short(optimum.times) == "1" else f"{short(optimum.times)} times "
    budget = f"{times}the compute of the largest run{largest and f', {largest}'} ({optimum.flops:.2g} FLOPs)"
    if not pinned:
        return [f"These runs cannot tell what to train with {budget}."]
    run, sizes, tokens = optimum.run, optimum.parameters, optimum.tokens
    if run:
        layers = counted(int(run.model["layers"]), "layer")
        advice = f"{layers} of width {run.model['width']} ({short(run.parameters)} parameters) on {short(run.tokens)}"
        expected = f"{run.loss.value:.3f} bits per byte (95% interval: {_ends(run.loss)})"
    else:
        advice = f"{short(sizes.value)} parameters on {short(tokens.value)}"
        expected = f"a loss of {optimum.loss.value:.3f} (95% interval: {_ends(optimum.loss)})"
    lines = [f"With {budget}, train {advice} tokens.", f"Expect {expected}."]
    if optimum.limited_by_text:
        lines.append(_LIMITED)
    else:
        lines[-1] += f" The best size is {_ends(sizes, short)}, on {_ends(tokens, short)} tokens."
        if run and not sizes.low <= run.parameters <= sizes.high:
            lines.append("No shape in the ladder's proportions is nearer to that.")
    return lines + _repeats(run.epochs if run else None)


def prediction_line(prediction: Prediction, pinned: bool) -> str:
    """Say what a planned run will score, and how far beyond the fitted runs it lies. A loose law gives only a range."""
    loss = f"{prediction.loss.value:.3f} ({_ends(prediction.loss)})" if pinned else _ends(prediction.loss)
    sentences = [f"{short(prediction.parameters)} parameters on {short(prediction.tokens)} tokens: a loss of {loss}."]
    ratios = {"size": prediction.times_parameters, "tokens": prediction.times_tokens}
    beyond = [f"{ratio:.3g} times the {quantity}" for quantity, ratio in ratios.items() if ratio > _EXTRAPOLATION]
    if beyond:
        sentences.append(f"That is {' and '.join(beyond)} of any run that was fitted.")
    return " ".join([*sentences, *_repeats(prediction.epochs)])


def _repeats(epochs: float | None) -> list[str]:
    if not epochs or epochs < _EXTRAPOLATION:
        return []
    effect = "a little worse" if epochs < HARMLESS_EPOCHS * _EXTRAPOLATION else "clearly worse"
    return [f"It reads the text {epochs:.3g} times. The law counts every token as new, so the score may be {effect}."]


def _ends(estimate: Estimate, write: Callable[[float], str] = "{:.3f}".format) -> str:
    return f"{write(estimate.low)} to {write(estimate.high)}"
