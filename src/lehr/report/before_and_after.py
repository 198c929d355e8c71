"""In words: what each phase and fine-tune gained on its parent and lost, and what an export's quantising cost."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from lehr.analysis.parents import all_changes
from lehr.analysis.scores import UNITS
from lehr.analysis.verdict import HELD_OUT, OWN_SCORES, Change
from lehr.console import printable
from lehr.params.tuning import PREFERENCES
from lehr.report.layout import Column, Table

_MOST_DETAILED = 2  # In the terminal. A sweep may have dozens.
_MOST_SCORES = 2  # Of those gained, and of those lost, in a headline.
_QUOTED_CHARACTERS = 80
# For each outcome: what it says of one model, and of several.
_OUTCOMES = {
    "improves": ("{name} improves on {parent}", "improved"),
    "trade-off": ("{name} gains on {parent} at a high cost", "gained at a high cost"),
    "unclear": ("{name} shows no real gain on {parent}", "showed no real gain"),
    "untested": ("What {name} learnt beyond {parent} is untested", "went untested"),
    "worse": ("{name} is worse than {parent}", "got worse"),
    "damaged": ("{name} has lost what {parent} knew, and is worse than token counts", "fell below token counts"),
}
# For each gap in the measurements: what a headline says of it, and what would close it.
_NOT_MEASURED = {
    "learnt": ("no score tests its training", "A held-out score of both models would show what it learnt."),
    "answers": ("its answers are untested", "An entry of `evals` with `task: generate` would test its answers."),
    "lost": ("what it lost was not measured", "An entry of `evals` on other text would show what it lost."),
}


def trained_further(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return the phases and fine-tunes that could be set against their parents. The winners of sweeps come first."""
    winners = [
        series["levels"][series["best"]]["models"][0]
        for sweep in summary["sweeps"]
        for series in sweep["series"]
        if sweep["score"] in OWN_SCORES
    ]
    models = {name: summary["models"][name] for name in [*winners, *summary["models"]]}
    return {name: model for name, model in models.items() if model["against_parent"] and model["kind"] != "cooldown"}


def parents_headline(models: Mapping[str, Any]) -> str:
    """Weigh what some models gained on their parents against what they lost."""
    if len(models) > 1:
        counts = Counter(model["against_parent"]["outcome"] for model in models.values())
        parts = [f"{counts[outcome]} {verb}" for outcome, (_, verb) in _OUTCOMES.items() if counts[outcome]]
        return f"Of {len(models)} models that were trained further, {', '.join(parts)}"
    ((name, model),) = models.items()
    against = model["against_parent"]
    changes = all_changes(model, against)
    own = [score for score in changes if score in OWN_SCORES]
    # A task says more than the loss on its examples does.
    shown = sorted(against["gained"], key=own.__contains__)[:_MOST_SCORES] or own
    if not against["gained"]:
        shown += [score for score in against["scores"] if changes[score]["measure"] == "accuracy"][:1]
    shown += [score for score in own if changes[score]["verdict"] == "worse"] + against["forgot"][:_MOST_SCORES]
    facts = [f"{_name(score)} goes from {_from_to(changes[score], 2)}" for score in dict.fromkeys(shown)]
    facts += [_NOT_MEASURED[gap][0] for gap in against["not_measured"]]
    verdict = _OUTCOMES[against["outcome"]][0].format(name=name, parent=model["parent"])
    return f"{verdict}: {'; '.join(facts)}" if facts else verdict


def parents_table(models: Mapping[str, Any]) -> Table:
    """Return a row for each model that was trained further, with what it gained and lost."""
    rows = []
    for name, model in models.items():
        against = model["against_parent"]
        changes = all_changes(model, against)
        row = {"model": name, "parent": model["parent"], "outcome": against["outcome"]}
        for key in ("gained", "forgot"):
            row[key] = "; ".join(f"{score} {_from_to(changes[score], 2, with_unit=False)}" for score in against[key])
        row["not measured"] = ", ".join(against["not_measured"])
        rows.append(row)
    columns = [Column(key, key) for key in ("model", "parent", "outcome", "gained", "forgot", "not measured")]
    caption = "Each is set against its parent on items that neither trained on. Texts are scored in bits per byte."
    return Table(columns, rows, caption)


def parents_lines(models: Mapping[str, Any]) -> list[str]:
    """Set the first few of some models against their parents, score by score."""
    lines = []
    for name, model in list(models.items())[:_MOST_DETAILED]:
        lines.append(f"{name} against {model['parent']}, with the 95% interval of each change:")
        lines += [f"  {detail}" for detail in _details(name, model)]
    if len(models) > _MOST_DETAILED:
        lines.append(f"The dashboard has the details of all {len(models)}.")
    return lines


