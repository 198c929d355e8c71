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
from lehr.report.layout import Column, Table
from lehr.report.means import (
    Mean,
    Summary,
    figures_of,
    group_name,
    groups_of,
    mean_of,
    ranking_columns,
    score_title,
    written,
    written_interval,
)
from lehr.report.study_answers import Answer

_OWN_SCORES = {"sft": HELD_OUT, "dpo": PREFERENCES}
_MOST_CHANGES = 4


@dataclass(frozen=True)
class Candidate:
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
    candidates = []
    lines = []
    for label, summary in summaries.items():
        groups = _contenders(summary, changed, own_score)
        candidate = _candidate(label, summary, groups, own_score)
        if candidate:
            candidates.append(candidate)
        else:
            lines.append(f"{label} is not ranked: {_why_unranked(summary, changed)}.")

    alike = [[other for other in candidates if not _obstacle(one, other)] for one in candidates]
    rivals = max(alike, key=len, default=[])
    for candidate in candidates:
        obstacle = _obstacle(rivals[0], candidate)
        if obstacle:
            lines.append(f"{candidate.label} is not ranked against {rivals[0].label}: {obstacle}.")
    if len(candidates) == 1:
        return Answer("experiments", f"Only {candidates[0].label} has a model that can be ranked", lines)
    if len(rivals) < 2:
        return Answer("experiments", "These experiments cannot be ranked", lines)

    measure = rivals[0].mean.measure
    rivals.sort(key=lambda candidate: -MEASURES[measure] * candidate.mean.value)
    winner = rivals[0]
    records = [_record(candidate, winner) for candidate in rivals]
    lines += _notes(rivals, records, bool(changed))
    return Answer("experiments", _headline(records), lines, _table(records, winner))


def _changed_models(summaries: Mapping[str, Summary]) -> set[str]:
    """Return the names of the models that differ between the summaries.

    If models were only added or removed, there is nothing to set them against, and none are returned.
    """
    versions: dict[str, list[str]] = {}
    for summary in summaries.values():
        for name, model in summary["models"].items():
            versions.setdefault(name, []).append(repr([model["settings"], model["seeds"], model["bpb"]]))
    edited = {name for name, found in versions.items() if len(set(found)) > 1}
    added_or_removed = {name for name, found in versions.items() if len(found) < len(summaries)}
    return edited | added_or_removed if edited else set()


def _own_score(summaries: Mapping[str, Summary], changed: set[str]) -> str | None:
    """Where only fine-tunes changed, return the score of what the earliest of them is for."""
    kinds = set()
    for summary in summaries.values():
        kinds |= {model["kind"] for name, model in summary["models"].items() if name in changed}
    if not kinds or not kinds <= _OWN_SCORES.keys():
        return None
    return HELD_OUT if "sft" in kinds else PREFERENCES


def _contenders(summary: Summary, changed: set[str], own_score: str | None) -> list[list[str]]:
    """Return the groups that may stand for an experiment. A fine-tune is not judged by prose beside its base."""
    models = summary["models"]
    groups = groups_of(summary)
    if not changed.isdisjoint(models):
        groups = [names for names in groups if not changed.isdisjoint(names)]
    if own_score:
        return groups
    bases = [names for names in groups if models[names[0]]["kind"] not in _OWN_SCORES]
    # Release 0.1.0 had no `not_ranked`, and left out the models that had not cooled down.
    return [names for names in bases if not models[names[0]].get("not_ranked", models[names[0]]["cooled"] is False)]


def _candidate(label: str, summary: Summary, groups: list[list[str]], own_score: str | None) -> Candidate | None:
    """Return the best of some groups, if any has the score."""
    score = own_score or summary["metric"]["name"]
    candidates = []
    for names in groups:
        mean = mean_of(summary, names, score) if score else None
        if mean:
            candidates.append(Candidate(label, summary, names, score, mean))
    return max(candidates, key=lambda each: MEASURES[each.mean.measure] * each.mean.value, default=None)


def _why_unranked(summary: Summary, changed: set[str]) -> str:
    for name, model in summary["models"].items():
        if changed and name not in changed:
            continue
        if model["status"] == "diverged":
            return f"{name} diverged"
        if model.get("not_ranked"):
            return f"of {name}, {model['not_ranked']}"
    return "it has no model with a score to compare"


