"""The report's tables: of models, of recipes' means, differences and tasks, and the files that DVC shows."""

from collections.abc import Sequence
from typing import Any

from lehr.analysis.checks import NOT_COOLED, PARTLY_SEEN, flags_on
from lehr.analysis.scores import UNITS, measure_of
from lehr.analysis.summary import Model, Summary
from lehr.analysis.verdict import mean_of, score_names
from lehr.console import short
from lehr.report import latex
from lehr.report.before_and_after import parents_table
from lehr.report.charts import all_charts
from lehr.report.layout import Column, Record, Table, file_name, score_name, written, written_range
from lehr.report.mixtures import mixtures_table
from lehr.report.rankings import flags_cell, flags_column, ranking_table, scores_table, sweep_table
from lehr.report.summary_file import revealed

_MOST_TASKS = 6  # In the terminal.
_COUNTS = ("parameters", "non_embedding_parameters", "tokens", "bytes_seen")
_SCORES = ("percent_optimal", "bpb", "bpb_stderr")
_FIGURES = ("model", "kind", "status", "cooled", *_COUNTS, "flops", *_SCORES, "law", "note")
_SIZE_COLUMNS = (Column.figure("parameters", short), Column.figure("tokens", short))
_GROUP_COLUMNS = (
    Column("model", "model"),
    *(each.optional() for each in (Column.figure("seeds", str), *_SIZE_COLUMNS)),
)


def table_files(summary: Summary) -> dict[str, str]:
    """Return the text of each table in each format, by its path under results/."""
    optional = {
        "mixtures": mixtures_table(summary),
        "scores": scores_table(summary),
        "ranking": ranking_table(summary),
        **{file_name("sweep", sweep.factor): sweep_table(summary, sweep) for sweep in summary.sweeps},
        "parents": parents_table(summary),
        "groups": groups_table(revealed(summary)),  # Git ignores this folder.
    }
    tables = {name: table for name, table in optional.items() if table and table.records}
    tables |= {"tasks": _tasks(summary), "means": _means(summary), "differences": _differences(summary)}
    files = {
        "scaling.csv": Table(Column.texts(*_FIGURES), _figures(summary)).csv(),
        "curves.csv": _curves(summary).csv(),
    }
    for name, table in tables.items():
        files |= {f"tables/{name}.csv": table.csv(), f"tables/{name}.md": table.markdown()}
    printed = {"scaling.tex": scaling_table(summary)} | {f"tables/{name}.tex": table for name, table in tables.items()}
    files |= {path: latex.tabular(table) for path, table in printed.items()}
    figures = {f"figures/{chart.name}.pdf": chart.full_caption for chart in all_charts(summary)}
    with_rows = {path: table for path, table in printed.items() if table.records}
    return files | {"tables/report.tex": latex.document(with_rows, figures)}


# A row for each model


def _rows(summary: Summary) -> list[Record]:
    """Return a row for each model, by size and then by tokens, and after those one for each outside reference."""
    ranked_by = summary.metric.scores
    rows = [dict(model, model=name, note=_note_on(model, ranked_by)) for name, model in summary.models.items()]
    rows.sort(key=lambda row: (row["parameters"] is None, row["parameters"] or 0, row["tokens"] or 0))
    for name, reference in summary.references.items():
        parameters, tokens = reference["parameters"], reference["tokens"]
        row = reference | {"model": name, "kind": "reference", "flops": 6 * parameters * tokens}
        row["percent_optimal"] = 100 * tokens / (summary.tokens_per_parameter * parameters)
        row["note"] = f"outside reference: {reference['note']}" if reference["note"] else "outside reference"
        rows.append(row)
    return [row | {"label": summary.label(row["model"])} for row in rows]


