"""The tables of results/tables/: the ranking, means over seeds, differences, tasks, and each sweep."""

from dataclasses import asdict
from typing import Any

from lehr.analysis.scores import UNITS, measure_of
from lehr.console import short
from lehr.report.before_and_after import parents_table, trained_further
from lehr.report.layout import Column, Record, Table, figure, file_name
from lehr.report.means import Summary, group_name, groups_of, mean_of, score_names, written, written_interval
from lehr.report.private_text import revealed
from lehr.report.study_answers import ranking_table
from lehr.report.sweep_answer import sweep_table


def table_files(summary: Summary) -> dict[str, str]:
    """Return the text of each table in each format, by its file's name."""
    tables = {"means": means(summary), "differences": differences(summary), "tasks": tasks(summary)}
    tables |= {file_name("sweep", each["factor"]): sweep_table(summary, each) for each in summary["sweeps"]}
    further = trained_further(summary)
    optional = {"ranking": ranking_table(summary), "parents": parents_table(further)}
    optional["groups"] = groups(revealed(summary))  # Git ignores this folder.
    tables |= {name: table for name, table in optional.items() if table and table.records}
    files: dict[str, str] = {}
    for name, table in tables.items():
        files |= {f"{name}.csv": table.csv(), f"{name}.md": table.markdown(), f"{name}.tex": table.latex()}
    return files


def means(summary: Summary) -> Table:
    """Return a row for each recipe and score, with the mean over the recipe's seeds."""
    records = []
    for score in score_names(summary):
        for names in groups_of(summary):
            mean = mean_of(summary, names, score)
            if mean:
                records.append({**_group(summary, names), "score": score, **asdict(mean)})
    columns = [
        *_GROUP_COLUMNS,
        Column("score", "score"),
        Column("mean", "value", lambda record: written(record["value"], record["measure"])),
        Column("95% interval", "low", written_interval),
        Column("over", "over"),
    ]
    return Table(columns, records, f"{_units(records)} With one seed, the interval is over documents or questions.")


def differences(summary: Summary) -> Table:
    """Return a row for each score of each pair of recipes that differ in one factor."""
    records = []
    for comparison in summary["comparisons"]:
        first, second = comparison["first"], comparison["second"]
        pair = {
            "factor": comparison["factor"],
            "from": first["label"],
            "to": second["label"],
            "from_model": group_name(summary, first["models"]),
            "to_model": group_name(summary, second["models"]),
        }
        for score, change in comparison["differences"].items():
            figures = {key: change[key] for key in ("measure", "first", "second", "value", "low", "high", "unseen")}
            verdict = {"over": " and ".join(change["over"]), "verdict": change["verdict"]}
            records.append({**pair, "score": score, **figures, **verdict})
    columns = [
        *(Column(key, key) for key in ("factor", "from", "to")),
        Column("starting at", "from_model"),
        Column("score", "score"),
        Column("change", "value", lambda record: written(record["value"], record["measure"], "+")),
        Column("95% interval", "low", lambda record: written_interval(record, "+")),
        Column("over", "over"),
        Column("verdict", "verdict"),
    ]
    return Table(columns, records, f"{_units(records)} Both sides are scored on the same items, and paired by them.")


def tasks(summary: Summary) -> Table:
    """Return a row for each recipe, with a column for each score that the user asked for under `evals`."""
    scores = task_names(summary)
    records = [task_record(summary, names, scores) for names in groups_of(summary)]
    records = [record for record in records if any(f"evals.{score}" in record for score in scores)]
    caption = "Means over seeds, with 95% intervals over seeds or, for one seed, over unseen items."
    return Table([*_GROUP_COLUMNS, *(task_column(score, True) for score in scores)], records, caption)


def groups(summary: Summary) -> Table:
    """Return a row for each model and each group of items that an entry of `evals` is also scored by."""
    records = []
    for name, model in summary["models"].items():
        for score, figures in model["evals"].items():
            for label, own in (figures.get("groups") or {}).items():
                measure = measure_of(own)
                figures_of_group = {"measure": measure, "value": own.get(measure), "items": own.get("items")}
                interval = {end: own.get(end) for end in ("low", "high")}
                records.append({"model": name, "score": score, "group": label, **figures_of_group, **interval})
    columns = [
        *(Column(key, key) for key in ("model", "score", "group")),
        figure("items", "items", str),
        Column("value", "value", lambda record: written(record["value"], record["measure"])),
        Column("95% interval", "low", written_interval),
    ]
    return Table(columns, records, "Each group's score is on the items that the model did not train on.")


def task_names(summary: Summary) -> list[str]:
    """Return the scores that are of no source's validation set."""
    names = dict.fromkeys(name for model in summary["models"].values() for name in model["evals"])
    return [name for name in names if name not in summary["sources"]]


def task_record(summary: Summary, names: list[str], scores: list[str]) -> Record:
    """Return a group's record, with those of some scores that it has."""
    record = _group(summary, names)
    for score in scores:
        mean = mean_of(summary, names, score)
        if mean:
            key = f"evals.{score}"
            record |= {
                key: mean.value,
                f"{key}.low": mean.low,
                f"{key}.high": mean.high,
                f"{key}.measure": mean.measure,
            }
    return record


def task_column(score: str, with_interval: bool) -> Column:
    """Return the column for one score of `task_record`."""
    key = f"evals.{score}"

    def write(record: Record) -> str:
        figures = {part: record[f"{key}.{part}"] for part in ("measure", "low", "high")}
        mean = written(record[key], figures["measure"])
        return f"{mean} ({written_interval(figures)})" if with_interval and figures["low"] is not None else mean

    return Column(score, key, write)


def _group(summary: Summary, names: list[str]) -> dict[str, Any]:
    first = summary["models"][names[0]]
    return {
        "model": group_name(summary, names),
        "seeds": len(names),
        "parameters": first["parameters"],
        "tokens": first["tokens"],
    }


_GROUP_COLUMNS = (
    Column("model", "model"),
    figure("seeds", "seeds", str),
    figure("parameters", "parameters", short),
    figure("tokens", "tokens", short),
)


def _units(records: list[Record]) -> str:
    measures = dict.fromkeys(record["measure"] for record in records)
    if not measures:
        return "This study has none."
    return f"Scores are in {' or '.join(UNITS[measure] for measure in measures)}."
