"""A summary's models in groups that differ only in their seeds, and each group's mean scores."""

from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Any

from lehr.analysis.checks import flags_of, flags_on
from lehr.analysis.compare import HELD_OUT
from lehr.analysis.scores import MEASURES, UNITS, measure_of
from lehr.report.layout import Column, figure

Summary = Mapping[str, Any]
# By which side is better, what the change from the first to the second does.
VERDICTS = {"first": "worse", "second": "better", None: "no clear difference"}


@dataclass(frozen=True)
class Mean:
    """A group's mean on one score."""

    measure: str
    value: float
    low: float | None
    high: float | None
    over: str
    """What the 95% interval covers: `seeds`, or for one model, `documents`."""


def groups_of(summary: Summary) -> list[list[str]]:
    """Return the names of the finished models, with the replicates of one recipe together."""
    group_of = {name: group for group in summary.get("replicates", []) for name in group}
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
    models = summary["models"].values()
    names = [summary["metric"]["name"], HELD_OUT, *(name for model in models for name in model["evals"])]
    return [name for name in dict.fromkeys(names) if name and any(figures_of(summary, each, name) for each in models)]


def figures_of(summary: Summary, model: Mapping[str, Any], score: str) -> dict[str, Any] | None:
    """Return a model's figures on a score, unless it has none or a flag voids them."""
    metric = summary["metric"]
    parts = metric["scores"] if score == metric["name"] else [score]
    if flags_on(flags_of(model), parts, "never"):
        return None
    if score == HELD_OUT:
        facts = model["facts"]
        loss, errors = facts.get("completion_loss") or {}, facts.get("completion_stderr") or {}
        figures = {"nats_per_token": loss.get("after"), "stderr": errors.get("after")}
    elif len(parts) > 1:
        figures = {"bpb": model["bpb"], "stderr": model["bpb_stderr"]}
    else:
        figures = model["evals"].get(score, {})
    return figures if measure_of(figures) else None


def mean_of(summary: Summary, names: list[str], score: str) -> Mean | None:
    """Return a group's mean on a score, if all of its models have that."""
    from scipy.special import stdtrit

    found = [figures_of(summary, summary["models"][name], score) or {} for name in names]
    measure = measure_of(found[0])
    if measure is None or any(figures.get(measure) is None for figures in found):
        return None
    values = [figures[measure] for figures in found]
    value = fmean(values)
    if len(values) > 1:
        margin = float(stdtrit(len(values) - 1, 0.975)) * stdev(values) / len(values) ** 0.5
        if not margin:
            return Mean(measure, value, None, None, "seeds")
        highest = 1.0 if measure == "accuracy" else float("inf")
        return Mean(measure, value, max(0.0, value - margin), min(highest, value + margin), "seeds")
    (figures,) = found
    if figures.get("low") is None and figures.get("stderr"):
        margin = 1.96 * figures["stderr"]
        return Mean(measure, value, max(0.0, value - margin), value + margin, "documents")
    return Mean(measure, value, figures.get("low"), figures.get("high"), "documents")


def written(value: float, measure: str, sign: str = "") -> str:
    """Write a score or, with the sign `+`, a difference."""
    return f"{value:{sign}.1%}" if measure == "accuracy" else f"{value:{sign}.4f}"


def written_interval(record: Mapping[str, Any], sign: str = "") -> str:
    """Write the interval of something that has a `measure`, a `low` and a `high`."""
    if record["low"] is None:
        return "none"
    return f"{written(record['low'], record['measure'], sign)} to {written(record['high'], record['measure'], sign)}"


def ranking_columns(measure: str) -> list[Column]:
    """Return the columns that say how far a mean over seeds is behind the best one."""
    return [
        figure("seeds", "seeds", str),
        figure("mean", "mean", lambda mean: written(mean, measure)),
        figure("from the best", "difference", lambda value: written(value, measure, "+")),
        Column("95% interval", "low", lambda record: written_interval(record, "+")),
        Column("verdict", "verdict"),
    ]


def score_title(score: str, measure: str) -> str:
    """Name a score with its unit, and say which way is better."""
    direction = "higher" if MEASURES[measure] > 0 else "lower"
    what = f"{HELD_OUT}, {UNITS[measure]}" if score == HELD_OUT else f"{UNITS[measure]} on {score}"
    return f"{what} ({direction} is better)"
