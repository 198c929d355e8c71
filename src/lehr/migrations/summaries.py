"""Turns a summary.json of format 1 into today's. Old ones stay in git's history, so this runs whenever one is read."""

import copy
from dataclasses import asdict
from typing import Any

from lehr.analysis.checks import check, older_scoring
from lehr.analysis.intervals import Difference
from lehr.analysis.parents import against_parent, weigh
from lehr.analysis.ranking import ranking_of, reasons_not_ranked
from lehr.analysis.verdict import BEST, Subject, judged


def migrated(summary: dict[str, Any]) -> dict[str, Any]:
    """Return a summary in format 2. Its scores and laws stay as they are, and its models are ranked again."""
    if summary["format"] > 1:
        return summary
    summary = {"sweeps": [], "exports": {}, **copy.deepcopy(summary), "format": 2}
    models = summary["models"]
    _add_verdicts(summary)
    for model in models.values():
        _complete_model(model)
    for law in summary["laws"]:
        law.setdefault("text_tokens", None)
        law["fit"].setdefault("cautions", [])
        law["fit"].setdefault("longest_holdout", None)
    for comparison in summary["comparisons"]:
        comparison.setdefault("withheld", {})
    for sweep in summary["sweeps"]:
        for series in sweep["series"]:
            _add_standings(series, sweep)

    subjects = {name: Subject.of(name, model) for name, model in models.items() if model["status"] == "done"}
    newest = max((models[name]["scoring"] for name in subjects), default=0)
    for name, subject in subjects.items():
        model, parent = models[name], subjects.get(models[name]["parent"])
        if model["evals"] and model["scoring"] < newest:
            model["flags"].append(asdict(older_scoring(model["evals"])))
        if model["against_parent"]:
            model["against_parent"] |= weigh(model, models[model["parent"]], model["against_parent"])
        elif parent:
            model["against_parent"] = against_parent(subject, parent)

    group_of = {name: group for group in summary["replicates"] for name in group}
    groups = dict.fromkeys(tuple(group_of.get(name, [name])) for name in subjects)
    summary |= ranking_of([[subjects[name] for name in group] for group in groups], summary["metric"]["scores"])
    reasons = reasons_not_ranked(summary["ranking"])
    for name, model in models.items():
        model["not_ranked"] = reasons.get(name)
    return summary


def _add_verdicts(value: Any) -> None:
    """Add today's keys to every difference, wherever it stands."""
    if isinstance(value, dict) and {"measure", "better", "over"} <= value.keys():
        found = Difference(value["value"], value["low"], value["high"], value["over"])
        value |= judged(value["measure"], value["first"], found)
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            _add_verdicts(inner)


def _complete_model(model: dict[str, Any]) -> None:
    # Scoring changed between the first two releases, and only the second gave a score its interval.
    is_first_scoring = any("low" not in figures for figures in model["evals"].values())
    model["scoring"] = 1 if is_first_scoring else 2
    for figures in model["evals"].values():
        value, error = figures.get("bpb", figures.get("accuracy")), figures.get("stderr")
        if "low" not in figures and value is not None and error:
            figures |= {"low": max(0.0, value - 1.96 * error), "high": value + 1.96 * error}
    if "flags" not in model:
        model["flags"] = [asdict(flag) for flag in check(model["evals"], model["cooled"])]
    for key, absent in (("blocks", {}), ("text_tokens", None), ("against_parent", None)):
        model.setdefault(key, absent)


def _add_standings(series: dict[str, Any], sweep: dict[str, Any]) -> None:
    for index, level in enumerate(series["levels"]):
        verdict = (
            BEST if index == series["best"] else level["behind"].get(sweep["score"], {}).get("verdict", "not ranked")
        )
        if level["diverged"]:
            verdict = f"{len(level['diverged'])} of {len(level['diverged']) + len(level['models'])} seeds diverged"
        level |= {"verdict": verdict, "measure": sweep["measure"], "reason": None}
