"""Rankings in words and as tables: of a study's models, of a sweep's values, and of several studies."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from lehr.analysis.checks import FORGOT, flags_on
from lehr.analysis.comparisons import ONE_SEED, SCALES
from lehr.analysis.ladder import listed
from lehr.analysis.recipe import factors, value_label
from lehr.analysis.scores import MEASURES, UNITS
from lehr.analysis.summary import BEST, NOT_RANKED, UNTESTED, Change, Place, Rival, Summary, Sweep, Trend, own_scores
from lehr.analysis.verdict import Candidate, Group, Parts, challengers, group_of, mean_of, rank, score_names
from lehr.console import short
from lehr.params.methods import METHODS
from lehr.report.layout import Answer, Column, Record, Table, first_few, score_name, score_title, written, written_range

Rankings = Mapping[str, Sequence[Rival]]

_MOST_DIFFERENCES = 3
_MOST_CHARACTERS = 40  # Of one value, which may be a whole template.
_MOST_TRENDS = 3
_FIGURES: dict[str, Callable[[Any], str]] = {
    "parameters": short,
    "tokens": short,
    "flops": "{:.2e}".format,
    "seeds": str,
}
_FATES = {
    "holds": "holds at scale",
    "grows": "holds at scale, and grows",
    "shrinks": "shrinks at scale",
    "reverses": "reverses at scale",
    "emerges": "is clear only at the largest size",
    "unclear": "is no longer clear at scale, though it has not clearly shrunk",
    "absent": "is unclear at the smallest size and at the largest",
}


class _Outcome(NamedTuple):
    """A ranking's `winner`, if any can win, and how far its nearest `rival` is `behind`."""

    winner: str | None
    rival: str | None = None
    behind: Change | None = None

    @classmethod
    def of(cls, places: Mapping[str, Place]) -> "_Outcome":
        winner = next((label for label, place in places.items() if place.verdict == BEST), None)
        # One that is not clearly behind is nearer than any that is.
        rivals = sorted(challengers(places).items(), key=lambda each: (each[1].verdict == "worse", abs(each[1].value)))
        return cls(winner, *rivals[0]) if rivals else cls(winner)

    @property
    def is_clear(self) -> bool:
        return self.behind.verdict == "worse" if self.behind else self.winner is not None

    def headline(self, noun: str, claim: str) -> str:
        """Say which of some models, values or experiments is the best. `claim` says that of a clear winner."""
        behind = self.behind
        if behind is None:
            return f"{claim}, since no other can win" if self.winner else f"No {noun} can win"
        unit = "" if behind.measure == "accuracy" else f" {UNITS[behind.measure]}"
        lead = f"{self.rival} by {written(abs(behind.value), behind.measure)}{unit}"
        if behind.low is None or behind.high is None:
            return f"The best {noun} is untested: {self.winner} leads {lead}, with no interval"
        low, high = sorted(-MEASURES[behind.measure] * end for end in (behind.low, behind.high))
        lead += f" (95% interval: {written_range(low, high, behind.measure)})"
        if self.is_clear:
            return f"{claim}, ahead of {lead}"
        return f"No {noun} is clearly the best: {self.winner} leads {lead}"


def _row(place: Place, **labels: Any) -> Record:
    """Return a place's row. `labels` are its other cells, and `run` is what params.yaml calls its first model."""
    behind = place.behind.model_dump() if place.behind else {}
    return {
        **labels,
        "seeds": len(place.models),
        **{key: getattr(place, key) for key in ("measure", "mean", "verdict")},
        "difference": behind.get("value"),
        "against_best": behind.get("verdict"),
        **{key: behind.get(key) for key in ("low", "high", "unseen", "seen")},
        "over": " and ".join(behind.get("over", [])),
        "run": place.models[0],
    }


def _table(rows: Sequence[Record], what: str, score: str | None, before: Sequence[Column], after: Column) -> Table:
    """Return the table of some rows, with further columns before and after those that every ranking has."""
    verdict = Column("verdict", "verdict")
    if all(row["verdict"] in (BEST, row.get("against_best")) for row in rows):  # The marks say as much.
        verdict = verdict.optional()
    columns = [Column.figure("seeds", str).optional(), replace(Column.score("mean", "mean"), verdict="verdict")]
    columns += [Column.score("from the best", "difference", "+"), Column.interval("+"), verdict]
    caption = f"{what} in {score_title(score, next(each['measure'] for each in rows if each.get('measure')))}."
    over = max((each.get("over", "") for each in rows), key=len)
    if over:
        caption += f" Intervals are paired, over {over}."
    leaked = next((each for each in rows if each.get("seen")), None)
    if leaked:
        total = leaked["seen"] + leaked["unseen"]
        caption += f" Of {total:,} items, only the {leaked['unseen']:,} count that none of these models trained on."
    return Table([*before, *columns, after.optional()], rows, caption, grouped_by="with")


