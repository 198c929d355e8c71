"""Rankings in words and as tables: of a study's models, of a sweep's values, and of several studies."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from lehr.analysis.checks import FORGOT
from lehr.analysis.comparisons import ONE_SEED, SCALES
from lehr.analysis.recipe import factors, shown
from lehr.analysis.scores import MEASURES, UNITS
from lehr.analysis.summary import BEST, NOT_RANKED, UNTESTED, Change, Place, Series, Summary, Sweep, own_scores
from lehr.analysis.verdict import Candidate, Group, challengers, group_of, mean_of, rank
from lehr.params.methods import METHODS
from lehr.report.layout import Answer, Column, Record, Table, first_few, score_title, written, written_range

_MOST_DIFFERENCES = 3
_MOST_CHARACTERS = 40  # Of one value, which may be a whole template.


class _Lead(NamedTuple):
    """How far the nearest rival is `behind` a ranking's winner. That is one not clearly behind, if there is any."""

    rival: str
    behind: Change

    @classmethod
    def of(cls, places: Mapping[str, Place]) -> "_Lead | None":
        leads = [cls(*each) for each in challengers(places).items()]
        return min(leads, key=lambda lead: (lead.is_clear, abs(lead.behind.value)), default=None)

    @property
    def is_clear(self) -> bool:
        return self.behind.verdict == "worse"

    def text(self, with_unit: bool = True, with_interval: bool = True) -> str:
        """Write what follows "ahead of" or "leads"."""
        behind, measure = self.behind, self.behind.measure
        text = f"{self.rival} by {written(abs(behind.value), measure)}"
        if with_unit and measure != "accuracy":
            text += f" {UNITS[measure]}"
        if not with_interval:
            return text
        if behind.low is None or behind.high is None:
            return f"{text} (untested: there is no interval)"
        low, high = sorted(-MEASURES[measure] * end for end in (behind.low, behind.high))
        return f"{text} (95% interval: {written_range(low, high, measure)})"


def _row(place: Place, **labels: Any) -> Record:
    """Return a place's row. `labels` are its other cells."""
    behind = place.behind.model_dump() if place.behind else {}
    return {
        **labels,
        "seeds": len(place.models),
        **{key: getattr(place, key) for key in ("measure", "mean", "verdict")},
        "difference": behind.get("value"),
        "against_best": behind.get("verdict"),
        **{key: behind.get(key) for key in ("low", "high", "unseen", "seen")},
        "over": " and ".join(behind.get("over", [])),
    }


def _table(rows: Sequence[Record], score: str | None, before: Sequence[Column], after: Column) -> Table:
    """Return the table of some rows, with further columns before and after those that every ranking has."""
    columns = [Column.figure("seeds", str), Column.score("mean", "mean")]
    columns += [Column.score("from the best", "difference", "+"), Column.interval("+"), Column("verdict", "verdict")]
    caption = f"Scores are {score_title(score, next(each['measure'] for each in rows if each.get('measure')))}."
    over = max((each.get("over", "") for each in rows), key=len)
    if over:
        caption += f" Intervals are paired, over {over}."
    leaked = next((each for each in rows if each.get("seen")), None)
    if leaked:
        total = leaked["seen"] + leaked["unseen"]
        caption += f" Of {total:,} items, only the {leaked['unseen']:,} count that none of these models trained on."
    return Table([*before, *columns, after], rows, caption)


