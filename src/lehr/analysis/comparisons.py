"""Which models answer which question.

`replicates` groups the models that differ only in their seeds. `comparisons` sets against each other the groups that
differ in one factor, and `sweeps` joins the comparisons along each factor into rankings of its values. Where
a factor was varied at several sizes, its sweep also says whether its effect holds as the models grow.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

from lehr.analysis.checks import NOT_COOLED
from lehr.analysis.mixtures import is_equal
from lehr.analysis.recipe import Differences, Recipe, decay_share, factors, identity, value_label
from lehr.analysis.scores import MEASURES
from lehr.analysis.summary import (
    NOT_RANKED,
    Change,
    Comparison,
    Effect,
    LawFit,
    Level,
    Series,
    Side,
    Summary,
    Sweep,
    Trend,
    own_scores,
)
from lehr.analysis.verdict import Candidate, Group, compare, have_same_seeds, names_of, rank
from lehr.params.methods import METHODS

ONE_SEED = "One seed only: the intervals say nothing of how much another seed would change the result."
SCALES = ("size", "tokens")
"""Factors of which more is expected to be better."""
_EQUAL = 0.02  # Amounts of training that differ by less than this share count as equal.


class _Choice(NamedTuple):
    """A group, with its value of one factor."""

    group: Group
    value: Any
    number: float | None
    """Where it lies along the factor, if that is a number."""


class Pair(NamedTuple):
    """Two groups that differ in one factor. The first has the lower number, or else the shorter recipe."""

    factor: str
    first: _Choice
    second: _Choice
    notes: list[str]

    @property
    def is_a_step(self) -> bool:
        """Whether the factor is a whole step of training, and so has no values to choose from."""
        return self.factor.startswith("step ")


def replicates(candidates: Sequence[Candidate]) -> list[Group]:
    """Group models by recipe. Of two with the same seeds too, the second is the first again, and is left out."""
    by_recipe: dict[str, dict[Any, Candidate]] = defaultdict(dict)
    for each in candidates:
        by_recipe[identity(each.recipe)].setdefault(each.seeds, each)
    return [[by_seeds[seeds] for seeds in sorted(by_seeds)] for by_seeds in by_recipe.values()]


def comparisons(summary: Summary, groups: Sequence[Group]) -> list[tuple[Pair, Comparison]]:
    """Compare every two groups that differ in one factor. Along a factor that is a number, compare only neighbours."""
    alternatives = defaultdict(list)
    # A law says how its mixtures differ, so each is only set against the equal one, or else the first.
    law = summary.mixture_law
    points = sorted(law.points, key=lambda point: not is_equal(point.mixture, law.sources)) if law else []
    in_law = {point.models[0] for point in points[1:]}
    twos = [two for two in combinations(groups, 2) if not {group[0].name for group in two} <= in_law]
    for pair in filter(None, (_one_factor_pair(*two) for two in twos)):
        one, other = pair.first.group[0], pair.second.group[0]
        # Sizes at equal tokens are one series, and sizes at equal tokens a parameter, which have a note, are another.
        # A neighbour that is refused for its cooldown must not hide the next one.
        series = (one.name, pair.factor, bool(pair.notes), _is_hot(one) == _is_hot(other))
        end = other.name if None in (pair.first.number, pair.second.number) else None
        alternatives[series, end].append(pair)
    neighbours = [min(pairs, key=lambda pair: pair.second.number or 0) for pairs in alternatives.values()]
    found = [(pair, _comparison(summary, pair)) for pair in neighbours]
    # Within a factor the largest models come first. A ladder's own steps hold few surprises, so they come last.
    found.sort(key=lambda each: (each[1].second.parameters, each[1].second.tokens or 0), reverse=True)
    found.sort(key=lambda each: (each[1].factor in SCALES, each[1].factor))
    return found


def _one_factor_pair(first: Group, second: Group) -> Pair | None:
    found, notes = _factors(first[0], second[0])
    if len(found) != 1:
        return None
    ((factor, values),) = found.items()
    choices = []
    for group, value in zip((first, second), values, strict=True):
        number = group[0].model.parameters if factor == "size" else value
        choices.append(_Choice(group, value, number if isinstance(number, int | float) else None))
    are_numbers = all(choice.number is not None for choice in choices)
    choices.sort(key=lambda choice: (choice.number or 0) if are_numbers else len(choice.group[0].recipe))
    pair = Pair(factor, choices[0], choices[1], notes)
    return None if pair.is_a_step and "none" not in values else pair  # Steps of two kinds differ in everything.


def _factors(first: Candidate, second: Candidate) -> tuple[Differences, list[str]]:
    """Return what differs, with notes. Tokens are no factor where they only keep another measure of training equal."""
    found = factors(first.recipe, second.recipe)
    one, other = first.model, second.model
    if len(found) != 2 or "tokens" not in found or not one.tokens or not other.tokens:
        return found, []
    without_tokens = {factor: values for factor, values in found.items() if factor != "tokens"}
    if "tokenizer" in found and _about_equal(one.bytes_seen, other.bytes_seen):
        return without_tokens, ["Both saw as many bytes, in different numbers of tokens."]
    ratio, other_ratio = one.tokens / (one.parameters or 1), other.tokens / (other.parameters or 1)
    if one.parameters != other.parameters and _about_equal(ratio, other_ratio):
        return without_tokens, [f"Both trained on {ratio:.3g} tokens a parameter."]
    return found, []


def _comparison(summary: Summary, pair: Pair) -> Comparison:
    factor, first, second = pair.factor, pair.first.group, pair.second.group
    labels = [value_label(factor, pair.first.value), value_label(factor, pair.second.value)]
    if pair.is_a_step:
        factor = "fine-tuning" if pair.second.value in METHODS else "a further phase"
        labels = ["before", "after"]
    differences, withheld = compare(first, second, summary.metric)
    refused = None if differences else next(iter(withheld.values()), None)
    return Comparison(
        factor=factor,
        first=_side(labels[0], first),
        second=_side(labels[1], second),
        paired=have_same_seeds(first, second),
        refused=refused,
        notes=pair.notes + ([] if refused else _cautions(first, second)),
        differences=differences,
        withheld=withheld,
    )


def _side(label: str, group: Group) -> Side:
    amounts = group[0].model.model_dump(include={"parameters", "tokens", "bytes_seen"})
    return Side(label=label, models=names_of(group), **amounts)


def _cautions(first: Group, second: Group) -> list[str]:
    """Return what a reader should know before trusting the difference between two groups."""
    one, other = first[0].model, second[0].model
    notes = []
    if len(first) == len(second) == 1:
        notes.append(ONE_SEED)
    elif min(len(first), len(second)) == 1:
        notes.append("One side has one seed only, and is taken to vary between seeds as the other does.")

    if one.tokenizer != other.tokenizer and one.bytes_seen and other.bytes_seen:
        amounts = [(one.bytes_seen, first[0].name), (other.bytes_seen, second[0].name)]
        (fewer_bytes, less), (more_bytes, more) = sorted(amounts)
        if not _about_equal(fewer_bytes, more_bytes):
            notes.append(f"{less} saw {1 - fewer_bytes / more_bytes:.0%} less text than {more}.")

    if _is_hot(first[0]):
        notes.append("Neither has cooled down, and a cooldown can change which is ahead.")
    one_share, other_share = (decay_share(group[0].recipe[0].settings) for group in (first, second))
    if one.tokens != other.tokens and one_share and other_share and abs(one_share - other_share) > 0.1:
        notes.append(f"The decay takes {one_share:.0%} of one run and {other_share:.0%} of the other.")
    return notes


def _is_hot(candidate: Candidate) -> bool:
    return any(flag.label == NOT_COOLED for flag in candidate.model.flags)


def _about_equal(first: float | None, second: float | None) -> bool:
    return bool(first and second and abs(first / second - 1) <= _EQUAL)


def sweeps(
    summary: Summary, compared: Sequence[tuple[Pair, Comparison]], diverged: Mapping[str, Recipe]
) -> list[Sweep]:
    """Return a sweep for each factor of some comparisons. `diverged` has the recipes of the models without a score."""
    has_law = bool(summary.laws) and isinstance(summary.laws[0].fit, LawFit)  # That says all about sizes and budgets.
    by_factor = defaultdict(list)
    for pair, comparison in compared:
        if comparison.differences and not pair.is_a_step and not (has_law and pair.factor in SCALES):
            by_factor[pair.factor].append((pair, comparison))
    outsiders = {name for place in summary.ranking if place.verdict == NOT_RANKED for name in place.models}

    found = []
    for factor, of_factor in by_factor.items():
        score = _main_score(factor, [comparison for _, comparison in of_factor], summary.metric.name)
        connected = _connected(summary, [pair for pair, comparison in of_factor if score in comparison.differences])
        if score == summary.metric.name:
            connected = [each for each in connected if outsiders.isdisjoint(choice.group[0].name for choice in each)]
        if score is None or not connected:  # There is no fair score, or a flag voids it.
            continue
        measure = next(each.differences[score].measure for _, each in of_factor if score in each.differences)
        labels = _series_labels(summary, {factor}, [choices[0].group[0].recipe for choices in connected])
        series = [_series(summary, factor, score, *each, diverged) for each in zip(labels, connected, strict=True)]
        series.sort(key=lambda each: -MEASURES[measure] * (each.levels[each.best].mean or 0))
        levels = [{value_label(factor, each.value): each.group for each in choices} for choices in connected]
        trends = [] if factor in SCALES else _trends(summary, factor, score, levels)
        found.append(Sweep(factor=factor, score=score, measure=measure, series=series, trends=trends))
    return found


def _main_score(factor: str, compared: Sequence[Comparison], metric: str | None) -> str | None:
    """Judge a fine-tune's setting by what the fine-tune is for, and any other by the study's metric."""
    shared = {name: change.measure for each in compared for name, change in each.differences.items()}
    if not factor.startswith(tuple(METHODS)):
        return metric if metric in shared or any(metric in each.withheld for each in compared) else next(iter(shared))
    # Fine-tunes on other examples can still be compared on a task. On prose, the one that learnt least would win.
    tasks = [name for name, measure in shared.items() if measure == "accuracy"]
    return next((name for name in (*own_scores(), *tasks) if name in shared), None)


def _connected(summary: Summary, pairs: Sequence[Pair]) -> list[list[_Choice]]:
    """Join pairs that share a side. The groups of each series then differ in the one factor alone."""
    series: list[dict[str, _Choice]] = []
    for pair in pairs:
        joined = {choice.group[0].name: choice for choice in (pair.first, pair.second)}
        for other in [each for each in series if not each.keys().isdisjoint(joined)]:
            series.remove(other)
            joined = other | joined
        series.append(joined)
    in_study_order = [names[0] for names in summary.groups()]
    return [[each[name] for name in in_study_order if name in each] for each in series]


def _series_labels(summary: Summary, without: Collection[str], recipes: list[Recipe]) -> list[str]:
    """Name each series by the other factors that set it apart, as in `mixture hi`. A lone series needs no name."""
    differences = [factors(recipes[0], recipe) for recipe in recipes]
    of_first = {key: first for found in differences for key, (first, _) in found.items()}

    def label(key: str, value: Any) -> str:
        if key.startswith("step "):
            return "no later training" if value == "none" else f"after {value}"
        return f"{summary.label(key)} {summary.label(value_label(key, value))}"

    all_values = [of_first | {key: own for key, (_, own) in found.items()} for found in differences]
    return [", ".join(label(*each) for each in values.items() if each[0] not in without) for values in all_values]


def _series(
    summary: Summary, factor: str, score: str, label: str, choices: list[_Choice], diverged: Mapping[str, Recipe]
) -> Series:
    """Rank some values of a factor. If they are numbers, the levels come in their order."""
    if all(choice.number is not None and not isinstance(choice.number, bool) for choice in choices):
        choices = sorted(choices, key=lambda choice: choice.number or 0)
    labels = [value_label(factor, choice.value) for choice in choices]
    by_label = {
        name if labels.count(name) == 1 else f"{name} ({choice.group[0].name})": choice
        for name, choice in zip(labels, choices, strict=True)
    }
    places, groups = rank({name: choice.group for name, choice in by_label.items()}, summary.metric.parts(score))
    best = next(iter(places))

    levels = []
    for name, choice in by_label.items():
        place = places[name]
        level = Level(
            **place.model_dump(exclude={"behind"}),
            label=name,
            value=None if isinstance(choice.number, bool) else choice.number,
            diverged=[model for model in diverged if identity(diverged[model]) == identity(choice.group[0].recipe)],
            behind=compare(groups[best], groups[name], summary.metric)[0] if place.behind else {},
            notes=_cautions(groups[best], groups[name]) if place.behind else [],
        )
        levels.append(level)
    with_survivors = {model for level in levels for model in level.diverged}
    best_recipe = by_label[best].group[0].recipe
    lost = [factors(best_recipe, recipe) for model, recipe in diverged.items() if model not in with_survivors]
    failed = dict.fromkeys(value_label(factor, found[factor][1]) for found in lost if set(found) == {factor})
    return Series(label=label, best=list(by_label).index(best), levels=levels, failed=list(failed))


def _trends(summary: Summary, factor: str, score: str, all_series: list[dict[str, Group]]) -> list[Trend]:
    """Follow a factor's effect through the series that differ in scale alone. A series has its groups by value."""
    firsts = [next(iter(series.values()))[0] for series in all_series]
    follow_the_scale = {*SCALES, *summary.may_vary, "runtime.precision"}  # A CPU takes bf16 only for a wide model.
    labels = _series_labels(summary, {factor, *follow_the_scale}, [first.recipe for first in firsts])
    ladders: dict[str, dict[int, dict[str, Group]]] = defaultdict(dict)
    # Each size's longest runs stand for it.
    for index in sorted(range(len(firsts)), key=lambda index: firsts[index].model.tokens or 0):
        size = min(group[0].model.parameters or 0 for group in all_series[index].values())
        ladders[labels[index]][size] = all_series[index]
    trends = (_trend(summary, score, label, [each[size] for size in sorted(each)]) for label, each in ladders.items())
    return [trend for trend in trends if trend]