def _differences(summary: Summary, first: Candidate, other: Candidate) -> str:
    """List the choices in which a model differs from the first of its ranking."""

    def origin(candidate: Candidate) -> str:
        kind, parent = candidate.recipe[-1].kind, candidate.model.parent
        return {"pretraining": "from scratch", "pretrained": "downloaded"}.get(kind, f"{kind} of {parent}")

    def brief(key: str, value: Any) -> str:
        text = summary.label(value_label(key, value))
        return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}…"

    step, first_step = other.recipe[-1], first.recipe[-1]
    found = [f"{origin(other)}, not {origin(first)}"] if origin(other) != origin(first) else []
    if step.kind == first_step.kind:
        choices = factors((step,), (first_step,))
        found += [
            f"{summary.label(key)} {brief(key, own)}, not {brief(key, theirs)}"
            for key, (own, theirs) in choices.items()
        ]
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
        _row(place, model=summary.group_name(place.models), changes=_differences(summary, firsts[0], first))
        for place, first in zip(summary.ranking, firsts, strict=True)
    ]
    score = score_name(summary, summary.metric.name or "")
    return _table(rows, "All recipes, ranked", score, Column.texts("model"), Column("differs in", "changes"))


def best_answer(summary: Summary) -> Answer:
    """Name a study's best model, or say why it has none."""
    if not summary.models:
        return Answer("best", "No models yet", ["Add one under `runs` in params.yaml."])
    places = {summary.group_name(place.models): place for place in summary.ranking}
    outcome, metric = _Outcome.of(places), summary.metric.name or ""
    unranked = [name for place in summary.ranking if place.verdict == NOT_RANKED for name in place.models]
    lines = [f"Not ranked: {first_few(unranked)}."] if unranked else []
    table = ranking_table(summary) if len(places) > 1 else None
    if outcome.winner is None:
        return Answer("best", _why_none_is_best(summary), lines, table)
    if table is None:
        (place,) = summary.ranking
        mean = mean_of(summary, place.models, metric)
        if mean and mean.low is not None:
            lines.append(f"Lower is better. The 95% interval, over {mean.over}, is {mean.low:.3f} to {mean.high:.3f}.")
        return Answer(
            "best", f"{outcome.winner} scores {place.mean:.3f} bits per byte on {score_name(summary, metric)}", lines
        )
    if outcome.rival and all(len(place.models) == 1 for place in summary.ranking):
        lines.append(ONE_SEED)
    return Answer("best", outcome.headline("model", f"{outcome.winner} is the best"), lines, table)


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


# Every score


def scores_table(summary: Summary) -> Table:
    """Return a row for each recipe and a column for each score, or else the columns that `report.columns` names."""
    groups = list(dict.fromkeys([*(tuple(place.models) for place in summary.ranking), *map(tuple, summary.groups())]))
    firsts = [summary.models[names[0]] for names in groups]
    scales = [key for key in ("parameters", "tokens") if len({getattr(model, key) for model in firsts}) > 1]
    scores = score_names(summary)
    varied = [sweep.factor for sweep in summary.sweeps if sweep.factor not in SCALES]
    keys = summary.columns or [
        *(key for key in varied if any(key in model.settings for model in firsts)),
        *scales,
        *scores,
    ]
    keys = [summary.metric.name or key if key == "metric" else key for key in keys]
    # An entry of `evals` may give several scores, such as one for each language.
    keys = [name for key in keys for name in [each for each in scores if each.startswith(f"{key}.")] or [key]]

    rankings: Rankings = {summary.metric.name or "": summary.ranking, **summary.rankings}
    records = []
    for names, model in zip(map(list, groups), firsts, strict=True):
        record: Record = {"model": summary.group_name(names), "run": names[0], "seeds": len(names)}
        record |= {key: getattr(model, key) for key in keys if key in ("parameters", "tokens", "flops")}
        settings = [key for key in keys if key in model.settings and key not in (*record, *scores)]
        record |= {key: summary.label(value_label(key, model.settings[key])) for key in settings}
        shown = [key for key in keys if key in scores]
        records.append(record | score_cells(summary, names, rankings, shown) | flags_cell(summary, names, shown))

    columns = Column.texts("model")
    for key in keys:
        heading = summary.labels.get(key, "FLOPs" if key == "flops" else key)
        if key in scores:
            columns.append(score_column(summary, key))
        else:
            column = Column.figure(key, _FIGURES[key], heading) if key in _FIGURES else Column(heading, key)
            columns.append(column if summary.columns else column.optional())
    columns += flags_column(records)
    return Table(columns, records, f"Each recipe's scores. {scores_caption(records)}")