def caveats(model: Mapping[str, Any]) -> list[str]:
    """Say what is not known of a model against its parent."""
    against = model["against_parent"]
    withheld = [f"{score} is not compared: {reason}" for score, reason in against["withheld"].items()]
    return withheld + [_NOT_MEASURED[gap][1] for gap in against["not_measured"]]


def _details(name: str, model: Mapping[str, Any]) -> list[str]:
    against = model["against_parent"]
    lines = [_change_line(score, change) for score, change in all_changes(model, against).items()]
    if against["held_out"] and model["kind"] == "dpo":
        margin = model["evals"][PREFERENCES]["margin"]
        lines[0] += f" The mean margin is {margin['value']:+.3f}{_interval(margin, '{:+.3f}'.format)}."
    lines += caveats(model)
    for reply in against["replies"][:1]:
        lines.append(
            f"A held-out prompt: {_quoted(reply['prompt'])}, for which the data has {_quoted(reply['wanted'])}"
        )
        lines += [f"  {model['parent']}: {_quoted(reply['before'])}", f"  {name}: {_quoted(reply['after'])}"]
    return lines


def _name(score: str) -> str:
    return "the share of held-out pairs ranked right" if score == PREFERENCES else score


def _from_to(change: Change, decimals: int, with_unit: bool = True) -> str:
    if change["measure"] == "accuracy":
        return f"{change['first']:.1%} to {change['second']:.1%}"
    figures = f"{change['first']:.{decimals}f} to {change['second']:.{decimals}f}"
    return f"{figures} {UNITS[change['measure']]}" if with_unit else figures


def _change_line(score: str, change: Change) -> str:
    style = "+.1%" if change["measure"] == "accuracy" else "+.4f"
    interval = _interval(change, lambda value: format(value, style))
    noun = "examples" if score == HELD_OUT else "passages" if change["measure"] == "bpb" else "items"
    items = f", on {change['unseen']:,} unseen {noun}" if change["unseen"] else ""
    verdict = "worse, so it forgot" if change["verdict"] == "worse" and score not in OWN_SCORES else change["verdict"]
    line = f"{_name(score)}{items}: {_from_to(change, 4)}, a change of {change['value']:{style}}{interval}: {verdict}."
    return f"{line} {change['note']}" if "note" in change else line


def _interval(change: Mapping[str, Any], write: Callable[[float], str]) -> str:
    if change["low"] is None:
        return " (no interval)"
    return f" ({write(change['low'])} to {write(change['high'])})"


def _quoted(text: str) -> str:
    line = printable(" ".join(text.split()))
    return f'"{line}"' if len(line) <= _QUOTED_CHARACTERS else f'"{line[:_QUOTED_CHARACTERS]}…"'


def dropped_lines(summary: Mapping[str, Any]) -> list[str]:
    """Count the rows that each fine-tune left out. Fine-tunes that left out the same share a line."""
    names_by_loss: dict[str, list[str]] = {}
    for name, model in summary["models"].items():
        examples = model["facts"].get("examples", {})
        dropped = examples.get("dropped")
        if dropped:
            count = sum(dropped.values())
            read = examples["train"] + examples["validation"] + count + model["facts"].get("records", {}).get("seen", 0)
            reasons = ", ".join(f"{rows:,} {reason}" for reason, rows in dropped.items())
            names_by_loss.setdefault(f"{count:,} of {read:,} rows ({count / read:.0%}): {reasons}", []).append(name)
    return [f"{', '.join(names)} dropped {loss}." for loss, names in names_by_loss.items()]


def export_lines(summary: Mapping[str, Any]) -> list[str]:
    """Describe each GGUF file."""
    files = {name: facts["gguf"] for name, facts in summary["exports"].items() if "gguf" in facts}
    return [f"exports/{name}: {gguf_sentence(file)}" for name, file in files.items()]


def gguf_sentence(file: Mapping[str, Any]) -> str:
    """Give a GGUF file's size, and what quantising it cost."""
    sentence = f"model.gguf takes {file['bytes'] / 1e6:,.1f} MB in {file['type']}."
    cost = file.get("cost")
    if cost and cost["value"] is not None:
        change = f"{cost['value']:+.4f}{_interval(cost, '{:+.4f}'.format)}"
        sentence += f" Quantising changes its {cost['before']:.4f} bits per byte on {cost['text']} by {change}."
    return sentence
