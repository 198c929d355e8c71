"""A summary's models in groups that differ only in their seeds, and each group's mean scores."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lehr.analysis.checks import flags_on
from lehr.analysis.intervals import mean_interval
from lehr.analysis.scores import MEASURES, UNITS, measure_of
from lehr.analysis.verdict import HELD_OUT, Cell, Subject, mean

Summary = Mapping[str, Any]


@dataclass(frozen=True)
class Mean:
    """A group's mean on one score."""

    measure: str
    value: float
    low: float | None
    high: float | None
    over: str
    """What the 95% interval covers: `seeds`, or for one model, `documents`."""


def cell_of(summary: Summary, names: list[str]) -> Cell:
    """Return a group of a summary's models, to be ranked or averaged."""
    return [Subject.of(name, summary["models"][name]) for name in names]


def groups_of(summary: Summary) -> list[list[str]]:
    """Return the names of the finished models, with the replicates of one recipe together."""
    group_of = {name: group for group in summary["replicates"] for name in group}
    finished = [name for name, model in summary["models"].items() if model["status"] == "done"]
    return [list(group) for group in dict.fromkeys(tuple(group_of.get(name, [name])) for name in finished)]


def group_name(summary: Summary, names: list[str]) -> str:
    """Name a group by what its models' names share, such as `base-own` for `base-own-seed0` and `base-own-seed1`."""
    if len(names) == 1:
        return names[0]
    name = _shared_parts(names)
    others = [_shared_parts(group) for group in summary["replicates"] if set(group) != set(names)]
    is_taken = name in others or (name in summary["models"] and name not in names)
    return f"{names[0]} and {len(names) - 1} more" if is_taken or not name else name


def _shared_parts(names: list[str]) -> str:
    parts = [name.split("-") for name in names]
    return "-".join(part for part in parts[0] if all(part in others for others in parts))


def score_names(summary: Summary) -> list[str]:
    """Return the name of every score that some model has, starting with the one that models are ranked by."""
    evals = [name for model in summary["models"].values() for name in model["evals"]]
    names = dict.fromkeys(filter(None, [summary["metric"]["name"], HELD_OUT, *evals]))
    return [name for name in names if any(mean_of(summary, group, name) for group in groups_of(summary))]


def mean_of(summary: Summary, names: list[str], score: str) -> Mean | None:
    """Return a group's mean on a score, if all of its models have that and no flag voids it."""
    parts = summary["metric"]["scores"] if score == summary["metric"]["name"] else [score]
    cell = cell_of(summary, names)
    if any(not subject.scores.keys() >= set(parts) or flags_on(subject.flags, parts, "never") for subject in cell):
        return None
    measure, *others = {measure_of(subject.scores[part].figures) for subject in cell for part in parts}
    if measure is None or others:
        return None

    scores = [cell[0].scores[part] for part in parts]
    if len(cell) > 1:  # Each seed's whole score is one item.
        low, high = mean_interval([np.array([[[mean([subject], parts, measure)], [1.0]] for subject in cell])])
    elif len(parts) == 1 and "low" in scores[0].figures:
        low, high = scores[0].figures["low"], scores[0].figures["high"]
    else:
        sums = [score.items[None] for score in scores if score.items is not None]
        low, high = mean_interval(sums) if len(sums) == len(parts) else (None, None)
    if low is not None and high is not None:
        low, high = max(0.0, low), min(1.0, high) if measure == "accuracy" else high
    return Mean(measure, mean(cell, parts, measure), low, high, "seeds" if len(cell) > 1 else "documents")


def written(value: float, measure: str, sign: str = "") -> str:
    """Write a score or, with the sign `+`, a difference."""
    return f"{value:{sign}.1%}" if measure == "accuracy" else f"{value:{sign}.4f}"


def written_interval(record: Mapping[str, Any], sign: str = "") -> str:
    """Write the interval of something that has a `measure`, a `low` and a `high`."""
    if record["low"] is None:
        return "none"
    return f"{written(record['low'], record['measure'], sign)} to {written(record['high'], record['measure'], sign)}"


def score_title(score: str, measure: str) -> str:
    """Name a score with its unit, and say which way is better."""
    direction = "higher" if MEASURES[measure] > 0 else "lower"
    what = f"{HELD_OUT}, {UNITS[measure]}" if score == HELD_OUT else f"{UNITS[measure]} on {score}"
    return f"{what} ({direction} is better)"