def score_cells(summary: Summary, names: list[str], rankings: Rankings, scores: Sequence[str]) -> Record:
    """Return a recipe's means on some scores, and its verdicts in their rankings."""
    record: Record = {}
    for score in scores:
        rivals = [rival for rival in rankings.get(score, ()) if rival.mean is not None]
        place = next((rival for rival in rivals if rival.models == names), None)
        if place:  # Its mean is on the items that no rival saw.
            value, measure, verdict = place.mean, place.measure, place.verdict if len(rivals) > 1 else None
        elif mean := mean_of(summary, names, score):
            value, measure, verdict = mean.value, mean.measure, NOT_RANKED if rivals else None
        else:
            continue
        record |= {f"evals.{score}": value, f"measure.{score}": measure, f"verdict.{score}": verdict}
    return record


def flags_cell(summary: Summary, names: Sequence[str], scores: Sequence[str]) -> Record:
    """Return a row's `flags`, if any of its models has a grave one on the scores that it shows."""
    labels = []
    for flag in (flag for name in names for flag in flags_on(summary.models[name].flags, scores) if flag.is_grave):
        flagged = [summary.label(score) for score in scores if score in flag.scores]
        labels.append(flag.label if len(flagged) == len(scores) else f"{flag.label} ({', '.join(flagged)})")
    return {"flags": ", ".join(dict.fromkeys(labels))} if labels else {}


def flags_column(records: list[Record]) -> list[Column]:
    """Return the column of `flags_cell`, if any record has one."""
    return Column.texts("flags") if any("flags" in record for record in records) else []


def score_column(summary: Summary, score: str) -> Column:
    """Return the column of one score in the records of `score_cells`."""

    def write(record: Record) -> str:
        text = written(record[f"evals.{score}"], record[f"measure.{score}"])
        return f"({text})" if record[f"verdict.{score}"] == NOT_RANKED else text

    return Column(summary.label(score), f"evals.{score}", write, f"verdict.{score}")


def scores_caption(records: Sequence[Record]) -> str:
    """Say what the figures of `score_cells` are."""
    measures = dict.fromkeys(value for each in records for key, value in each.items() if key.startswith("measure."))
    sentences = [f"They are in {' or '.join(score_title(None, measure) for measure in measures)}."] if measures else []
    seeds = sorted({record["seeds"] for record in records})
    if seeds == [1]:
        sentences.append("Each has one seed.")
    elif seeds:
        sentences.append(f"Each is the mean of {seeds[0] if len(seeds) == 1 else f'up to {seeds[-1]}'} seeds.")
    if any(value == NOT_RANKED for record in records for value in record.values()):
        sentences.append("A score in brackets cannot be ranked with the others.")
    return " ".join(sentences)


# A sweep


def sweep_table(summary: Summary, sweep: Sweep) -> Table:
    """Return a row for each value of each series, with its mean and its difference from the series' best."""
    rows = []
    for series in sweep.series:
        for level, place in zip(series.levels, series.places(sweep.score), strict=True):
            labels = {
                "with": series.label,
                "value": summary.label(level.label),
                "model": summary.group_name(level.models),
            }
            rows.append(_row(place, **labels))
        rows += [{"with": series.label, "value": label, "verdict": "diverged"} for label in series.failed]
    before = Column.texts("with") if len(sweep.series) > 1 else []
    factor, score = summary.label(sweep.factor), score_name(summary, sweep.score)
    return _table(rows, f"The effect of {factor},", score, [*before, Column(factor, "value")], Column("model", "model"))


def sweep_answer(summary: Summary, sweep: Sweep) -> Answer:
    """Name a sweep's best value, or say that there is no clear one."""
    outcomes = []
    for series in sweep.series:
        # Quotes set a label apart from the sentence around it. A number needs none.
        labels = [summary.label(level.label) for level in series.levels]
        labels = [
            f'"{label}"' if each.value is None else label for label, each in zip(labels, series.levels, strict=True)
        ]
        outcomes.append(_Outcome.of(dict(zip(labels, series.places(sweep.score), strict=True))))
    notes = [] if sweep.factor in SCALES else _sweep_notes(summary, sweep, outcomes)
    trends = [_trend_sentence(summary, sweep.factor, trend) for trend in sweep.trends[:_MOST_TRENDS]]
    headline = _sweep_headline(_noun(summary, sweep.factor), outcomes)
    return Answer("sweep", headline, [*trends, *notes], sweep_table(summary, sweep), sweep.factor)


