"""Several summaries side by side: which experiment won, and by how much."""

from collections import Counter
from collections.abc import Mapping

from lehr.analysis.checks import explained
from lehr.analysis.compare import ONE_SEED
from lehr.analysis.verdict import BEST, HELD_OUT, NOT_RANKED, Cell, Standing, rank
from lehr.params.tuning import FINE_TUNES, PREFERENCES
from lehr.report import standings
from lehr.report.layout import Column, Record
from lehr.report.means import Summary, cell_of, group_name, groups_of
from lehr.report.standings import Lead
from lehr.report.study_answers import Answer


def experiments_answer(summaries: Mapping[str, Summary]) -> Answer:
    """Rank the experiments by the best of the models in which they differ, on the text that most of them share."""
    changed = _changed_models(summaries)
    score, parts = _deciding_score(summaries, changed)
    candidates: dict[str, Cell] = {}
    lines = []
    for label, summary in summaries.items():
        contenders = _contenders(summary, changed, with_fine_tunes=score in (HELD_OUT, PREFERENCES))
        own_ranking = rank(contenders, parts)
        if own_ranking:
            candidates[label] = own_ranking[0].cell
        else:
            lines.append(f"{label} is not ranked: {_why_no_score(summary, changed)}.")

    ranking = rank(candidates, parts)
    lines += [f"{place.label} is not ranked: {place.reason}." for place in ranking if place.reason]
    ranking = [place for place in ranking if place.verdict != NOT_RANKED]
    if len(ranking) < 2:
        is_alone = len(candidates) == len(ranking) == 1
        headline = f"Only {ranking[0].label} has a model that can be ranked" if is_alone else None
        return Answer("experiments", headline or "These experiments cannot be ranked", lines)

    rows = [_row(place, ranking[0], summaries[place.label]) for place in ranking]
    before, after = [Column("experiment", "experiment"), Column("model", "model")], [Column("differs in", "changes")]
    table = standings.table(rows, score, before, after)
    return Answer("experiments", _headline(rows), lines + _notes(ranking, bool(changed)), table)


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


def _deciding_score(summaries: Mapping[str, Summary], changed: set[str]) -> tuple[str, list[str]]:
    """Return the score to rank by, and its parts. Where only fine-tunes changed, it is what the earliest is for."""
    kinds = {model["kind"] for each in summaries.values() for name, model in each["models"].items() if name in changed}
    if kinds and kinds <= FINE_TUNES.keys():
        score = HELD_OUT if "sft" in kinds else PREFERENCES
        return score, [score]
    metrics = Counter((each["metric"]["name"], *each["metric"]["scores"]) for each in summaries.values())
    score, *parts = max(metrics, key=lambda metric: (metric[0] is not None, metrics[metric]))
    return score, parts


def _contenders(summary: Summary, changed: set[str], with_fine_tunes: bool) -> dict[str, Cell]:
    """Return the groups that may stand for an experiment. A fine-tune is not judged by prose beside its base."""
    models = summary["models"]
    groups = [names for names in groups_of(summary) if with_fine_tunes or models[names[0]]["kind"] not in FINE_TUNES]
    if not changed.isdisjoint(models):
        groups = [names for names in groups if not changed.isdisjoint(names)]
    return {names[0]: cell_of(summary, names) for names in groups}


def _why_no_score(summary: Summary, changed: set[str]) -> str:
    for name, model in summary["models"].items():
        if model["status"] == "diverged" and (name in changed or not changed):
            return f"{name} diverged"
    return "it has no model with a score to compare"


def _row(place: Standing, first: Standing, summary: Summary) -> Record:
    record = place.record()
    model = group_name(summary, record["models"])
    changes = standings.differences(first.cell[0], place.cell[0])
    return standings.row(record, place.behind, experiment=place.label, model=model, changes=changes)


def _headline(rows: list[Record]) -> str:
    if rows[0]["verdict"] != BEST:
        return "None of these experiments has a sound model"
    if not any(row["difference"] for row in rows):
        return "These experiments have the same best score"
    winner, lead = rows[0]["experiment"], Lead.of(rows)
    if lead is None:
        return f"{winner} wins, since no other experiment has a sound model"
    rival = f"{lead.rival['experiment']} by {lead.amount(with_unit=False)}{lead.interval()}"
    return f"{winner} wins, ahead of {rival}" if lead.is_clear else f"No clear winner: {winner} leads {rival}"


def _notes(ranking: list[Standing], any_changed: bool) -> list[str]:
    judged_by = "the best of the models in which the experiments differ" if any_changed else "its best model"
    notes = [f"Each experiment is judged by {judged_by}."]
    if all(len(place.cell) == 1 for place in ranking):
        notes.append(ONE_SEED)
    winner = ranking[0].cell[0]
    losses = [flag for flag in winner.flags if flag.label == "forgot"]
    return notes + [f"In {ranking[0].label}, {explained(winner.name, flag)}" for flag in losses]