def _differences(first: Candidate, other: Candidate) -> str:
    """List the choices in which a model differs from the first of its ranking."""

    def origin(candidate: Candidate) -> str:
        kind, parent = candidate.recipe[-1].kind, candidate.model.parent
        return {"pretraining": "from scratch", "pretrained": "downloaded"}.get(kind, f"{kind} of {parent}")

    def brief(value: Any) -> str:
        text = shown(value)
        return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"

    step, first_step = other.recipe[-1], first.recipe[-1]
    found = [f"{origin(other)}, not {origin(first)}"] if origin(other) != origin(first) else []
    if step.kind == first_step.kind:
        choices = factors((step,), (first_step,))
        found += [f"{key} {brief(own)}, not {brief(theirs)}" for key, (own, theirs) in choices.items()]
    if not found and step.seeds != first_step.seeds:
        found = ["seeds"]
    if len(found) > _MOST_DIFFERENCES:
        found[_MOST_DIFFERENCES:] = [f"{len(found) - _MOST_DIFFERENCES} more"]
    return "; ".join(found)


# The best model


def ranking_table(summary: Summary) -> Table | None:
    """Return each recipe's mean on the metric, its distance from the best, and what sets it apart from that."""
    if not summary.ranking or summary.ranking[0].verdict == NOT_RANKED:
        return None
    firsts = group_of(summary, [place.models[0] for place in summary.ranking])
    rows = [
        _row(place, model=summary.group_name(place.models), changes=_differences(firsts[0], first))
        for place, first in zip(summary.ranking, firsts, strict=True)
    ]
    return _table(rows, summary.metric.name, Column.texts("model"), Column("differs in", "changes"))


def best_answer(summary: Summary) -> Answer:
    """Name a study's best model, or say why it has none."""
    best, ranking, metric = summary.best, summary.ranking, summary.metric.name
    if not summary.models:
        return Answer("best", "No models yet", ["Add one under `runs` in params.yaml."])
    unranked = [name for place in ranking if place.verdict == NOT_RANKED for name in place.models]
    lines = [f"Not ranked: {first_few(unranked)}."] if unranked else []
    table = ranking_table(summary) if len(ranking) > 1 else None
    if best is None or metric is None:
        return Answer("best", _why_none_is_best(summary), lines, table)

    name = summary.group_name(best.replicates)
    if table is None:
        mean = mean_of(summary, best.replicates, metric)
        if mean and mean.low is not None:
            lines.append(f"Lower is better. The 95% interval, over {mean.over}, is {mean.low:.3f} to {mean.high:.3f}.")
        return Answer("best", f"{name} scores {ranking[0].mean:.3f} bits per byte on {metric}", lines)

    lead = _Lead.of({summary.group_name(place.models): place for place in ranking})
    if lead is None:
        claim = "is sound" if any(place.behind for place in ranking) else "can be ranked"
        return Answer("best", f"{name} is the only model that {claim}", lines, table)
    if all(len(place.models) == 1 for place in ranking):
        lines.append(ONE_SEED)
    headline = f"{name} is the best, ahead of" if lead.is_clear else f"No clear best: {name} leads"
    return Answer("best", f"{headline} {lead.text()}", lines, table)


def _why_none_is_best(summary: Summary) -> str:
    if any(model.status in ("training", "stopped") for model in summary.models.values()):
        return "Training has not finished"
    if not summary.ranking:
        return "No model has a text score" if summary.groups() else "No model finished its training"
    first, *others = summary.ranking
    if first.verdict == NOT_RANKED:
        return "No model can be ranked"
    if others:
        return f"No model is sound: {first.verdict}"
    return f"{summary.group_name(first.models)} is not sound: {first.reason}"


# A sweep


def sweep_table(summary: Summary, sweep: Sweep) -> Table:
    """Return a row for each value of each series, with its mean and its difference from the series' best."""
    rows = []
    for series in sweep.series:
        for level, place in zip(series.levels, series.places(sweep.score), strict=True):
            rows.append(
                _row(place, **{"with": series.label}, value=level.label, model=summary.group_name(level.models))
            )
        rows += [{"with": series.label, "value": label, "verdict": "diverged"} for label in series.failed]
    before = Column.texts("with") if len(sweep.series) > 1 else []
    return _table(rows, sweep.score, [*before, Column(sweep.factor, "value")], Column("model", "model"))