def _noun(summary: Summary, factor: str) -> str:
    """Return a factor's name in a form that `the best ... is` can take."""
    if factor in summary.labels or not factor.endswith("s"):
        return summary.label(factor)
    return "number of tokens" if factor == "tokens" else f"value of {factor}"


def _trend_sentence(summary: Summary, factor: str, trend: Trend) -> str:
    """Say whether a factor's effect holds as the models grow."""
    leads: list[str] = []
    for effect in trend.effects:
        change, sign = effect.change, -MEASURES[effect.change.measure]
        ends = [] if change.low is None or change.high is None else sorted([sign * change.low, sign * change.high])
        interval = written_range(ends[0], ends[1], change.measure) if ends else "no interval"
        size = f"{short(effect.parameters)}{'' if leads else ' parameters'}"
        leads.append(f"{written(sign * change.value, change.measure)} ({interval}) at {size}")
    first, second = summary.label(trend.first), summary.label(trend.second)
    subject = f"With {trend.label}, the" if trend.label else "The"
    fate = _FATES[trend.verdict]
    return f"{subject} effect of {summary.label(factor)} {fate}: {first} leads {second} by {listed(leads)}."


def _sweep_headline(factor: str, outcomes: list[_Outcome]) -> str:
    if len(outcomes) == 1 or not any(outcome.winner for outcome in outcomes):
        return outcomes[0].headline(factor, f"The best {factor} is {outcomes[0].winner}")
    winners = [outcome.winner for outcome in outcomes if outcome.is_clear]
    if len(set(winners)) > 1:
        return f"The best {factor} depends on the other settings"
    if winners:
        return f"The best {factor} is {winners[0]}, clearly so in {len(winners)} of {len(outcomes)} comparisons"
    is_untested = all(outcome.behind and outcome.behind.verdict == UNTESTED for outcome in outcomes)
    return f"The best {factor} is untested" if is_untested else f"No {factor} is clearly the best"


def _sweep_notes(summary: Summary, sweep: Sweep, outcomes: list[_Outcome]) -> list[str]:
    """Return what a reader should know before acting on a sweep."""
    levels = [level for series in sweep.series for level in series.levels]
    notes = list(dict.fromkeys(note for level in levels for note in level.notes))[:3]
    if not all(outcome.is_clear for outcome in outcomes) and max(len(level.models) for level in levels) == 2:
        notes.append("Two seeds make wide intervals. A third would narrow them a lot.")
    series, best = sweep.series[0], summary.best
    values = [level.value for level in series.levels]
    if len(values) > 2 and None not in values and not series.failed and outcomes[0].is_clear:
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
        model, changes = (
            summaries[label].group_name(place.models),
            _differences(summaries[label], best, groups[label][0]),
        )
        rows.append(_row(place, experiment=label, model=model, changes=changes, score=score))
    judged_by = "the best of the models in which the experiments differ" if changed else "its best model"
    lines.append(f"Each experiment is judged by {judged_by}.")
    if all(len(place.models) == 1 for place in places.values()):
        lines.append(ONE_SEED)
    lines += [f"In {winner}, {flag.explained(best.name)}" for flag in best.model.flags if flag.label == FORGOT]
    table = _table(
        rows, "The experiments, ranked", score, Column.texts("experiment", "model"), Column("differs in", "changes")
    )
    headline = _Outcome.of(places).headline("experiment", f"{winner} wins")
    if places[winner].verdict == BEST and not any(row["difference"] for row in rows):
        headline = "These experiments have the same best score"
    return Answer("experiments", headline, lines, table)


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


def _deciding_score(summaries: Mapping[str, Summary], changed: set[str]) -> tuple[str | None, Parts]:
    """Return the score to rank by, and its parts. Where only fine-tunes changed, it is what the earliest is for."""
    models = [model for each in summaries.values() for name, model in each.models.items() if name in changed]
    if models and all(model.is_fine_tune for model in models):
        score = min(models, key=lambda model: list(METHODS).index(model.kind)).own_score
        return score, {score: 1.0}
    metrics = Counter((each.metric.name, tuple(each.metric.parts().items())) for each in summaries.values())
    name, parts = max(metrics, key=lambda metric: (metric[0] is not None, metrics[metric]))
    return name, dict(parts)


def _contenders(summary: Summary, changed: set[str], with_fine_tunes: bool) -> dict[str, Group]:
    """Return the groups that may stand for an experiment. A fine-tune is not judged by prose beside its base."""
    groups = [names for names in summary.groups() if with_fine_tunes or not summary.models[names[0]].is_fine_tune]
    if not changed.isdisjoint(summary.models):
        groups = [names for names in groups if not changed.isdisjoint(names)]
    return {names[0]: group_of(summary, names) for names in groups}
