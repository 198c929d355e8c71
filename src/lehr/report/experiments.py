"""Several summaries side by side: which experiment won, and by how much."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lehr.analysis.compare import HELD_OUT, better_side, same_examples
from lehr.analysis.intervals import Difference, Scored, difference
from lehr.analysis.recipe import shown
from lehr.analysis.scores import MEASURES
from lehr.params.tuning import PREFERENCES
from lehr.report.answers import first_few
from lehr.report.layout import Column, Table, figure
from lehr.report.means import (
    Mean,
    Summary,
    figures_of,
    group_name,
    groups_of,
    mean_of,
    score_title,
    written,
    written_interval,
)
from lehr.report.questions import Answer

_OWN_SCORES = {"sft": HELD_OUT, "dpo": PREFERENCES}
_MOST_CHANGES = 4


@dataclass(frozen=True)
class Entrant:
    """The group of models that stands for one experiment."""

    label: str
    summary: Summary
    names: list[str]
    score: str
    mean: Mean

    @property
    def models(self) -> list[Mapping[str, Any]]:
        """Its models' entries in the summary."""
        return [self.summary["models"][name] for name in self.names]

    @property
    def parts(self) -> list[str]:
        """The scores that its score is the mean of."""
        metric = self.summary["metric"]
        return metric["scores"] if self.score == metric["name"] else [self.score]


def experiments_answer(summaries: Mapping[str, Summary]) -> Answer:
    """Rank the experiments by the best of the models in which they differ, on the text that most of them share."""
    changed = _changed_models(summaries)
    own_score = _own_score(summaries, changed)
    found = {label: _entrant(label, summary, changed, own_score) for label, summary in summaries.items()}
    entrants = [entrant for entrant in found.values() if entrant]
    rivals = max(([other for other in entrants if _comparable(one, other)] for one in entrants), key=len, default=[])
    lines = []
    unscored = [label for label, entrant in found.items() if entrant is None]
    if unscored:
        lines.append(f"No model that can be ranked is in {first_few(unscored)}.")
    apart = [entrant.label for entrant in entrants if all(entrant is not rival for rival in rivals)]
    if apart:
        lines.append(f"Not ranked, for being scored on other text than {rivals[0].label}: {first_few(apart)}.")
    if len(rivals) < 2:
        return Answer("experiments", "These experiments cannot be ranked", lines)

    measure = rivals[0].mean.measure
    rivals.sort(key=lambda entrant: -MEASURES[measure] * entrant.mean.value)
    winner = rivals[0]
    records = [_record(entrant, winner) for entrant in rivals]
    lines += _notes(rivals, records)
    return Answer("experiments", _headline(records, bool(changed)), lines, _table(records, winner))


def _changed_models(summaries: Mapping[str, Summary]) -> set[str]:
    """Return the names of the models that are not the same in every summary."""
    names = {name for summary in summaries.values() for name in summary["models"]}

    def versions(name: str) -> set[str]:
        found = [summary["models"].get(name, {}) for summary in summaries.values()]
        return {repr([model.get(key) for key in ("settings", "seeds", "bpb")]) for model in found}

    return {name for name in names if len(versions(name)) > 1}


def _own_score(summaries: Mapping[str, Summary], changed: set[str]) -> str | None:
    """Where only fine-tunes changed, return the score of what the earliest of them is for."""
    kinds = {
        model["kind"] for summary in summaries.values() for name, model in summary["models"].items() if name in changed
    }
    if not kinds or not kinds <= _OWN_SCORES.keys():
        return None
    score = HELD_OUT if "sft" in kinds else PREFERENCES
    everywhere = all(
        any(figures_of(each, model, score) for model in each["models"].values()) for each in summaries.values()
    )
    return score if everywhere else None


def _entrant(label: str, summary: Summary, changed: set[str], own_score: str | None) -> Entrant | None:
    score = own_score or summary["metric"]["name"]
    entrants = []
    for names in groups_of(summary):
        first = summary["models"][names[0]]
        # Release 0.1.0 had no `not_ranked`, and left out the models that had not cooled down.
        is_ranked = own_score or not first.get("not_ranked", first["cooled"] is False)
        mean = mean_of(summary, names, score) if score and is_ranked else None
        if mean:
            entrants.append(Entrant(label, summary, names, score, mean))
    entrants = [each for each in entrants if not changed.isdisjoint(each.names)] or entrants
    return max(entrants, key=lambda each: MEASURES[each.mean.measure] * each.mean.value, default=None)


def _comparable(one: Entrant, other: Entrant) -> bool:
    """Whether two entrants were scored on the same text, as far as their summaries tell."""
    first, second = one.models[0], other.models[0]
    if len(one.parts) != len(other.parts) or (first["cooled"] is False) != (second["cooled"] is False):
        return False
    if one.score in _OWN_SCORES.values() and not same_examples(first["settings"], second["settings"]):
        return False
    if _blocks(one) and _blocks(other):
        return all(np.array_equal(a[0, 1], b[0, 1]) for a, b in zip(_blocks(one), _blocks(other), strict=True))
    return _amounts(one) == _amounts(other)


