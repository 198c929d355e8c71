"""The one place where scores are compared and ranked, for a study's best model, its sweeps, and experiments.

`compare` sets one group of models against another, and `rank` orders several. Both heed the flags of checks.py, use
only the items that none of the models trained on, and say `untested` where there is no interval.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from lehr.analysis.checks import Flag, Ranked, obstacle
from lehr.analysis.intervals import Array, Difference, Scored, by_unit, difference, mean_interval
from lehr.analysis.recipe import Recipe, Step
from lehr.analysis.scores import MEASURES, Score, enough_unseen, measure_of
from lehr.analysis.summary import BEST, HELD_OUT, Best, Change, Metric, Model, Place, Rival, Summary, own_scores
from lehr.params.methods import METHODS


@dataclass(frozen=True)
class Candidate:
    """A finished model, with what a comparison needs to know of it."""

    name: str
    model: Model
    recipe: Recipe
    scores: dict[str, Score]

    @classmethod
    def of(cls, name: str, model: Model) -> "Candidate":
        """Return a model as a summary knows it: by its last step, and by blocks in place of its items."""
        figures = dict(model.evals)
        if model.held_out_loss("after") is not None:
            figures[HELD_OUT] = {"nats_per_token": model.held_out_loss("after")}
        blocks = {score: np.array(sums, float) for score, sums in model.blocks.items()}
        scores = {score: Score(own, blocks.get(score)) for score, own in figures.items()}
        kind = "pretraining" if model.kind in ("run", "cooldown") else model.kind
        return cls(name, model, (Step(kind, model.settings, tuple(model.seeds)),), scores)

    @property
    def seeds(self) -> tuple[Any, ...]:
        """The seeds of all its steps."""
        return tuple(step.seeds for step in self.recipe)


Group = list[Candidate]
"""Replicates: models that differ in their seeds alone. So the first one's settings stand for all."""
Parts = Mapping[str, float]
"""The scores that a mean is taken over, with their weights."""


def group_of(summary: Summary, names: Sequence[str]) -> Group:
    """Return some of a summary's models, to be ranked or averaged."""
    return [Candidate.of(name, summary.models[name]) for name in names]


def names_of(group: Group) -> list[str]:
    """Return the names of a group's models."""
    return [each.name for each in group]


class Ranking(NamedTuple):
    """Some labelled groups' places, starting with the first."""

    places: dict[str, Place]
    groups: dict[str, Group]
    """Those that could be compared. In their scores, an item counts as seen if any of their models saw it."""


def rank(groups: Mapping[str, Group], parts: Parts) -> Ranking:
    """Order some labelled groups by their mean over seeds and over some scores. Groups without those are left out.

    Those that can win come first, then those that a flag keeps from it, and last those that cannot be compared.
    """
    groups = {label: group for label, group in groups.items() if _have(group, parts)}
    outsiders = _outsiders(groups, parts)
    labels = [label for label in groups if label not in outsiders]
    rivals = dict(zip(labels, _on_common_items([groups[label] for label in labels], parts), strict=True))
    bars = {label: _flags(group, parts, "last") for label, group in rivals.items()}
    means = {label: _mean(group, parts) for label, group in rivals.items()}
    labels.sort(key=lambda label: (bool(bars[label]), -MEASURES[_measure(rivals[label], parts)] * means[label]))

    places = {}
    for label in labels:
        group = rivals[label]
        place = Place(models=names_of(group), verdict=BEST, measure=_measure(group, parts), mean=means[label])
        if label != labels[0]:
            place.behind = _change(rivals[labels[0]], group, parts)
            place.verdict = place.behind.verdict
        if bars[label]:
            place.verdict, place.reason = bars[label][0].label, bars[label][0].reason
        places[label] = place
    return Ranking(places | outsiders, rivals)


def challengers(places: Mapping[str, Place]) -> dict[str, Change]:
    """Return how far behind the winner of a ranking those are that it can be said to lead.

    One that a flag keeps from winning counts only for want of others, and only if all such would have lost anyway.
    """
    if all(place.verdict != BEST for place in places.values()):
        return {}
    behind = {label: place.behind for label, place in places.items() if place.behind}
    sound = {label: change for label, change in behind.items() if places[label].verdict == change.verdict}
    return behind if not sound and all(change.verdict == "worse" for change in behind.values()) else sound


def rank_study(summary: Summary, groups: Sequence[Group]) -> None:
    """Give a summary its `ranking` and `best`. Recipes go by their means, since a best seed is partly luck."""
    parts = summary.metric.parts()
    places, rivals = rank({group[0].name: group for group in groups}, parts)
    summary.ranking, summary.best = list(places.values()), None
    reasons = {name: place.reason for place in summary.ranking for name in place.models if place.reason}
    for name, model in summary.models.items():
        model.not_ranked = reasons.get(name)
    if not places or summary.ranking[0].verdict != BEST:
        return
    winner, runner_up = rivals[next(iter(places))], next(iter(challengers(places)), None)
    by_score = names_of(sorted(winner, key=lambda each: _mean([each], parts)))
    lead = _change(rivals[runner_up], winner, parts) if runner_up else None
    summary.best = Best(model=by_score[0], replicates=by_score, runner_up=runner_up, lead=lead, unranked=list(reasons))


