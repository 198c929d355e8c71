"""In words: what each phase and fine-tune gained on its parent and lost, and what an export's quantising cost."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

from lehr.analysis.scores import UNITS
from lehr.analysis.summary import HELD_OUT, AgainstParent, Change, Model, Summary, own_scores
from lehr.console import printable
from lehr.params.methods import METHODS
from lehr.report.layout import Answer, Column, Table, written, written_range

_MOST_DETAILED = 2  # In the terminal. A sweep may have dozens.
_MOST_SCORES = 2  # Of those gained, and of those lost, in a headline.
_QUOTED_CHARACTERS = 80
_PARTS_OF_AN_ACCURACY = ("change_in_answers", "change_in_format")
# For each outcome: what it says of one model, and of several.
_OUTCOMES = {
    "improves": ("{name} improves on {parent}", "improved"),
    "trade-off": ("{name} gains on {parent} at a high cost", "gained at a high cost"),
    "format": ("{name} has learnt a format, and knows no more answers than {parent} did", "learnt only a format"),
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


def trained_further(summary: Summary) -> dict[str, AgainstParent]:
    """Return how phases and fine-tunes differ from their parents, by their names. Winners of sweeps come first."""
    sweeps = [sweep for sweep in summary.sweeps if sweep.score in own_scores()]
    winners = [series.levels[series.best].models[0] for sweep in sweeps for series in sweep.series]
    models = {name: summary.models[name] for name in [*winners, *summary.models]}
    return {
        name: each.against_parent for name, each in models.items() if each.against_parent and each.kind != "cooldown"
    }


def own_label(model: Model) -> str:
    """Return what to call the score of a model on its own held-out examples."""
    return METHODS[model.kind].score_label if model.is_fine_tune else HELD_OUT


def parents_answer(summary: Summary) -> Answer | None:
    """Weigh what the models that were trained further gained on their parents against what they lost."""
    further = trained_further(summary)
    lines = []
    for name, against in list(further.items())[:_MOST_DETAILED]:
        model = summary.models[name]
        lines.append(f"{name} against {model.parent}, with the 95% interval of each change:")
        lines += [f"  {detail}" for detail in _details(name, model, against)]
        if len(further) == 1:
            return Answer("tuning", _headline(name, model, against), lines)
    if len(further) > _MOST_DETAILED:
        lines.append(f"The dashboard has the details of all {len(further)}.")
    counts = Counter(against.outcome for against in further.values())
    parts = [f"{counts[outcome]} {verb}" for outcome, (_, verb) in _OUTCOMES.items() if counts[outcome]]
    headline = f"Of {len(further)} models that were trained further, {', '.join(parts)}"
    return Answer("tuning", headline, lines, parents_table(summary)) if further else None


def _headline(name: str, model: Model, against: AgainstParent) -> str:
    changes = model.changes()
    own = [model.own_score] if against.held_out else []
    # A task says more than the loss on its examples does.
    shown = sorted(against.gained, key=own.__contains__)[:_MOST_SCORES] or own
    if not against.gained:
        shown += [score for score in against.scores if changes[score].measure == "accuracy"][:1]
    shown += [score for score in own if changes[score].verdict == "worse"] + against.forgot[:_MOST_SCORES]
    verbs = {score: "worsens" if changes[score].verdict == "worse" else "goes" for score in shown}
    facts = [f"{_name(model, score)} {verb} from {_from_to(changes[score], 2)}" for score, verb in verbs.items()]
    facts += [_NOT_MEASURED[gap][0] for gap in against.not_measured]
    verdict = _OUTCOMES[against.outcome][0].format(name=name, parent=model.parent)
    return f"{verdict}: {'; '.join(facts)}" if facts else verdict


def parents_table(summary: Summary) -> Table:
    """Return a row for each model that was trained further, with what it gained and lost."""
    rows = []
    for name, against in trained_further(summary).items():
        changes = summary.models[name].changes()
        row = {"model": name, "parent": summary.models[name].parent, "outcome": against.outcome}
        for key, scores in (("gained", against.gained), ("forgot", against.forgot)):
            row[key] = "; ".join(f"{score} {_from_to(changes[score], 2, with_unit=False)}" for score in scores)
        rows.append(row | {"not measured": ", ".join(against.not_measured)})
    caption = "Each is set against its parent on items that neither trained on. Texts are scored in bits per byte."
    return Table(Column.texts("model", "parent", "outcome", "gained", "forgot", "not measured"), rows, caption)


def caveats(against: AgainstParent) -> list[str]:
    """Say what would serve in place of training, and what is not known of a model against its parent."""
    withheld = [f"{score} is not compared: {reason}" for score, reason in against.withheld.items()]
    gaps = [_NOT_MEASURED[gap][1] for gap in against.not_measured]
    return [_open_book(score, change) for score, change in against.open_book.items()] + withheld + gaps


def _open_book(score: str, change: Change) -> str:
    """Say whether training was worth it, where looking each answer up is the other way."""
    if change.verdict == "better":
        advice = "Training beats even a retrieval that never misses"
    elif change.value <= 0:
        advice = "That is at least as good, so retrieval would serve without any training"
    else:
        advice = "That is not clearly worse, so retrieval may serve as well"
    looked_up, known = written(change.first, "accuracy"), written(change.second, "accuracy")
    difference = _with_interval(change.model_dump(), "accuracy")
    return (
        f"{score}: with the right passage in its prompt, the untrained parent answers {looked_up}, against {known} "
        f"from memory, a difference of {difference}. {advice}."
    )


def own_estimates(model: Model) -> list[str]:
    """Give the other means with an interval that a fine-tune's method recorded in its score, such as a margin."""
    lines = []
    for key, each in model.evals.get(model.own_score, {}).items():
        if isinstance(each, dict) and key != "change" and each.get("value") is not None and "low" in each:
            measure = "accuracy" if key in _PARTS_OF_AN_ACCURACY else "reward"
            lines.append(f"The mean {key.replace('_', ' ')} is {_with_interval(each, measure)}.")
    return lines


