"""Whether a fine-tune improved on its parent and what it forgot, and what an export's quantising cost."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from typing import Any

from lehr.analysis.compare import OWN_SCORES, Subject, better_side, compare
from lehr.analysis.intervals import Difference
from lehr.analysis.scores import UNITS
from lehr.console import printable
from lehr.params.tuning import PREFERENCES
from lehr.report.means import VERDICTS

_MOST_FINE_TUNES = 2  # In the terminal. A sweep may have dozens.
_QUOTED_CHARACTERS = 80


def against_parent(model: Mapping[str, Any], tuned: Subject, parent: Subject) -> dict[str, Any]:
    """Return a fine-tune's `against_parent` in summary.json. `model` is the rest of its entry."""
    # Whether either has cooled down matters when two recipes are ranked. Here the question is what one step did.
    comparison = compare([replace(parent, cooled=None)], [replace(tuned, cooled=None)], means={})
    # A parent's own held-out examples are other ones.
    scores = {name: change for name, change in comparison["differences"].items() if name not in OWN_SCORES}
    for name in scores:
        if parent.scores[name].figures.get("chat_template") != tuned.scores[name].figures.get("chat_template"):
            scores[name]["note"] = f"{parent.name} has no chat template, and was asked in raw text."
    return {
        "held_out": _preferences(model) if model["kind"] == "dpo" else _completions(model["facts"]),
        "scores": scores,
        "withheld": comparison["withheld"],
        "forgot": [name for name, change in scores.items() if change["better"] == "first"],
        "replies": model["facts"].get("replies", []),
    }


def _completions(facts: Mapping[str, Any]) -> dict[str, Any] | None:
    loss = facts.get("completion_loss") or {}
    if loss.get("before") is None or loss.get("after") is None:
        return None
    change = Difference(loss["after"] - loss["before"], None, None, [])
    if facts.get("completion_change"):
        change = Difference(**facts["completion_change"])
    return _judged("nats_per_token", loss["before"], loss["after"], change)


def _preferences(model: Mapping[str, Any]) -> dict[str, Any] | None:
    """The parent is the reference, and so rewards both replies alike. That counts as chance."""
    score = model["evals"].get(PREFERENCES)
    if score is None:
        return None
    chance = score["chance"]
    low, high = (None if score[end] is None else score[end] - chance for end in ("low", "high"))
    change = Difference(score["accuracy"] - chance, low, high, ["prompts"])
    return _judged("accuracy", chance, score["accuracy"], change)


def _judged(measure: str, before: float, after: float, change: Difference) -> dict[str, Any]:
    """Return a change in the form of a comparison's differences."""
    scores = {"measure": measure, "first": before, "second": after}
    return scores | asdict(change) | {"better": better_side(change, measure)}


def fine_tunes(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return the fine-tunes that could be set against their parents. The winners of sweeps come first."""
    winners = [
        series["levels"][series["best"]]["models"][0]
        for sweep in summary.get("sweeps", [])
        for series in sweep["series"]
        if sweep["score"] in OWN_SCORES
    ]
    models = summary["models"]
    return {name: models[name] for name in [*winners, *models] if models[name].get("against_parent")}


def fine_tune_headline(tuned: Mapping[str, Any]) -> str:
    """Say whether some fine-tunes did what they are for."""
    changes = {name: model["against_parent"]["held_out"] for name, model in tuned.items()}
    improved = [name for name, change in changes.items() if change and change["better"] == "second"]
    if len(tuned) > 1:
        return f"{len(improved)} of {len(tuned)} fine-tunes clearly improve on the model before them"
    ((name, change),) = changes.items()
    parent = tuned[name]["parent"]
    if change is None:
        return f"{name} is fine-tuned from {parent}, with no held-out examples to judge it by"
    verbs = {"second": "improves on", "first": "is worse than", None: "is no clear improvement on"}
    if change["measure"] == "accuracy":
        figures = f"it ranks {change['second']:.0%} of held-out pairs right"
    else:
        figures = f"the held-out loss goes from {change['first']:.2f} to {change['second']:.2f}"
    return f"{name} {verbs[change['better']]} {parent}: {figures}"


def fine_tune_lines(summary: Mapping[str, Any]) -> list[str]:
    """Set each fine-tune against its parent, in a few lines."""
    tuned = fine_tunes(summary)
    lines = []
    for name, model in list(tuned.items())[:_MOST_FINE_TUNES]:
        details = _details(name, model)
        if details:
            lines.append(f"{name} against {model['parent']}, with the 95% interval of each change:")
            lines += [f"  {detail}" for detail in details]
    if len(tuned) > _MOST_FINE_TUNES:
        lines.append(f"The dashboard has all {len(tuned)} fine-tunes.")
    return lines


def _details(name: str, model: Mapping[str, Any]) -> list[str]:
    against = model["against_parent"]
    lines = []
    if against["held_out"] and model["kind"] == "dpo":
        margin = model["evals"][PREFERENCES]["margin"]
        interval = _interval(margin, "{:+.3f}".format)
        line = _change_line("held-out pairs ranked right", against["held_out"])
        lines.append(f"{line} The mean margin is {margin['value']:+.3f}{interval}.")
    elif against["held_out"]:
        lines.append(_change_line("held-out loss", against["held_out"]))
    for score, change in against["scores"].items():
        lines.append(_change_line(score, change, worse="worse, so it forgot"))
    for reply in against["replies"][:1]:
        lines.append(
            f"A held-out prompt: {_quoted(reply['prompt'])}, for which the data has {_quoted(reply['wanted'])}"
        )
        lines += [f"  {model['parent']}: {_quoted(reply['before'])}", f"  {name}: {_quoted(reply['after'])}"]
    return lines


def _change_line(what: str, change: Mapping[str, Any], worse: str = "worse") -> str:
    style = ".1%" if change["measure"] == "accuracy" else ".4f"
    unit = "" if change["measure"] == "accuracy" else UNITS[change["measure"]]
    figures = f"{change['first']:{style}} to {change['second']:{style}} {unit}".strip()
    interval = _interval(change, lambda value: f"{value:+{style}}")
    verdict = worse if change["better"] == "first" else VERDICTS[change["better"]]
    line = f"{what}: {figures}, a change of {change['value']:+{style}}{interval}: {verdict}."
    return f"{line} {change['note']}" if "note" in change else line


def _interval(change: Mapping[str, Any], write: Callable[[float], str]) -> str:
    if change["low"] is None:
        return " (no interval)"
    return f" ({write(change['low'])} to {write(change['high'])})"


def _quoted(text: str) -> str:
    line = printable(" ".join(text.split()))
    return f'"{line}"' if len(line) <= _QUOTED_CHARACTERS else f'"{line[:_QUOTED_CHARACTERS]}…"'


def export_lines(summary: Mapping[str, Any]) -> list[str]:
    """Describe each GGUF file."""
    files = {name: facts["gguf"] for name, facts in summary.get("exports", {}).items() if "gguf" in facts}
    return [f"exports/{name}: {gguf_sentence(file)}" for name, file in files.items()]


def gguf_sentence(file: Mapping[str, Any]) -> str:
    """Give a GGUF file's size, and what quantising it cost."""
    sentence = f"model.gguf takes {file['bytes'] / 1e6:,.1f} MB in {file['type']}."
    cost = file.get("cost")
    if cost and cost["value"] is not None:
        change = f"{cost['value']:+.4f}{_interval(cost, '{:+.4f}'.format)}"
        sentence += f" Quantising changes its {cost['before']:.4f} bits per byte on {cost['text']} by {change}."
    return sentence