def rank_by_score(summary: Summary, groups: Sequence[Group]) -> dict[str, list[Rival]]:
    """Rank some groups on the metric, and on each score that any of them has."""
    by_name = {group[0].name: group for group in groups}
    scores = dict.fromkeys(filter(None, [summary.metric.name, *(name for group in groups for name in group[0].scores)]))
    places = {score: rank(by_name, summary.metric.parts(score)).places.values() for score in scores}
    return {
        score: [Rival(**place.model_dump(exclude={"behind"})) for place in found]
        for score, found in places.items()
        if found
    }


def _outsiders(groups: Mapping[str, Group], parts: Parts) -> dict[str, Place]:
    """Return the places of the groups that cannot be ranked with the rest."""
    bases = {label: repr(_basis(group[0], parts)) for label, group in groups.items()}
    count_alike = Counter(bases.values())

    def handicap(label: str) -> tuple[int, ...]:
        group = groups[label]
        grave = len(_flags(group, parts, "never")), len(_flags(group, parts, "among_alike"))
        seen = sum(group[0].scores[part].figures.get("seen") or 0 for part in parts)
        return *grave, -count_alike[bases[label]], -group[0].model.scoring, seen

    # The least handicapped group sets the standard. So where none has cooled down, all are ranked.
    standard: Group = []
    places = {}
    for label in sorted(groups, key=handicap):
        group = groups[label]
        found = _obstacle(group, standard or group, parts)
        if found:
            places[label] = Place(models=names_of(group), reason=found[1].reason)
        else:  # The standard gathers the marks of all that were let in.
            standard, _ = _on_common_items([standard or group, group], parts)
    return {label: places[label] for label in groups if label in places}


def compare(first: Group, second: Group, metric: Metric | None = None) -> tuple[dict[str, Change], dict[str, str]]:
    """Return the second group's scores less the first's, and why any that both have is withheld instead."""
    scores = {metric.name: metric.parts()} if metric and metric.name and len(metric.scores) > 1 else {}
    scores |= {name: {name: 1.0} for name in first[0].scores}
    differences, withheld = {}, {}
    for name, parts in scores.items():
        if not _have(first + second, parts):
            continue
        found = _obstacle(second, first, parts) or _obstacle(first, second, parts)
        if found:
            model, flag = found
            withheld[name] = flag.explained(model)
        else:
            differences[name] = _change(first, second, parts)
    return differences, withheld


def have_same_seeds(first: Group, second: Group) -> bool:
    """Whether the groups' models can be paired by seed, over the steps that both recipes have."""
    steps = min(len(first[0].recipe), len(second[0].recipe))
    return [each.seeds[:steps] for each in first] == [each.seeds[:steps] for each in second]


def _change(first: Group, second: Group, parts: Parts) -> Change:
    """Return the difference between two groups that can be compared, in the mean of some scores."""
    first, second = _on_common_items([first, second], parts)
    sets = []
    for part, weight in parts.items():
        sums = np.stack([units(each.scores[part]) for each in first + second])  # [models, 2, units]
        sets.append(Scored(sums[: len(first), 0], sums[len(first) :, 0], sums[0, 1], weight))
    found = difference(sets, have_same_seeds(first, second))
    scores = [first[0].scores[part] for part in parts]
    if any(score.items is not None for score in scores) and "documents" not in found.over:
        # Seeds alone would give one passage a narrower interval than two passages get.
        found = Difference(found.value)
    marks = [score.seen for score in scores if score.seen is not None]
    counts = {"unseen": sum((~seen).sum() for seen in marks), "seen": sum(seen.sum() for seen in marks)}
    return Change.of(_measure(first, parts), _mean(first, parts), found, **(counts if marks else {}))


class Mean(NamedTuple):
    """A group's mean on one score, with a 95% interval `over` its seeds or, for one model, over documents."""

    measure: str
    value: float
    low: float | None
    high: float | None
    over: str


def mean_of(summary: Summary, names: Sequence[str], score: str) -> Mean | None:
    """Return a group's mean on a score, if all of its models have that in one measure and no flag voids it."""
    group, parts = group_of(summary, names), summary.metric.parts(score)
    if not _have(group, parts) or _flags(group, parts, "never"):
        return None
    measure, *others = {_measure([each], {part: 1}) for each in group for part in parts}
    if others:
        return None
    scores = [group[0].scores[part] for part in parts]
    if len(group) > 1:  # Each seed's whole score is one item.
        low, high = mean_interval([np.array([[[_mean([each], parts)], [1.0]] for each in group])])
    elif len(parts) == 1 and "low" in scores[0].figures:
        low, high = scores[0].figures["low"], scores[0].figures["high"]
    else:
        low, high = mean_interval([units(score)[None] for score in scores], parts.values())
    if low is not None and high is not None:
        low, high = max(0.0, low), min(1.0, high) if measure == "accuracy" else high
    return Mean(measure, _mean(group, parts), low, high, "seeds" if len(group) > 1 else "documents")


