"""Which models answer which question.

`cells` groups the models that differ only in their seeds, and `comparisons` sets against each other the pairs of
groups that differ in one factor.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

from lehr.analysis.checks import NOT_COOLED
from lehr.analysis.recipe import LENGTHS, Differences, Recipe, factors, identity, shown
from lehr.analysis.verdict import Cell, Subject, compare, have_same_seeds
from lehr.console import short
from lehr.params.tuning import FINE_TUNES

ONE_SEED = "One seed only: the intervals say nothing of how much another seed would change the result."
_EQUAL = 0.02  # Amounts of training that differ by less than this share count as equal.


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
            return self.first[0].entry["parameters"], self.second[0].entry["parameters"]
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
        series = (one.name, pair.factor, bool(pair.notes), _is_hot(one) == _is_hot(other))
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
    refused = None if result["differences"] else next(iter(result["withheld"].values()), None)
    return {
        "factor": factor,
        "first": _side(labels[0], pair.first),
        "second": _side(labels[1], pair.second),
        "paired": have_same_seeds(pair.first, pair.second),
        "refused": refused,
        "notes": pair.notes + ([] if refused else cautions(pair.first, pair.second)),
        **result,
    }


def value_label(factor: str, value: Any) -> str:
    """Write a factor's value for people."""
    if factor.endswith("tokens") and isinstance(value, int):
        return short(value)
    if factor.endswith(tuple(LENGTHS)) and isinstance(value, int):  # The user may have written a share of the run.
        return f"{short(value)} tokens"
    return shown(value)


def _factors(first: Subject, second: Subject) -> tuple[Differences, list[str]]:
    """Return what differs, with notes. Tokens are no factor where they only keep another measure of training equal."""
    found = factors(first.recipe, second.recipe)
    one, other = first.entry, second.entry
    if len(found) != 2 or "tokens" not in found or not one["tokens"] or not other["tokens"]:
        return found, []
    without_tokens = {factor: values for factor, values in found.items() if factor != "tokens"}
    if "tokenizer" in found and _about_equal(one["bytes_seen"], other["bytes_seen"]):
        return without_tokens, ["Both saw as many bytes, in different numbers of tokens."]
    ratio, other_ratio = (entry["tokens"] / entry["parameters"] for entry in (one, other))
    if one["parameters"] != other["parameters"] and _about_equal(ratio, other_ratio):
        return without_tokens, [f"Both trained on {ratio:.3g} tokens a parameter."]
    return found, []


def cautions(first: Cell, second: Cell) -> list[str]:
    """Return what a reader should know before trusting the difference between two cells."""
    one, other = first[0].entry, second[0].entry
    notes = []
    if len(first) == len(second) == 1:
        notes.append(ONE_SEED)
    elif min(len(first), len(second)) == 1:
        notes.append("One side has one seed only, and is taken to vary between seeds as the other does.")

    if one["tokenizer"] != other["tokenizer"] and one["bytes_seen"] and other["bytes_seen"]:
        amounts = [(cell[0].entry["bytes_seen"], cell[0].name) for cell in (first, second)]
        (fewer_bytes, less), (more_bytes, more) = sorted(amounts)
        if not _about_equal(fewer_bytes, more_bytes):
            notes.append(f"{less} saw {1 - fewer_bytes / more_bytes:.0%} less text than {more}.")

    if _is_hot(first[0]):
        notes.append("Neither has cooled down, and a cooldown can change which is ahead.")
    one_share, other_share = decay_share(first[0].recipe), decay_share(second[0].recipe)
    if one["tokens"] != other["tokens"] and one_share and other_share and abs(one_share - other_share) > 0.1:
        notes.append(f"The decay takes {one_share:.0%} of one run and {other_share:.0%} of the other.")
    return notes


def _is_hot(subject: Subject) -> bool:
    return any(flag.label == NOT_COOLED for flag in subject.flags)


def decay_share(recipe: Recipe) -> float | None:
    """Return the share of pretraining that its decay takes, where that is a choice."""
    settings = recipe[0].settings
    decay_tokens = settings.get("schedule.decay")
    if not isinstance(decay_tokens, int):  # A cosine schedule has "all", and a download has none.
        return None
    return decay_tokens / settings["tokens"]


def _side(label: str, cell: Cell) -> dict[str, Any]:
    amounts = {key: cell[0].entry[key] for key in ("parameters", "tokens", "bytes_seen")}
    return {"label": label, "models": [subject.name for subject in cell], **amounts}


def _about_equal(first: float | None, second: float | None) -> bool:
    if not first or not second:
        return False
    return abs(first / second - 1) <= _EQUAL