def _obstacle(one: Candidate, other: Candidate) -> str | None:
    """Say why two candidates' scores cannot be compared, as far as their summaries tell."""
    first, second = one.models[0], other.models[0]
    if (first["cooled"] is False) != (second["cooled"] is False):
        return "only one of the two has cooled down"
    if one.score in _OWN_SCORES.values() and not same_examples(first["settings"], second["settings"]):
        return "it holds out other examples"
    if _blocks(one) and _blocks(other):
        sizes, other_sizes = ([part[0, 1].tolist() for part in _blocks(each)] for each in (one, other))
    else:
        sizes, other_sizes = _amounts(one), _amounts(other)
    return None if sizes == other_sizes else "it was scored on other text"


def _amounts(candidate: Candidate) -> list[Any]:
    model = candidate.models[0]
    if candidate.score == HELD_OUT:
        return [model["tokenizer"], model["facts"].get("examples", {}).get("validation")]
    return [[model["evals"][part].get(key) for key in ("bytes", "documents", "items")] for part in candidate.parts]


def _blocks(candidate: Candidate) -> list[Any]:
    """Return an array of [seeds, 2, blocks] for each part of the score. An older summary has none."""
    found = [[model.get("blocks", {}).get(part) for model in candidate.models] for part in candidate.parts]
    return [np.array(of_part) for of_part in found] if all(map(all, found)) else []


def _difference(winner: Candidate, other: Candidate) -> tuple[Difference, bool]:
    """Return how far a candidate is behind the winner, and whether the interval is paired by document."""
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


def _record(candidate: Candidate, winner: Candidate) -> dict[str, Any]:
    record = {
        "experiment": candidate.label,
        "model": group_name(candidate.summary, candidate.names),
        "seeds": len(candidate.names),
        "measure": candidate.mean.measure,
        "mean": candidate.mean.value,
    }
    if candidate is winner:
        return record | {"difference": None, "low": None, "high": None, "verdict": "best"}
    change, is_paired = _difference(winner, candidate)
    is_worse = better_side(change, candidate.mean.measure) == "first"
    return record | {
        "difference": candidate.mean.value - winner.mean.value,
        "low": change.low,
        "high": change.high,
        "verdict": "worse" if is_worse else "no clear difference",
        "paired": is_paired,
        "changes": _changes(winner.models[0], candidate.models[0]),
    }


def _changes(best: Mapping[str, Any], other: Mapping[str, Any]) -> str:
    """List the settings in which a model differs from the winner."""
    ours, theirs = ({**model["settings"], "seeds": model["seeds"]} for model in (other, best))
    keys = [key for key in theirs | ours if ours.get(key) != theirs.get(key)]
    keys.sort(key=lambda key: key not in ours or key not in theirs)  # Those that only one side has say less.
    changes = [f"{key} {shown(ours.get(key))}, not {shown(theirs.get(key))}" for key in keys[:_MOST_CHANGES]]
    if len(keys) > _MOST_CHANGES:
        changes.append(f"{len(keys) - _MOST_CHANGES} more")
    return "; ".join(changes)


def _headline(records: list[dict[str, Any]]) -> str:
    winner, runner_up, *_ = records
    if not any(record["difference"] for record in records):
        return "These experiments have the same best score"
    close = [record for record in records[1:] if record["verdict"] != "worse"]
    rival = close[0] if close else runner_up
    lead = written(abs(rival["difference"]), rival["measure"])
    if rival["low"] is not None:
        ends = sorted(-MEASURES[rival["measure"]] * rival[end] for end in ("low", "high"))
        lead += f" (95% interval: {written_interval({'measure': rival['measure'], 'low': ends[0], 'high': ends[1]})})"
    if close:
        return f"No clear winner: {winner['experiment']} leads {rival['experiment']} by {lead}"
    return f"{winner['experiment']} wins, ahead of {rival['experiment']} by {lead}"


def _notes(rivals: list[Candidate], records: list[dict[str, Any]], any_changed: bool) -> list[str]:
    judged_by = "the best of the models in which the experiments differ" if any_changed else "its best model"
    notes = [f"Each experiment is judged by {judged_by}."]
    if all(len(candidate.names) == 1 for candidate in rivals):
        notes.append("One seed only: the intervals say nothing of how much another seed would change the result.")
    if not all(record["paired"] for record in records[1:]):
        notes.append("An older summary lacks what it takes to pair documents, which makes its interval much wider.")
    return notes


def _table(records: list[dict[str, Any]], winner: Candidate) -> Table:
    measure = winner.mean.measure
    columns = [
        Column("experiment", "experiment"),
        Column("model", "model"),
        *ranking_columns(measure),
        Column("differs in", "changes"),
    ]
    return Table(columns, records, f"Scores are {score_title(winner.score, measure)}.")