def score_names(summary: Summary) -> list[str]:
    """Return the name of every score that some group has a mean on, starting with the metric."""
    evals = [name for model in summary.models.values() for name in model.evals]
    names = dict.fromkeys(filter(None, [summary.metric.name, HELD_OUT, *evals]))
    return [name for name in names if any(mean_of(summary, group, name) for group in summary.groups())]


def units(score: Score) -> Array:
    """Return [2, units]: the sums of a score's unseen items, in the units that intervals take to be independent."""
    if score.items is None:  # The whole score is one unit.
        return np.array([[_value(score)], [1.0]])
    unseen = slice(None) if score.seen is None else ~score.seen
    items = score.items[:, unseen]
    return by_unit(items, items[1], None if score.documents is None else score.documents[unseen])


def _value(score: Score) -> float:
    if score.items is None or score.seen is None or not score.seen.any():
        return score.figures[measure_of(score.figures) or ""]
    total, size = score.items[:, ~score.seen].sum(1)
    return float(total / size)


def _mean(group: Group, parts: Parts) -> float:
    values = [_value(each.scores[part]) for each in group for part in parts]
    return fmean(values, weights=[*parts.values()] * len(group))


def _measure(group: Group, parts: Parts) -> str:
    return measure_of(group[0].scores[next(iter(parts))].figures) or ""


def _flags(group: Group, parts: Parts, ranked: Ranked) -> list[Flag]:
    """Return the flags of one gravity that any of a group's models has on some scores, each kind once."""
    flags = [flag for each in group for flag in each.model.flags_on(parts, ranked)]
    return list({(flag.label, *flag.scores): flag for flag in flags}.values())


def _have(group: Group, parts: Parts) -> bool:
    """Whether every model has some scores. One that a flag voids counts, so that the flag is reported."""

    def has(candidate: Candidate, part: str) -> bool:
        score = candidate.scores.get(part)
        return score is not None and bool(measure_of(score.figures) or candidate.model.flags_on([part], "never"))

    return bool(parts) and all(has(each, part) for each in group for part in parts)


def _obstacle(group: Group, rivals: Group, parts: Parts) -> tuple[str, Flag] | None:
    """Return the model and the fault that keep a group from being set against some rivals, if there are such."""
    standard = _basis(rivals[0], parts)
    for each in group:
        flag = obstacle(each.model.flags, rivals[0].model.flags, parts)
        if flag:
            return each.name, flag
        for fault, own in _basis(each, parts).items():
            if own != standard[fault]:
                return each.name, Flag("unlike", "never", list(parts), fault)
    for part in parts:
        seen = _seen_by_any(group + rivals, part)
        if seen is not None and not enough_unseen(seen):
            reason = f"it leaves too few items of {part} that none of the models trained on"
            return group[0].name, Flag("trained on", "never", [part], reason)
    return None


def _basis(candidate: Candidate, parts: Parts) -> dict[str, Any]:
    """Return what must be the same for two scores to compare, each under what to say of a model that differs in it."""
    model, measure = candidate.model, _measure([candidate], parts)
    scores = [candidate.scores[part] for part in parts]
    example_keys = METHODS[model.kind].settings.example_keys() if model.is_fine_tune else []
    examples = {key: value for key in example_keys if (value := model.settings.get(key)) is not None}
    return {
        "it was scored by another version of lehr, which measured differently": model.scoring,
        "it holds out other examples": next(iter(parts)) in own_scores() and examples,
        "it was scored in another measure": measure,
        "its losses are per token of another tokenizer": measure == "nats_per_token" and model.tokenizer,
        # A summary's blocks hold only the unseen items, and so cannot be cut down to those that both left unseen.
        "it trained on other held-out items, so the scores do not cover the same ones": [
            (score.figures.get("seen") or 0) if score.seen is None else 0 for score in scores
        ],
        "it was scored on other text": [_extent(score) for score in scores],
    }


def _extent(score: Score) -> Any:
    """Return what tells the text of one score from another's."""
    if score.items is None:
        return [score.figures.get(key) for key in ("bytes", "documents", "items")]
    return hash(score.items[1].astype(float).tobytes())


def _seen_by_any(candidates: Group, part: str) -> Any:
    marks = [seen for each in candidates if (seen := each.scores[part].seen) is not None]
    return np.any(marks, axis=0) if marks else None


def _on_common_items(groups: list[Group], parts: Parts) -> list[Group]:
    """Mark as seen, in every model's scores, each item that any of the models saw."""
    everyone = [each for group in groups for each in group]
    seen = {part: _seen_by_any(everyone, part) for part in parts}

    def marked(candidate: Candidate) -> Candidate:
        scores = {part: replace(candidate.scores[part], seen=seen[part]) for part in parts}
        return replace(candidate, scores=candidate.scores | scores)

    return [[marked(each) for each in group] for group in groups]