def _details(name: str, model: Model, against: AgainstParent) -> list[str]:
    lines = []
    for score, change in model.changes().items():
        is_own, measure = score not in against.scores, change.measure
        noun = "examples" if score == HELD_OUT else "passages" if measure == "bpb" else "items"
        items = f", on {change.unseen:,} unseen {noun}" if change.unseen else ""
        amount = _with_interval(change.model_dump(), measure)
        verdict = "worse, so it forgot" if change.verdict == "worse" and not is_own else change.verdict
        line = f"{_name(model, score)}{items}: {_from_to(change, 4)}, a change of {amount}: {verdict}."
        lines.append(" ".join(filter(None, [line, *(own_estimates(model) if is_own else [change.note])])))
    lines += caveats(against)
    for reply in against.replies[:1]:
        prompt, wanted, before, after = (_quoted(reply[key]) for key in ("prompt", "wanted", "before", "after"))
        lines.append(f"A held-out prompt: {prompt}, for which the data has {wanted}")
        lines += [f"  {model.parent}: {before}", f"  {name}: {after}"]
    return lines


def _name(model: Model, score: str) -> str:
    return own_label(model) if score == model.own_score != HELD_OUT else score


def _from_to(change: Change, decimals: int, with_unit: bool = True) -> str:
    if change.measure == "accuracy":
        return written_range(change.first, change.second, change.measure)
    figures = f"{change.first:.{decimals}f} to {change.second:.{decimals}f}"
    return f"{figures} {UNITS[change.measure]}" if with_unit else figures


def _with_interval(change: Mapping[str, Any], measure: str) -> str:
    interval = written_range(change["low"], change["high"], measure, "+", absent="no interval")
    return f"{written(change['value'], measure, '+')} ({interval})"


def _quoted(text: str) -> str:
    line = printable(" ".join(text.split()))
    return f'"{line}"' if len(line) <= _QUOTED_CHARACTERS else f'"{line[:_QUOTED_CHARACTERS]}…"'


def gguf_sentence(file: Mapping[str, Any]) -> str:
    """Give a GGUF file's size, and what quantising it cost."""
    sentence = f"model.gguf takes {file['bytes'] / 1e6:,.1f} MB in {file['type']}."
    cost = file.get("cost")
    if cost and cost["value"] is not None:
        # Its `before` is left out: that is on another sample than the model's score, and would seem to contradict it.
        sentence += f" Quantising changes its bits per byte on {cost['text']} by {_with_interval(cost, 'bpb')}."
    for score, each in file.get("accuracy", {}).items():
        right = written(each["accuracy"], "accuracy")
        interval = written_range(each["low"], each["high"], "accuracy", absent="no interval")
        sentence += f" Of {each['items']:,} questions of {score}, it answers {right} ({interval})"
        sentence += f", and unquantised {written(each['unquantised'], 'accuracy')}." if "unquantised" in each else "."
    return sentence
