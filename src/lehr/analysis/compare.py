"""Which models answer which question, and what the answer is.

`cells` groups the models that differ only in their seeds. `comparisons` finds the pairs of groups that differ in one
factor, and `compare` gives a pair's difference on each score, with its interval.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import combinations
from statistics import fmean
from typing import Any

import numpy as np

from lehr.analysis.checks import Flag, check, explained, obstacle
from lehr.analysis.intervals import Difference, Scored, difference
from lehr.analysis.recipe import LENGTHS, Differences, Recipe, factors, identity, shown
from lehr.analysis.scores import MEASURES, Score, measure_of
from lehr.console import short
from lehr.params.tuning import FINE_TUNES, PREFERENCES

_EQUAL = 0.02  # Amounts of training that differ by less than this share count as equal.
HELD_OUT = "held-out loss"  # No score of the user's can have this name.
OWN_SCORES = (PREFERENCES, HELD_OUT)
"""A fine-tune's scores on its own held-out examples."""
# The settings of a fine-tune that decide which examples those are, and which of their tokens count.
_EXAMPLE_KEYS = (
    *("pairs", "validation", "limit", "max_length", "prompt", "completion", "chosen", "rejected", "messages"),
    *("chat", "chat_template", "system", "bos"),
)


@dataclass(frozen=True)
class Subject:
    """A finished model, with what a comparison needs to know of it."""

    name: str
    recipe: Recipe
    tokenizer: str
    cooled: bool | None
    """None for a downloaded model, which is taken to be finished."""
    parameters: int
    tokens: int | None
    bytes_seen: int | None
    scores: dict[str, Score]

    @property
    def seeds(self) -> tuple[Any, ...]:
        """The seeds of all its steps."""
        return tuple(step.seeds for step in self.recipe)

    @cached_property
    def flags(self) -> list[Flag]:
        """What is wrong with its scores."""
        return check({name: score.figures for name, score in self.scores.items()}, self.cooled)


Cell = list[Subject]
"""Replicates: models that differ in their seeds alone. So the first one's settings stand for all."""


@dataclass(frozen=True)
class _Pair:
    """Two cells that differ in one factor. The first has the lower number, or else the shorter recipe."""

    factor: str
    first: Cell
    second: Cell
    values: tuple[Any, Any]
    """The factor's value in each cell."""
    notes: list[str]

    @property
    def numbers(self) -> tuple[float, float] | None:
        """Where the cells lie along the factor, if that is a number."""
        if self.factor == "size":
            return self.first[0].parameters, self.second[0].parameters
        if all(isinstance(value, int | float) for value in self.values):
            return self.values
        return None


def cells(subjects: Sequence[Subject]) -> list[Cell]:
    """Group models by recipe. Of two with the same seeds too, the second is the first again, and is left out."""
    by_recipe: dict[str, dict[Any, Subject]] = defaultdict(dict)
    for subject in subjects:
        by_seeds = by_recipe[identity(subject.recipe)]
        by_seeds.setdefault(subject.seeds, subject)
    return [[by_seeds[seeds] for seeds in sorted(by_seeds)] for by_seeds in by_recipe.values()]


def comparisons(groups: Sequence[Cell], means: dict[str, list[str]]) -> list[dict[str, Any]]:
    """Compare every two cells that differ in one factor. Along a factor that is a number, compare only neighbours.

    `means` names scores that are means of others.
    """
    pairs = []
    for first, second in combinations(groups, 2):
        pair = _one_factor_pair(first, second)
        if pair:
            pairs.append(pair)
    results = [_comparison(pair, means) for pair in _neighbours(pairs)]
    # Within a factor the largest models come first. A ladder's own steps hold few surprises, so they come last.
    results.sort(key=lambda result: (result["second"]["parameters"], result["second"]["tokens"] or 0), reverse=True)
    results.sort(key=lambda result: (result["factor"] in ("size", "tokens"), result["factor"]))
    return results


def _one_factor_pair(first: Cell, second: Cell) -> _Pair | None:
    found, notes = _factors(first[0], second[0])
    if len(found) != 1:
        return None
    ((factor, values),) = found.items()
    if _is_a_step(factor) and "none" not in values:  # Steps of two kinds differ in everything.
        return None
    pair = _Pair(factor, first, second, values, notes)
    first_place, second_place = pair.numbers or (len(first[0].recipe), len(second[0].recipe))
    if first_place > second_place:
        return replace(pair, first=second, second=first, values=(values[1], values[0]))
    return pair