class _Outcome(NamedTuple):
    """The label of a series' winner, if it has one, and its lead."""

    winner: str | None
    lead: _Lead | None

    @classmethod
    def of(cls, series: Series, score: str) -> "_Outcome":
        # Quotes set a label apart from the sentence around it. A number needs none.
        labels = [f'"{level.label}"' if level.value is None else level.label for level in series.levels]
        winner = labels[series.best] if series.levels[series.best].verdict == BEST else None
        return cls(winner, _Lead.of(dict(zip(labels, series.places(score), strict=True))))

    @property
    def is_decided(self) -> bool:
        return self.lead.is_clear if self.lead else self.winner is not None


def sweep_answer(summary: Summary, sweep: Sweep) -> Answer:
    """Name a sweep's best value, or say that there is no clear one."""
    outcomes = [_Outcome.of(series, sweep.score) for series in sweep.series]
    notes = [] if sweep.factor in SCALES else _sweep_notes(summary, sweep, outcomes)
    return Answer("sweep", _sweep_headline(sweep.factor, outcomes), notes, sweep_table(summary, sweep), sweep.factor)


def _sweep_headline(factor: str, outcomes: list[_Outcome]) -> str:
    clear_winners = [outcome.winner for outcome in outcomes if outcome.is_decided]
    is_untested = all(lead and lead.behind.verdict == UNTESTED for _, lead in outcomes)
    if len(set(clear_winners)) > 1:
        return f"The best {factor} depends on the other settings"
    if all(winner is None for winner, _ in outcomes):
        return f"No {factor} gives a sound model"
    if len(outcomes) > 1:
        if clear_winners:
            count = f"{len(clear_winners)} of {len(outcomes)}"
            return f"The best {factor} is {clear_winners[0]}, clearly so in {count} comparisons"
        return f"The best {factor} is untested" if is_untested else f"No {factor} is clearly the best"

    ((best, lead),) = outcomes
    if lead is None:
        return f"The best {factor} is {best}, since no other gives a sound model"
    if is_untested:
        return f"The best {factor} is untested: {best} leads {lead.text(with_interval=False)}, with no interval"
    if not lead.is_clear:
        return f"No {factor} is clearly the best: {best} is not clearly ahead of {lead.rival}"
    return f"The best {factor} is {best}, ahead of {lead.text(with_interval=False)}"


def _sweep_notes(summary: Summary, sweep: Sweep, outcomes: list[_Outcome]) -> list[str]:
    """Return what a reader should know before acting on a sweep."""
    levels = [level for series in sweep.series for level in series.levels]
    notes = list(dict.fromkeys(note for level in levels for note in level.notes))[:3]
    if not all(outcome.is_decided for outcome in outcomes) and max(len(level.models) for level in levels) == 2:
        notes.append("Two seeds make wide intervals. A third would narrow them a lot.")
    series, best = sweep.series[0], summary.best
    values = [level.value for level in series.levels]
    if len(values) > 2 and None not in values and not series.failed and outcomes[0].is_decided:
        end = {0: "lowest", len(values) - 1: "highest"}.get(series.best)
        if end and values[series.best] != 0:
            notes.append(f"The best is the {end} value that was compared, so a better one may lie beyond it.")
    if best and sweep.score == summary.metric.name and all(best.model not in level.models for level in series.levels):
        name, score = summary.group_name(best.replicates), summary.ranking[0].mean
        notes.append(f"The lowest score of the whole study is that of {name}, {score:.4f}.")
    return notes


# Experiments


