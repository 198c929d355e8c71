"""Sweeps: the values that a study tries for one factor, and how far each is behind the best."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from statistics import fmean
from typing import Any

from lehr.analysis.compare import OWN_SCORES, Cell, compare, value_label
from lehr.analysis.recipe import factors
from lehr.analysis.scores import MEASURES, measure_of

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
) -> list[dict[str, Any]]:
    """Return a sweep for each factor of some comparisons. `unranked` names the models that cannot win on the metric."""
    cell_of = {cell[0].name: cell for cell in groups}
    by_factor = defaultdict(list)
    for comparison in comparisons:
        if comparison["factor"] not in STEPS and comparison["differences"]:
            by_factor[comparison["factor"]].append(comparison)

    found = []
    for factor, pairs in by_factor.items():
        score = _main_score(factor, pairs, metric)
        pairs = [pair for pair in pairs if score in pair["differences"]]
        if not pairs:  # A flag voids the score that the sweep is about.
            continue
        measure = pairs[0]["differences"][score]["measure"]
        all_levels = _connected(pairs, cell_of)
        if score == metric:
            all_levels = [levels for levels in all_levels if not any(cell[0].name in unranked for _, cell in levels)]
        series: list[dict[str, Any]] = [
            {"label": label} | _series(factor, levels, score, measure, means)
            for label, levels in zip(_series_labels(factor, all_levels), all_levels, strict=True)
        ]
        series.sort(key=lambda each: -MEASURES[measure] * each["levels"][each["best"]]["mean"])
        if series:
            found.append({"factor": factor, "score": score, "measure": measure, "series": series})
    return found


def _main_score(factor: str, pairs: Sequence[dict[str, Any]], metric: str | None) -> str:
    """Judge a fine-tune's setting by what the fine-tune is for, and any other by the study's metric."""
    shared = [name for pair in pairs for name in (*pair["differences"], *pair["withheld"])]
    wanted = [*OWN_SCORES, metric] if factor.startswith(("sft", "dpo")) else [metric]
    return next((name for name in wanted if name and name in shared), shared[0])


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
    recipes = [levels[0][1][0].recipe for levels in all_levels]
    differences = [factors(recipes[0], recipe) for recipe in recipes]
    of_first = {key: values[0] for found in differences for key, values in found.items() if key != factor}
    labels = []
    for found in differences:
        values = of_first | {key: found[key][1] for key in of_first if key in found}
        labels.append(", ".join(f"{key} {value_label(key, value)}" for key, value in values.items()))
    return labels


def _series(factor: str, levels: list[Level], score: str, measure: str, means: dict[str, list[str]]) -> dict[str, Any]:
    """Return a series' levels, in the order of their values if those are numbers, and the index of the best."""
    labels = [label for label, _ in levels]
    entries: list[tuple[dict[str, Any], Cell]] = []
    for label, cell in levels:
        parts = [subject.scores[part].figures for subject in cell for part in means.get(score, [score])]
        entry = {
            "label": label if labels.count(label) == 1 else f"{label} ({cell[0].name})",
            "value": _number(factor, label, cell),
            "models": [subject.name for subject in cell],
            "mean": fmean(figures[measure_of(figures) or measure] for figures in parts),
        }
        entries.append((entry, cell))
    if all(entry["value"] is not None for entry, _ in entries):
        entries.sort(key=lambda each: each[0]["value"])

    best = max(range(len(entries)), key=lambda index: MEASURES[measure] * entries[index][0]["mean"])
    best_cell = entries[best][1]
    for entry, cell in entries:
        against_best = {"differences": {}, "notes": []} if cell is best_cell else compare(best_cell, cell, means)
        entry["behind"] = against_best["differences"]
        entry["notes"] = against_best["notes"]
    return {"best": best, "levels": [entry for entry, _ in entries]}


def _number(factor: str, label: str, cell: Cell) -> float | None:
    """Return where a level lies along its factor, if that is a number."""
    if factor == "size":
        return cell[0].parameters
    if factor.endswith("tokens"):  # Its label is rounded, as in `1.5M`.
        key = "batch_tokens" if factor.endswith("batch_tokens") else "tokens"
        step = cell[0].recipe[0 if factor == key else -1]
        return step.settings.get(key)
    try:
        return float(label)
    except ValueError:
        return None