def _is_a_step(factor: str) -> bool:
    """Whether a factor is a whole step of training, and not a setting."""
    return factor.startswith("step ")


def _neighbours(pairs: Sequence[_Pair]) -> list[_Pair]:
    """Of the pairs that go from one cell along a number, keep the one that ends nearest. Keep all other pairs."""
    alternatives = defaultdict(list)
    for pair in pairs:
        one, other = pair.first[0], pair.second[0]
        # Sizes at equal tokens are one series, and sizes at equal tokens a parameter, which have a note, are another.
        # A neighbour that is refused for its cooldown must not hide the next one.
        series = (one.name, pair.factor, bool(pair.notes), one.cooled == other.cooled)
        end = None if pair.numbers else other.name
        alternatives[series, end].append(pair)
    return [min(group, key=lambda pair: pair.numbers or ()) for group in alternatives.values()]


def _comparison(pair: _Pair, means: dict[str, list[str]]) -> dict[str, Any]:
    """Return a pair's entry in summary.json."""
    factor = pair.factor
    labels = [value_label(factor, value) for value in pair.values]
    if _is_a_step(factor):
        factor = "fine-tuning" if pair.values[1] in FINE_TUNES else "a further phase"
        labels = ["before", "after"]
    result = compare(pair.first, pair.second, means)
    result["first"]["label"], result["second"]["label"] = labels
    result["notes"] = pair.notes + result["notes"]
    return {"factor": factor, **result}


def value_label(factor: str, value: Any) -> str:
    """Write a factor's value for people."""
    if factor.endswith("tokens") and isinstance(value, int):
        return short(value)
    if factor.endswith(tuple(LENGTHS)) and isinstance(value, int):  # The user may have written a share of the run.
        return f"{short(value)} tokens"
    return shown(value)


def compare(first: Cell, second: Cell, means: dict[str, list[str]]) -> dict[str, Any]:
    """Return the second cell's scores less the first's. A score that a flag rules out is `withheld` instead."""
    paired = _have_same_seeds(first, second)
    result: dict[str, Any] = {
        "first": _side(first),
        "second": _side(second),
        "paired": paired,
        "refused": None,
        "notes": [],
        "differences": {},
        "withheld": {},
    }
    parts_of_score = means | {name: [name] for name in first[0].scores}
    for name, parts in parts_of_score.items():
        reason = _reason_to_withhold(first, second, parts) or _reason_to_withhold(second, first, parts)
        if reason:
            result["withheld"][name] = reason
            continue
        found = _difference(first, second, parts, paired)
        if found:
            result["differences"][name] = found
    if result["withheld"] and not result["differences"]:
        result["refused"] = next(iter(result["withheld"].values()))
    else:
        result["notes"] = _notes(first, second)
    return result


def _reason_to_withhold(cell: Cell, rivals: Cell, names: list[str]) -> str | None:
    """Say why one of a cell's models cannot be set against some rivals on these scores, if that is so."""
    if any(name not in subject.scores for subject in cell + rivals for name in names):
        return None  # There is nothing to compare in any case.
    for subject in cell:
        flag = obstacle(subject.flags, rivals[0].flags, names)
        if flag:
            return explained(subject.name, flag)
    return None


def _factors(one: Subject, other: Subject) -> tuple[Differences, list[str]]:
    """Return what differs, with notes. Tokens are no factor where they only keep another measure of training equal."""
    found = factors(one.recipe, other.recipe)
    if len(found) != 2 or "tokens" not in found or not one.tokens or not other.tokens:
        return found, []
    without_tokens = {factor: values for factor, values in found.items() if factor != "tokens"}
    if "tokenizer" in found and _about_equal(one.bytes_seen, other.bytes_seen):
        return without_tokens, ["Both saw as many bytes, in different numbers of tokens."]
    tokens_per_parameter = one.tokens / one.parameters
    if one.parameters != other.parameters and _about_equal(tokens_per_parameter, other.tokens / other.parameters):
        return without_tokens, [f"Both trained on {tokens_per_parameter:.3g} tokens a parameter."]
    return found, []


def _have_same_seeds(first: Cell, second: Cell) -> bool:
    """Whether the cells' models can be paired by seed, over the steps that both recipes have."""
    steps = min(len(first[0].recipe), len(second[0].recipe))
    return [subject.seeds[:steps] for subject in first] == [subject.seeds[:steps] for subject in second]


