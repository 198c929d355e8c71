"""A sweep in words: which value won, and how far the others are behind."""

from collections.abc import Mapping
from typing import Any

from lehr.analysis.verdict import BEST
from lehr.report import standings
from lehr.report.layout import Column, Record, Table
from lehr.report.means import Summary, group_name
from lehr.report.standings import Lead

Sweep = Mapping[str, Any]
Series = Mapping[str, Any]


def sweep_headline(sweep: Sweep) -> str:
    """Name the best value, or say that there is no clear one."""
    factor, all_series = sweep["factor"], sweep["series"]
    clear_winners = [_quoted(_leader(series)) for series in all_series if _is_decided(sweep, series)]
    leads = [Lead.of(_rows(sweep, series)) for series in all_series]
    if len(set(clear_winners)) > 1:
        return f"The best {factor} depends on the other settings"
    if all(_leader(series)["verdict"] != BEST for series in all_series):
        return f"No {factor} gives a sound model"
    if len(all_series) > 1:
        if clear_winners:
            count = f"{len(clear_winners)} of {len(all_series)}"
            return f"The best {factor} is {clear_winners[0]}, clearly so in {count} comparisons"
        is_untested = all(lead and lead.is_untested for lead in leads)
        return f"The best {factor} is untested" if is_untested else f"No {factor} is clearly the best"

    (lead,) = leads
    if lead is None:
        return f"The best {factor} is {clear_winners[0]}, since no other gives a sound model"
    best, rival = lead.winner["quoted"], lead.rival["quoted"]
    if lead.is_untested:
        return f"The best {factor} is untested: {best} leads {rival} by {lead.amount()}, with no interval"
    if not lead.is_clear:
        return f"No {factor} is clearly the best: {best} is not clearly ahead of {rival}"
    return f"The best {factor} is {best}, ahead of {rival} by {lead.amount()}"


def sweep_notes(sweep: Sweep) -> list[str]:
    """Return what a reader should know before acting on a sweep."""
    levels = [level for series in sweep["series"] for level in series["levels"]]
    notes = list(dict.fromkeys(note for level in levels for note in level["notes"]))[:3]
    is_unclear = not all(_is_decided(sweep, series) for series in sweep["series"])
    if is_unclear and max(len(level["models"]) for level in levels) == 2:
        notes.append("Two seeds make wide intervals. A third would narrow them a lot.")
    series = sweep["series"][0]
    values = [level["value"] for level in series["levels"]]
    if len(values) > 2 and None not in values and not series["failed"] and _is_decided(sweep, series):
        for end, word in ((0, "lowest"), (len(values) - 1, "highest")):
            if series["best"] == end and values[end] != 0:
                notes.append(f"The best is the {word} value that was compared, so a better one may lie beyond it.")
    return notes


def sweep_table(summary: Summary, sweep: Sweep) -> Table:
    """Return a row for each value of each series, with its mean and its difference from the series' best."""
    rows = []
    for series in sweep["series"]:
        for level in series["levels"]:
            labels = {"with": series["label"], "value": level["label"], "model": group_name(summary, level["models"])}
            rows.append(standings.row(level, level["behind"].get(sweep["score"]), **labels))
        rows += [{"with": series["label"], "value": label, "verdict": "diverged"} for label in series["failed"]]
    before = [Column(sweep["factor"], "value")]
    if len(sweep["series"]) > 1:
        before.insert(0, Column("with", "with"))
    return standings.table(rows, sweep["score"], before, [Column("model", "model")])


def _rows(sweep: Sweep, series: Series) -> list[Record]:
    return [standings.row(each, each["behind"].get(sweep["score"]), quoted=_quoted(each)) for each in series["levels"]]


def _is_decided(sweep: Sweep, series: Series) -> bool:
    lead = Lead.of(_rows(sweep, series))
    return lead.is_clear if lead else _leader(series)["verdict"] == BEST


def _quoted(level: Mapping[str, Any]) -> str:
    """Set a level's label apart from the sentence around it, unless it is a number."""
    return f'"{level["label"]}"' if level["value"] is None else level["label"]


def _leader(series: Series) -> Mapping[str, Any]:
    return series["levels"][series["best"]]