def _note_on(model: Model, ranked_by: list[str]) -> str:
    """Return the remark that stands beside a model in a table."""
    if model.status == "diverged":
        return "FAILED: diverged"
    if model.status != "done":
        return f"{model.status}: {model.reason}"
    notes = []
    if model.kind == "pretrained":
        notes.append("downloaded")
    elif model.is_fine_tune:
        notes.append(f"fine-tuned from {model.parent}")
    if "kept_step" in model.facts:
        notes.append(f"kept step {model.facts['kept_step']:,}")
    before, after = model.held_out_loss("before"), model.held_out_loss("after")
    if before and after:
        notes.append(f"held-out loss {before:.2f} to {after:.2f}")
    notes += _flag_labels(model, ranked_by)
    if model.not_ranked:
        is_compared = any(flag.reason == model.not_ranked for flag in model.flags_on(ranked_by, "last"))
        notes.append("cannot win" if is_compared else "not ranked")
    return ", ".join(notes)


def _flag_labels(model: Model, ranked_by: list[str]) -> list[str]:
    """Name the flags on the score that a table shows, and the grave ones on other scores."""
    labels = []
    for flag in model.flags:
        if flag.is_notable(ranked_by):
            is_elsewhere = flag.ranked != "among_alike" and not flags_on([flag], ranked_by)
            labels.append(f"{flag.label} ({', '.join(flag.scores)})" if is_elsewhere else flag.label)
    return list(dict.fromkeys(labels))


def scaling_table(summary: Summary) -> Table:
    """Return each model's size, training and score, for people."""
    columns = [
        Column("model", "label"),
        *_SIZE_COLUMNS,
        Column.figure("flops", "{:.2e}".format, "FLOPs").optional(),
        Column.figure("percent_optimal", lambda each: f"{each:.{0 if each >= 10 else 1}f}", "% of optimal").optional(),
        Column("bits per byte", "bpb", _score_and_error),
        Column("note", "note"),
    ]
    captions = []
    if metric := summary.metric.name:
        captions.append(
            f"Bits per byte on {score_name(summary, metric)} (lower is better), ± one standard error over documents."
        )
        captions.append(f"The optimal budget is taken to be {summary.tokens_per_parameter:g} tokens a parameter.")
    spent, saved = summary.compute.flops, summary.compute.saved_by_branching
    if saved:
        share = saved / (saved + spent)
        captions.append(f"Training took {spent:.2e} FLOPs. Branching cooldowns saved {saved:.2e} ({share:.0%}).")
    return Table(columns, _rows(summary), " ".join(captions))


def _score_and_error(row: Record) -> str:
    error = row.get("bpb_stderr")
    return f"{row['bpb']:.4f} ± {error:.4f}" if error else f"{row['bpb']:.4f}"


def _figures(summary: Summary) -> list[Record]:
    """Return the rows for other programs to sort and plot, which leave out the scores that are never ranked."""
    records = []
    for row in _rows(summary):
        record = {key: row.get(key) for key in _FIGURES}
        if row["flops"]:
            record["flops"] = float(row["flops"])  # The count may be too large for a 64-bit integer.
        if row["kind"] != "reference":
            model = summary.models[row["model"]]
            if model.flags_on(summary.metric.scores, "never"):
                record["bpb"] = record["bpb_stderr"] = None
            record |= {f"evals.{name}": _main_figure(model, name) for name in model.evals}
        records.append(record)
    return records


def _main_figure(model: Model, score: str) -> float | None:
    figures = model.evals[score]
    return None if model.flags_on([score], "never") else figures.get(measure_of(figures) or "")


def data_frame(summary: Summary) -> Any:
    """Return the table of scaling.csv by model, with times, seeds and the settings in which models differ."""
    import pandas as pd

    models = summary.models
    table = pd.DataFrame(_figures(summary) or pd.DataFrame(columns=_FIGURES)).set_index("model")
    table["train_seconds"] = pd.Series({name: model.train_seconds for name, model in models.items()}, dtype=float)
    table["seed"] = pd.Series({name: next(iter(model.seeds), None) for name, model in models.items()}, dtype="Int64")
    for key in dict.fromkeys(key for model in models.values() for key in model.settings):
        values = {name: model.settings[key] for name, model in models.items() if key in model.settings}
        if key not in table and len(set(map(repr, values.values()))) > 1:
            table[key] = pd.Series(values)
    # Int64 allows empty cells, which would otherwise turn a column into floats.
    return table.astype(dict.fromkeys([*_COUNTS, "law"], "Int64"))