def _difference(first: Cell, second: Cell, names: list[str], paired: bool) -> dict[str, Any] | None:
    """Return the difference in the mean of some scores, or None if the cells have no such figure in common."""
    measure = _common_measure(first + second, names)
    if measure is None:
        return None
    if measure == "nats_per_token" and first[0].tokenizer != second[0].tokenizer:
        return None
    if names[0] in OWN_SCORES and not same_examples(first[0].recipe[-1].settings, second[0].recipe[-1].settings):
        return None
    found = difference([_scored(first, second, name, measure) for name in names], paired)
    first_mean = fmean(subject.scores[name].figures[measure] for subject in first for name in names)
    return {
        "measure": measure,
        "first": first_mean,
        "second": first_mean + found.value,
        **asdict(found),
        "better": better_side(found, measure),
    }


def same_examples(first: dict[str, Any], second: dict[str, Any]) -> bool:
    """Whether two fine-tunes hold out the same examples, going by their settings."""
    return all(first.get(key) == second.get(key) for key in _EXAMPLE_KEYS)


def _common_measure(subjects: Sequence[Subject], names: list[str]) -> str | None:
    """Return the main figure of some scores, if every model has them all and it is the same in each."""
    measures = set()
    for subject in subjects:
        for name in names:
            if name not in subject.scores:
                return None
            measures.add(measure_of(subject.scores[name].figures))
    return measures.pop() if len(measures) == 1 else None


def _scored(first: Cell, second: Cell, name: str, measure: str) -> Scored:
    """Line up both cells' items of one score. If the models' items are not the same, each whole score is one item."""
    scores = [subject.scores[name] for subject in first + second]
    items = [score.items for score in scores if score.items is not None]
    all_have_items = len(items) == len(scores)
    if all_have_items and all(np.array_equal(sizes, items[0][1]) for _, sizes in items):
        values = np.stack([values for values, _ in items])
        sizes = items[0][1]
    else:
        values = np.array([[score.figures[measure]] for score in scores], dtype=float)
        sizes = np.ones(1)
    return Scored(values[: len(first)], values[len(first) :], sizes)


def better_side(found: Difference, measure: str) -> str | None:
    """Return `first` or `second`, if the interval leaves no doubt."""
    if found.low is None or found.high is None:
        return None
    excludes_zero = found.low > 0 or found.high < 0
    if not excludes_zero:
        return None
    return "second" if found.value * MEASURES[measure] > 0 else "first"


def _notes(first: Cell, second: Cell) -> list[str]:
    """Return what a reader should know before trusting the difference."""
    one, other = first[0], second[0]
    notes = []
    if len(first) == len(second) == 1:
        notes.append("One seed only: the interval says nothing of how much another seed would change the result.")
    elif min(len(first), len(second)) == 1:
        notes.append("One side has one seed only, and is taken to vary between seeds as the other does.")

    if one.tokenizer != other.tokenizer and one.bytes_seen and other.bytes_seen:
        (fewer_bytes, less), (more_bytes, more) = sorted([(one.bytes_seen, one.name), (other.bytes_seen, other.name)])
        if not _about_equal(one.bytes_seen, other.bytes_seen):
            notes.append(f"{less} saw {1 - fewer_bytes / more_bytes:.0%} less text than {more}.")

    if one.cooled is False:
        notes.append("Neither has cooled down, and a cooldown can change which is ahead.")
    one_share, other_share = decay_share(one.recipe), decay_share(other.recipe)
    if one.tokens != other.tokens and one_share and other_share and abs(one_share - other_share) > 0.1:
        notes.append(f"The decay takes {one_share:.0%} of one run and {other_share:.0%} of the other.")
    return notes


def decay_share(recipe: Recipe) -> float | None:
    """Return the share of pretraining that its decay takes, where that is a choice."""
    settings = recipe[0].settings
    decay_tokens = settings.get("schedule.decay")
    if not isinstance(decay_tokens, int):  # A cosine schedule has "all", and a download has none.
        return None
    return decay_tokens / settings["tokens"]


def _side(cell: Cell) -> dict[str, Any]:
    return {
        "label": cell[0].name,
        "models": [subject.name for subject in cell],
        "parameters": cell[0].parameters,
        "tokens": cell[0].tokens,
        "bytes_seen": cell[0].bytes_seen,
    }


def _about_equal(first: float | None, second: float | None) -> bool:
    if not first or not second:
        return False
    return abs(first / second - 1) <= _EQUAL