def experiments_answer(summaries: Mapping[str, Summary]) -> Answer:
    """Rank some summaries by the best of the models in which they differ, on the text that most of them share."""
    changed = _changed_models(summaries)
    score, parts = _deciding_score(summaries, changed)
    groups: dict[str, Group] = {}
    lines = []
    for label, summary in summaries.items():
        own = rank(_contenders(summary, changed, with_fine_tunes=score in own_scores()), parts).places
        diverged = [name for name, model in summary.models.items() if model.status == "diverged"]
        causes = [f"{name} diverged" for name in diverged if name in changed or not changed]
        if own:
            groups[label] = group_of(summary, next(iter(own.values())).models)
        else:
            lines.append(f"{label} is not ranked: {next(iter(causes), 'it has no model with a score to compare')}.")

    all_places = rank(groups, parts).places
    lines += [f"{label} is not ranked: {place.reason}." for label, place in all_places.items() if place.reason]
    places = {label: place for label, place in all_places.items() if place.verdict != NOT_RANKED}
    if len(groups) == len(places) == 1:
        return Answer("experiments", f"Only {next(iter(places))} has a model that can be ranked", lines)
    if len(places) < 2:
        return Answer("experiments", "These experiments cannot be ranked", lines)

    winner = next(iter(places))
    best, rows = groups[winner][0], []
    for label, place in places.items():
        model = summaries[label].group_name(place.models)
        rows.append(_row(place, experiment=label, model=model, changes=_differences(best, groups[label][0])))
    judged_by = "the best of the models in which the experiments differ" if changed else "its best model"
    lines.append(f"Each experiment is judged by {judged_by}.")
    if all(len(place.models) == 1 for place in places.values()):
        lines.append(ONE_SEED)
    lines += [f"In {winner}, {flag.explained(best.name)}" for flag in best.model.flags if flag.label == FORGOT]
    table = _table(rows, score, Column.texts("experiment", "model"), Column("differs in", "changes"))
    return Answer("experiments", _experiments_headline(winner, places), lines, table)


def _changed_models(summaries: Mapping[str, Summary]) -> set[str]:
    """Return the names of the models that differ between the summaries.

    If models were only added or removed, there is nothing to set them against, and none are returned.
    """
    versions = defaultdict(list)
    for summary in summaries.values():
        for name, model in summary.models.items():
            versions[name].append(repr([model.settings, model.seeds, model.bpb]))
    edited = {name for name, found in versions.items() if len(set(found)) > 1}
    added_or_removed = {name for name, found in versions.items() if len(found) < len(summaries)}
    return edited | added_or_removed if edited else set()


def _deciding_score(summaries: Mapping[str, Summary], changed: set[str]) -> tuple[str | None, list[str]]:
    """Return the score to rank by, and its parts. Where only fine-tunes changed, it is what the earliest is for."""
    models = [model for each in summaries.values() for name, model in each.models.items() if name in changed]
    if models and all(model.is_fine_tune for model in models):
        score = min(models, key=lambda model: list(METHODS).index(model.kind)).own_score
        return score, [score]
    metrics = Counter((each.metric.name, tuple(each.metric.scores)) for each in summaries.values())
    name, parts = max(metrics, key=lambda metric: (metric[0] is not None, metrics[metric]))
    return name, list(parts)


def _contenders(summary: Summary, changed: set[str], with_fine_tunes: bool) -> dict[str, Group]:
    """Return the groups that may stand for an experiment. A fine-tune is not judged by prose beside its base."""
    groups = [names for names in summary.groups() if with_fine_tunes or not summary.models[names[0]].is_fine_tune]
    if not changed.isdisjoint(summary.models):
        groups = [names for names in groups if not changed.isdisjoint(names)]
    return {names[0]: group_of(summary, names) for names in groups}


def _experiments_headline(winner: str, places: Mapping[str, Place]) -> str:
    if places[winner].verdict != BEST:
        return "None of these experiments has a sound model"
    if not any(place.behind and place.behind.value for place in places.values()):
        return "These experiments have the same best score"
    lead = _Lead.of(places)
    if lead is None:
        return f"{winner} wins, since no other experiment has a sound model"
    headline = f"{winner} wins, ahead of" if lead.is_clear else f"No clear winner: {winner} leads"
    return f"{headline} {lead.text(with_unit=False)}"
