"""A sweep in words: which value won, and how far the others are behind."""

from collections.abc import Mapping
from typing import Any

from lehr.analysis.scores import MEASURES, UNITS
from lehr.report.layout import Column, Table
from lehr.report.means import Summary, group_name, ranking_columns, score_title, written

Sweep = Mapping[str, Any]
Series = Mapping[str, Any]


def sweep_headline(sweep: Sweep) -> str:
    """Name the best value, or say that there is no clear one."""
    factor, all_series = sweep["factor"], sweep["series"]
    clear_winners = [_quoted(_best(series)) for series in all_series if not _close_rivals(sweep, series)]
    if len(set(clear_winners)) > 1:
        return f"The best {factor} depends on the other settings"
    if len(all_series) > 1:
        if not clear_winners:
            return f"No {factor} is clearly the best"
        count = f"{len(clear_winners)} of {len(all_series)}"
        return f"The best {factor} is {clear_winners[0]}, clearly so in {count} comparisons"

    (series,) = all_series
    best = _quoted(_best(series))
    if not clear_winners:
        rival = _quoted(_close_rivals(sweep, series)[0])
        return f"No {factor} is clearly the best: {best} is not clearly ahead of {rival}"
    rivals = _rivals(sweep, series)
    if not rivals:
        return f"The best {factor} is {best}, since some seeds diverged at the other values"
    runner_up = rivals[0]
    lead = written(abs(runner_up["mean"] - _best(series)["mean"]), sweep["measure"])
    if sweep["measure"] != "accuracy":
        lead += f" {UNITS[sweep['measure']]}"
    return f"The best {factor} is {best}, ahead of {_quoted(runner_up)} by {lead}"


def sweep_notes(sweep: Sweep) -> list[str]:
    """Return what a reader should know before acting on a sweep."""
    levels = [level for series in sweep["series"] for level in series["levels"]]
    notes = list(dict.fromkeys(note for level in levels for note in level["notes"]))[:3]
    is_unclear = any(_close_rivals(sweep, series) for series in sweep["series"])
    if is_unclear and max(len(level["models"]) for level in levels) == 2:
        notes.append("Two seeds make wide intervals. A third would narrow them a lot.")
    series = sweep["series"][0]
    values = [level["value"] for level in series["levels"]]
    if len(values) > 2 and None not in values and not series["failed"] and not _close_rivals(sweep, series):
        for end, word in ((0, "lowest"), (len(values) - 1, "highest")):
            if series["best"] == end and values[end] != 0:
                notes.append(f"The best is the {word} value that was compared, so a better one may lie beyond it.")
    return notes


def sweep_table(summary: Summary, sweep: Sweep) -> Table:
    """Return a row for each value of each series, with its mean and its difference from the series' best."""
    measure = sweep["measure"]
    records = []
    for series in sweep["series"]:
        for level in series["levels"]:
            behind = level["behind"].get(sweep["score"], {})
            records.append(
                {
                    "with": series["label"],
                    "value": level["label"],
                    "seeds": len(level["models"]),
                    "measure": measure,
                    "mean": level["mean"],
                    "difference": behind.get("value"),
                    "low": behind.get("low"),
                    "high": behind.get("high"),
                    "verdict": _verdict(series, level, behind),
                    "model": group_name(summary, level["models"]),
                }
            )
        records += [{"with": series["label"], "value": label, "verdict": "diverged"} for label in series["failed"]]
    columns = [
        Column(sweep["factor"], "value"),
        *ranking_columns(measure),
        Column("model", "model"),
    ]
    if len(sweep["series"]) > 1:
        columns.insert(0, Column("with", "with"))
    changes = [level["behind"].get(sweep["score"], {}) for series in sweep["series"] for level in series["levels"]]
    over = " and ".join(sorted({source for change in changes for source in change.get("over", [])}))
    caption = f"Scores are {score_title(sweep['score'], measure)}."
    return Table(columns, records, f"{caption} Intervals are paired, over {over}." if over else caption)


def _verdict(series: Series, level: Mapping[str, Any], behind: Mapping[str, Any]) -> str:
    if level["diverged"]:
        return f"{len(level['diverged'])} of {len(level['diverged']) + len(level['models'])} seeds diverged"
    if level is _best(series):
        return "best"
    return "worse" if behind.get("better") else "no clear difference"


def _quoted(level: Mapping[str, Any]) -> str:
    """Set a level's label apart from the sentence around it, unless it is a number."""
    return f'"{level["label"]}"' if level["value"] is None else level["label"]


def _best(series: Series) -> Mapping[str, Any]:
    return series["levels"][series["best"]]


def _rivals(sweep: Sweep, series: Series) -> list[Mapping[str, Any]]:
    """Return the other levels at which no seed diverged, from the nearest to the farthest."""
    others = [level for level in series["levels"] if level is not _best(series) and not level["diverged"]]
    return sorted(others, key=lambda level: -MEASURES[sweep["measure"]] * level["mean"])


def _close_rivals(sweep: Sweep, series: Series) -> list[Mapping[str, Any]]:
    """Return the levels that are not clearly worse than the best."""
    return [level for level in _rivals(sweep, series) if not level["behind"].get(sweep["score"], {}).get("better")]