def _amounts(entrant: Entrant) -> list[Any]:
    model = entrant.models[0]
    if entrant.score == HELD_OUT:
        return [model["tokenizer"], model["facts"].get("examples", {}).get("validation")]
    return [[model["evals"][part].get(key) for key in ("bytes", "documents", "items")] for part in entrant.parts]


def _blocks(entrant: Entrant) -> list[Any]:
    """Return an array of [seeds, 2, blocks] for each part of the score. An older summary has none."""
    found = [[model.get("blocks", {}).get(part) for model in entrant.models] for part in entrant.parts]
    return [np.array(of_part) for of_part in found] if all(map(all, found)) else []


def _difference(winner: Entrant, other: Entrant) -> tuple[Difference, bool]:
    """Return how far an entrant is behind the winner, and whether the interval is paired by document."""
    value = other.mean.value - winner.mean.value
    if _blocks(winner) and _blocks(other):
        sets = [Scored(a[:, 0], b[:, 0], a[0, 1]) for a, b in zip(_blocks(winner), _blocks(other), strict=True)]
        same_seeds = [model["seeds"] for model in winner.models] == [model["seeds"] for model in other.models]
        return difference(sets, same_seeds), True
    errors = [(figures_of(each.summary, each.models[0], each.score) or {}).get("stderr") for each in (winner, other)]
    if not all(errors):
        return Difference(value, None, None, []), False
    margin = 1.96 * math.hypot(*(error or 0 for error in errors))
    return Difference(value, value - margin, value + margin, ["documents"]), False


def _record(entrant: Entrant, winner: Entrant) -> dict[str, Any]:
    record = {
        "experiment": entrant.label,
        "model": group_name(entrant.names),
        "seeds": len(entrant.names),
        "measure": entrant.mean.measure,
        "mean": entrant.mean.value,
    }
    if entrant is winner:
        return record | {"difference": None, "low": None, "high": None, "verdict": "best"}
    change, is_paired = _difference(winner, entrant)
    is_worse = better_side(change, entrant.mean.measure) == "first"
    return record | {
        "difference": entrant.mean.value - winner.mean.value,
        "low": change.low,
        "high": change.high,
        "verdict": "worse" if is_worse else "no clear difference",
        "paired": is_paired,
        "changes": _changes(winner.models[0], entrant.models[0]),
    }


def _changes(best: Mapping[str, Any], other: Mapping[str, Any]) -> str:
    """List the settings in which a model differs from the winner."""
    ours, theirs = ({**model["settings"], "seeds": model["seeds"]} for model in (other, best))
    keys = [key for key in theirs | ours if ours.get(key) != theirs.get(key)]
    changes = [f"{key} {shown(ours.get(key))}, not {shown(theirs.get(key))}" for key in keys[:_MOST_CHANGES]]
    if len(keys) > _MOST_CHANGES:
        changes.append(f"{len(keys) - _MOST_CHANGES} more")
    return "; ".join(changes)


def _headline(records: list[dict[str, Any]], any_changed: bool) -> str:
    winner, runner_up, *_ = records
    if not any_changed:
        return "These experiments have the same models"
    close = [record for record in records[1:] if record["verdict"] != "worse"]
    rival = close[0] if close else runner_up
    lead = written(abs(rival["difference"]), rival["measure"])
    if rival["low"] is not None:
        ends = sorted(-MEASURES[rival["measure"]] * rival[end] for end in ("low", "high"))
        lead += f" (95% interval: {written_interval({'measure': rival['measure'], 'low': ends[0], 'high': ends[1]})})"
    if close:
        return f"No clear winner: {winner['experiment']} leads {rival['experiment']} by {lead}"
    return f"{winner['experiment']} wins, ahead of {rival['experiment']} by {lead}"


def _notes(rivals: list[Entrant], records: list[dict[str, Any]]) -> list[str]:
    notes = ["Each experiment is judged by the best of the models in which the experiments differ."]
    if all(len(entrant.names) == 1 for entrant in rivals):
        notes.append("One seed only: the intervals say nothing of how much another seed would change the result.")
    if not all(record["paired"] for record in records[1:]):
        notes.append("An older summary lacks what it takes to pair documents, which makes its interval much wider.")
    return notes


def _table(records: list[dict[str, Any]], winner: Entrant) -> Table:
    measure = winner.mean.measure
    columns = [
        Column("experiment", "experiment"),
        Column("model", "model"),
        figure("seeds", "seeds", str),
        figure("mean", "mean", lambda mean: written(mean, measure)),
        figure("from the best", "difference", lambda value: written(value, measure, "+")),
        Column("95% interval", "low", lambda record: written_interval(record, "+")),
        Column("", "verdict"),
        Column("differs in", "changes"),
    ]
    return Table(columns, records, f"Scores are {score_title(winner.score, measure)}.")