def metrics(summary: Summary) -> dict[str, Any]:
    """Return the values of metrics.json. A model gets only a few, since `dvc exp show` gives each a column."""
    return {name: _metrics_of(model, summary.metric.scores) for name, model in summary.models.items()}


def _metrics_of(model: Model, ranked_by: list[str]) -> dict[str, Any]:
    if model.status != "done":
        return {"status": model.status}
    others = [name for name, score in model.evals.items() if name not in ranked_by and "language" not in score]
    figures = {name: _main_figure(model, name) for name in others}
    figures["bpb"] = None if model.flags_on(ranked_by, "never") else model.bpb
    figures["completion_loss"] = model.held_out_loss("after")
    rounded: dict[str, Any] = {name: round(value, 4) for name, value in figures.items() if value is not None}
    labels = _flag_labels(model, ranked_by)
    if PARTLY_SEEN in labels or any(flag.is_grave and flag.label != NOT_COOLED for flag in model.flags):
        rounded["flags"] = ", ".join(labels)
    return rounded


def _curves(summary: Summary) -> Table:
    """Return the loss of every model that trained on a mixture. A fine-tune's is of other text, and would mislead."""
    records = []
    for name, model in summary.models.items():
        if model.curve and not model.is_fine_tune:
            records += [{"model": name, "tokens": tokens, "loss": loss} for tokens, loss in model.curve.points("loss")]
    return Table(Column.texts("model", "tokens", "loss"), records)


def groups_table(summary: Summary) -> Table:
    """Return a row for each model and each group of items that an entry of `evals` is also scored by."""
    records = []
    for name, model in summary.models.items():
        for score, figures in model.evals.items():
            for label, own in (figures.get("groups") or {}).items():
                measure = measure_of(own)
                record = {"model": summary.label(name), "score": summary.label(score), "group": label}
                record |= {"measure": measure, "value": own.get(measure)}
                record |= {key: own.get(key) for key in ("items", "low", "high")}
                records.append(record | flags_cell(summary, [name], [score]))
    columns = [*Column.texts("model", "score", "group"), Column.figure("items", str)]
    columns += [Column.score("value", "value"), Column.interval(), *flags_column(records)]
    return Table(
        columns, records, "Each group's score is on the items that the model did not train on.", grouped_by="model"
    )


# A row for each recipe


def _means(summary: Summary) -> Table:
    """Return a row for each recipe and score, with the mean over the recipe's seeds."""
    records = []
    for score in score_names(summary):
        for names in summary.groups():
            if mean := mean_of(summary, names, score):
                record = _recipe_row(summary, names) | {"score": summary.label(score)} | mean._asdict()
                records.append(record | flags_cell(summary, names, [score]))
    columns = [*_GROUP_COLUMNS, Column("score", "score"), Column.score("mean", "value"), Column.interval()]
    caption = f"Each recipe's mean over its seeds. {_units(records)} With one seed, the interval is over the items."
    return Table(
        [*columns, Column("over", "over").optional(), *flags_column(records)], records, caption, grouped_by="score"
    )


def _differences(summary: Summary) -> Table:
    """Return a row for each score of each pair of recipes that differ in one factor."""
    records = []
    for comparison in summary.comparisons:
        first, second = comparison.first, comparison.second
        names = {"factor": comparison.factor, "from": first.label, "to": second.label}
        pair = {key: summary.label(name) for key, name in names.items()}
        pair |= {"from_model": summary.group_name(first.models), "to_model": summary.group_name(second.models)}
        for score, change in comparison.differences.items():
            figures = {key: getattr(change, key) for key in ("measure", "first", "second", "value", "low", "high")}
            verdict = {"unseen": change.unseen, "over": " and ".join(change.over), "verdict": change.verdict}
            record = {**pair, "score": summary.label(score), **figures, **verdict}
            record |= flags_cell(summary, [*first.models, *second.models], [score])
            records.append(record | {"pair": "{factor} from {from} to {to}, starting at {from_model}".format(**pair)})
    columns = [Column("comparison", "pair"), Column("score", "score"), Column.score("change", "value", "+")]
    columns += [Column.interval("+"), Column("verdict", "verdict").optional(), Column("over", "over").optional()]
    caption = f"The change that one factor makes. {_units(records)} Both sides are paired on the same items."
    return Table([*columns, *flags_column(records)], records, caption, grouped_by="pair")


