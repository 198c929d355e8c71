"""Sweeps: the values that a study tries for one factor, and how far each is behind the best."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from lehr.analysis.compare import cautions, value_label
from lehr.analysis.recipe import Recipe, factors, identity, setting_of
from lehr.analysis.scores import MEASURES
from lehr.analysis.verdict import OWN_SCORES, Cell, compare, rank

STEPS = ("fine-tuning", "a further phase")
"""Factors that add a step of training, and so have no values to choose from."""
SCALES = ("size", "tokens")
"""Factors of which more is expected to be better."""

Level = tuple[str, Cell]
"""A value of a factor, by its label, and the models that have it."""


def sweeps(
    groups: Sequence[Cell],
    comparisons: Sequence[dict[str, Any]],
    metric: str | None,
    means: dict[str, list[str]],
    unranked: Collection[str],
    diverged: Mapping[str, Recipe],
) -> list[dict[str, Any]]:
    """Return a sweep for each factor of some comparisons.

    `unranked` names the models that stand outside the ranking. `diverged` has the recipes of those without any score.
    """
    cell_of = {cell[0].name: cell for cell in groups}
    by_factor = defaultdict(list)
    for comparison in comparisons:
        if comparison["factor"] not in STEPS and comparison["differences"]:
            by_factor[comparison["factor"]].append(comparison)

    found = []
    for factor, pairs in by_factor.items():
        score = _main_score(factor, pairs, metric)
        pairs = [pair for pair in pairs if score in pair["differences"]]
        if score is None or not pairs:  # There is no fair score, or a flag voids it.
            continue
        measure = pairs[0]["differences"][score]["measure"]
        all_levels = _connected(pairs, cell_of)
        if score == metric:
            all_levels = [levels for levels in all_levels if not any(cell[0].name in unranked for _, cell in levels)]
        series: list[dict[str, Any]] = [
            {"label": label} | _series(factor, levels, score, means, diverged)
            for label, levels in zip(_series_labels(factor, all_levels), all_levels, strict=True)
        ]
        series.sort(key=lambda each: -MEASURES[measure] * each["levels"][each["best"]]["mean"])
        if series:
            found.append({"factor": factor, "score": score, "measure": measure, "series": series})
    return found


def _main_score(factor: str, pairs: Sequence[dict[str, Any]], metric: str | None) -> str | None:
    """Judge a fine-tune's setting by what the fine-tune is for, and any other by the study's metric."""
    shared = [name for pair in pairs for name in pair["differences"]]
    if not factor.startswith(("sft", "dpo")):
        return metric if metric in shared or any(metric in pair["withheld"] for pair in pairs) else shared[0]
    # Fine-tunes on other examples can still be compared on a task. On prose, the one that learnt least would win.
    tasks = [name for pair in pairs for name, change in pair["differences"].items() if change["measure"] == "accuracy"]
    return next((name for name in (*OWN_SCORES, *tasks) if name in shared), None)


def _connected(pairs: Sequence[dict[str, Any]], cell_of: dict[str, Cell]) -> list[list[Level]]:
    """Join pairs that share a side. The models of each series then differ in the one factor alone."""
    series: list[dict[str, str]] = []  # Each has its levels' labels, by the name of their first model.
    for pair in pairs:
        joined = {side["models"][0]: side["label"] for side in (pair["first"], pair["second"])}
        for other in [each for each in series if not each.keys().isdisjoint(joined)]:
            series.remove(other)
            joined = other | joined
        series.append(joined)
    in_study_order = [[name for name in cell_of if name in labels] for labels in series]
    return [
        [(labels[name], cell_of[name]) for name in names] for labels, names in zip(series, in_study_order, strict=True)
    ]


def _series_labels(factor: str, all_levels: list[list[Level]]) -> list[str]:
    """Name each series by the other factors that set it apart, as in `mixture hi`. A lone series needs no name."""
    recipes = [_first_recipe(levels) for levels in all_levels]
    differences = [factors(recipes[0], recipe) for recipe in recipes]
    values_of_first: dict[str, Any] = {}
    for found in differences:
        values_of_first |= {key: first for key, (first, _) in found.items() if key != factor}
    labels = []
    for found in differences:
        values = values_of_first | {key: own for key, (_, own) in found.items() if key != factor}
        labels.append(", ".join(_setting_label(key, value) for key, value in values.items()))
    return labels


def _first_recipe(levels: list[Level]) -> Recipe:
    _, cell = levels[0]
    return cell[0].recipe


def _setting_label(factor: str, value: Any) -> str:
    if factor.startswith("step "):
        return "no later training" if value == "none" else f"after {value}"
    return f"{factor} {value_label(factor, value)}"


def _series(
    factor: str, levels: list[Level], score: str, means: dict[str, list[str]], diverged: Mapping[str, Recipe]
) -> dict[str, Any]:
    """Return a series' levels, in the order of their values if those are numbers, and the index of the first-placed."""
    if all(_number(factor, cell) is not None for _, cell in levels):
        levels = sorted(levels, key=lambda level: _number(factor, level[1]) or 0)
    labels = [label for label, _ in levels]
    cells = {label if labels.count(label) == 1 else f"{label} ({cell[0].name})": cell for label, cell in levels}
    standings = {standing.label: standing for standing in rank(cells, means.get(score, [score]))}
    leader = next(iter(standings.values()))

    entries: list[dict[str, Any]] = []
    for label in cells:
        standing = standings[label]
        cell = standing.cell
        own = {
            "label": label,
            "value": _number(factor, cell),
            "diverged": [name for name, recipe in diverged.items() if identity(recipe) == identity(cell[0].recipe)],
            "behind": compare(leader.cell, cell, means)["differences"] if standing.behind else {},
            "notes": cautions(leader.cell, cell) if standing.behind else [],
        }
        entries.append(standing.record() | own)
    survivors = {name for entry in entries for name in entry["diverged"]}
    lost = {name: recipe for name, recipe in diverged.items() if name not in survivors}
    failed = _failed_values(factor, leader.cell[0].recipe, lost)
    return {"best": list(cells).index(leader.label), "levels": entries, "failed": failed}


def _failed_values(factor: str, best: Recipe, diverged: Mapping[str, Recipe]) -> list[str]:
    """Return the labels of the values of a series at which every seed diverged."""
    differences = [factors(best, recipe) for recipe in diverged.values()]
    return list(dict.fromkeys(value_label(factor, found[factor][1]) for found in differences if set(found) == {factor}))


def _number(factor: str, cell: Cell) -> float | None:
    """Return where a level lies along its factor, if that is a number."""
    if factor == "size":
        return cell[0].entry["parameters"]
    value = setting_of(cell[0].recipe, factor)
    return value if type(value) in (int, float) else None