def _trend(summary: Summary, score: str, label: str, ladder: list[dict[str, Group]]) -> Trend | None:
    """Set the best value of the smallest size against that of the largest or, if that is the same, the runner-up."""
    shared = [value for value in ladder[0] if value in ladder[-1]]
    parts = summary.metric.parts(score)
    of_small, of_large = (list(rank({key: ladder[end][key] for key in shared}, parts).places) for end in (0, -1))
    if len(ladder) < 2 or min(len(of_small), len(of_large)) < 2:
        return None
    first = of_small[0]
    second = of_small[1] if of_large[0] == first else of_large[0]
    effects = []
    for series in (each for each in ladder if first in each and second in each):
        model = series[first][0].model
        if change := compare(series[first], series[second], summary.metric)[0].get(score):
            effects.append(Effect(parameters=model.parameters or 0, tokens=model.tokens, change=change))
    if len(effects) < 2:
        return None
    verdict = _fate(effects[0].change, effects[-1].change)
    return Trend(label=label, first=first, second=second, effects=effects, verdict=verdict)


def _fate(small: Change, large: Change) -> Any:
    """Judge what became of a difference. That it is clear at one size and not at the other shows no change."""
    if not small.better:
        return "emerges" if large.better else "absent"
    if large.better and large.better != small.better:
        return "reverses"
    if small.low is None or large.low is None:
        return "unclear"
    growth = (large.value - small.value) * math.copysign(1, small.value)
    if abs(growth) > math.hypot(small.value - small.low, large.value - large.low):  # The two sizes are independent.
        return "grows" if growth > 0 else "shrinks"
    return "holds" if large.better else "unclear"