def _units(records: list[Record]) -> str:
    units = dict.fromkeys(UNITS[record["measure"]] for record in records)
    return f"Scores are in {' or '.join(units)}." if units else "This study has none."


def _tasks(summary: Summary) -> Table:
    """Return a row for each recipe, with a column for each score that the user asked for under `evals`."""
    tasks = _task_names(summary)
    records = [_recipe_row(summary, names, tasks) | flags_cell(summary, names, tasks) for names in summary.groups()]
    records = [record for record in records if any(f"evals.{task}" in record for task in tasks)]
    columns = [_task_column(summary, task, with_interval=True) for task in tasks]
    caption = "Each task's mean over seeds, with its 95% interval over seeds or, for one seed, over unseen items."
    return Table([*_GROUP_COLUMNS, *columns, *flags_column(records)], records, caption)


def closing_table(summary: Summary, only_tasks: bool) -> Table:
    """Return the best recipes with their tasks. After an answer that has the scores, only tasks are still news."""
    metric = summary.metric.name
    all_tasks = [name for name in _task_names(summary) if name != metric]
    tasks = all_tasks[:_MOST_TASKS]
    # The ranking's means are on the items that no model saw, and so may differ from each model's own.
    ranked = {tuple(place.models): place.mean for place in summary.ranking}
    records = []
    for names in map(list, dict.fromkeys([*ranked, *map(tuple, summary.groups())])):
        record = _recipe_row(summary, names, tasks)
        if only_tasks and not any(f"evals.{task}" in record for task in tasks):
            continue
        mean = mean_of(summary, names, metric) if metric else None
        seeds = f"mean of {len(names)} seeds" if len(names) > 1 else ""
        note = ", ".join(filter(None, [seeds, _note_on(summary.models[names[0]], summary.metric.scores)]))
        records.append(record | {"bpb": ranked.get(tuple(names)) or (mean and mean.value), "note": note})

    columns = [Column("model", "model"), *_SIZE_COLUMNS]
    captions = []
    if metric:
        columns.append(Column.figure("bpb", "{:.4f}".format, "bits per byte"))
        captions.append(f"Bits per byte are on {score_name(summary, metric)}, and lower is better.")
    if len(all_tasks) > len(tasks):
        captions.append(f"results/tables/tasks.md has all {len(all_tasks)} tasks.")
    elif tasks:
        captions.append("results/tables/tasks.md has the tasks' intervals.")
    columns += [*(_task_column(summary, task, with_interval=False) for task in tasks), Column("", "note")]
    return Table(columns, records, " ".join(captions))


def _task_names(summary: Summary) -> list[str]:
    """Return the scores that are of no source's validation set."""
    names = dict.fromkeys(name for model in summary.models.values() for name in model.evals)
    return [name for name in names if name not in summary.sources]


def _recipe_row(summary: Summary, names: list[str], tasks: Sequence[str] = ()) -> Record:
    """Return the row of a group of replicates, with its means on those of some tasks that it has."""
    first = summary.models[names[0]]
    record: Record = {"model": summary.group_name(names), "seeds": len(names)}
    record |= {"parameters": first.parameters, "tokens": first.tokens}
    for task in tasks:
        if mean := mean_of(summary, names, task):
            record[f"evals.{task}"] = mean.value
            record |= {f"evals.{task}.{key}": getattr(mean, key) for key in ("low", "high", "measure")}
    return record


def _task_column(summary: Summary, task: str, with_interval: bool) -> Column:
    def write(record: Record) -> str:
        value, low, high, measure = (record[f"evals.{task}{key}"] for key in ("", ".low", ".high", ".measure"))
        interval = f" ({written_range(low, high, measure, absent='no interval')})"
        return written(value, measure) + (interval if with_interval else "")

    return Column(summary.label(task), f"evals.{task}", write)
