"""The scaling table in each of its forms, and the files that DVC shows."""

from typing import Any

import pandas as pd

from lehr.analysis.checks import PARTLY_SEEN, flags_of, flags_on
from lehr.analysis.scores import measure_of
from lehr.console import short
from lehr.params.tuning import FINE_TUNES
from lehr.report.answers import law_lines
from lehr.report.closing import findings, flag_labels, note_on
from lehr.report.layout import Column, Table, escape_markdown, figure, not_a_formula

_CSV_COLUMNS = [
    "model",
    "kind",
    "status",
    "cooled",
    "parameters",
    "non_embedding_parameters",
    "tokens",
    "bytes_seen",
    "flops",
    "percent_optimal",
    "bpb",
    "bpb_stderr",
    "law",
    "note",
]
_INTEGER_COLUMNS = ["parameters", "non_embedding_parameters", "tokens", "bytes_seen", "law"]


def rows(summary: dict[str, Any]) -> list[dict[str, Any]]:
    """Return a row for each model, by size and then by tokens, and after those one for each outside reference."""
    ranked_by = summary["metric"]["scores"]
    table = [{**model, "model": name, "note": note_on(model, ranked_by)} for name, model in summary["models"].items()]
    table.sort(key=lambda row: (row["parameters"] is None, row["parameters"] or 0, row["tokens"] or 0))
    for name, reference in summary["references"].items():
        table.append(_reference_row(name, reference, summary["tokens_per_parameter"]))
    return table


def _reference_row(name: str, reference: dict[str, Any], tokens_per_parameter: float) -> dict[str, Any]:
    parameters, tokens = reference["parameters"], reference["tokens"]
    note = "outside reference"
    if reference["note"]:
        note += f": {reference['note']}"
    return {
        **reference,
        "model": name,
        "kind": "reference",
        "flops": 6 * parameters * tokens,
        "percent_optimal": 100 * tokens / (tokens_per_parameter * parameters),
        "note": note,
    }


def scaling_csv(summary: dict[str, Any]) -> str:
    """Write the table with every figure in full, and then a column for each score."""
    table = _figures(summary)
    table["model"] = table["model"].map(not_a_formula)
    return table.to_csv(index=False, lineterminator="\n")


def data_frame(summary: dict[str, Any]) -> pd.DataFrame:
    """Return the table of scaling.csv by model, with times, seeds and the settings in which models differ."""
    table = _figures(summary).set_index("model")
    models = summary["models"]
    table["train_seconds"] = pd.Series({name: model["train_seconds"] for name, model in models.items()}, dtype=float)
    table["seed"] = pd.Series({name: next(iter(model["seeds"]), None) for name, model in models.items()}, dtype="Int64")
    for key in dict.fromkeys(key for model in models.values() for key in model["settings"]):
        values = {name: model["settings"][key] for name, model in models.items() if key in model["settings"]}
        if key not in table and len(set(map(repr, values.values()))) > 1:
            table[key] = pd.Series(values)
    return table


def _figures(summary: dict[str, Any]) -> pd.DataFrame:
    records = [_csv_record(row, summary["metric"]["scores"]) for row in rows(summary)]
    table = pd.DataFrame(records) if records else pd.DataFrame(columns=_CSV_COLUMNS)
    # Int64 allows empty cells, which would otherwise turn a column into floats.
    return table.astype(dict.fromkeys(_INTEGER_COLUMNS, "Int64"))


def _csv_record(row: dict[str, Any], ranked_by: list[str]) -> dict[str, Any]:
    record = {column: row.get(column) for column in _CSV_COLUMNS}
    if _is_void(row, ranked_by):
        record["bpb"] = record["bpb_stderr"] = None
    if row["flops"]:
        record["flops"] = float(row["flops"])  # The count may be too large for a 64-bit integer.
    for name, score in row.get("evals", {}).items():
        record[f"evals.{name}"] = None if _is_void(row, [name]) else _main_figure(score)
    return record


def scaling_markdown(summary: dict[str, Any]) -> str:
    """Write the table in Markdown, with the findings below it."""
    paragraphs = [_scaling_table(summary).markdown().rstrip()]
    for finding in findings(summary):
        if isinstance(finding, Table):
            paragraphs.append("\n".join(f"    {line}" for line in finding.lines()))
        else:
            paragraphs.append(escape_markdown(finding.strip()))
    for law in summary["laws"][:1]:
        if law["fit"]["verdict"] == "pinned":
            size = "parameters" if law["parameters"] == "all" else "non-embedding parameters"
            paragraphs += map(escape_markdown, law_lines(law["fit"] | {"cautions": []}, size))
    return "\n\n".join(paragraphs) + "\n"


def scaling_latex(summary: dict[str, Any]) -> str:
    """Write the table for a LaTeX document that uses booktabs."""
    return _scaling_table(summary).latex()


def metrics(summary: dict[str, Any]) -> dict[str, Any]:
    """Return the values of metrics.json. A model gets only a few, since `dvc exp show` gives each a column."""
    return {name: _model_metrics(model, summary["metric"]["scores"]) for name, model in summary["models"].items()}


def _model_metrics(model: dict[str, Any], scores_in_bpb: list[str]) -> dict[str, Any]:
    if model["status"] != "done":
        return {"status": model["status"]}
    figures = {}
    for name, score in model["evals"].items():
        if name not in scores_in_bpb and "language" not in score and not _is_void(model, [name]):
            figures[name] = _main_figure(score)
    if not _is_void(model, scores_in_bpb):
        figures["bpb"] = model["bpb"]
    figures["completion_loss"] = (model["facts"].get("completion_loss") or {}).get("after")
    rounded: dict[str, Any] = {name: round(value, 4) for name, value in figures.items() if value is not None}
    labels = flag_labels(model, scores_in_bpb)
    if PARTLY_SEEN in labels or any(flag.ranked in ("never", "last") for flag in flags_of(model)):
        rounded["flags"] = ", ".join(labels)
    return rounded


def _is_void(model: dict[str, Any], scores: list[str]) -> bool:
    """Whether one of some scores is never ranked. Files that other programs sort and plot leave such a score out."""
    return model["kind"] != "reference" and bool(flags_on(flags_of(model), scores, "never"))


def curves_csv(summary: dict[str, Any]) -> str:
    """Write the loss of every model that trained on a mixture. A fine-tune's is of other text, and would mislead."""
    points = []
    for name, model in summary["models"].items():
        curve = model["curve"]
        if curve and model["kind"] not in FINE_TUNES:
            points += [(name, tokens, loss) for tokens, loss in zip(curve["tokens"], curve["loss"], strict=True)]
    table = pd.DataFrame(points, columns=["model", "tokens", "loss"])
    return table.dropna().to_csv(index=False, lineterminator="\n")


def _main_figure(score: dict[str, Any]) -> float | None:
    return score.get(measure_of(score) or "")


def _scaling_table(summary: dict[str, Any]) -> Table:
    columns = [
        Column("model", "model"),
        figure("parameters", "parameters", short),
        figure("tokens", "tokens", short),
        figure("FLOPs", "flops", "{:.2e}".format),
        figure("% of optimal", "percent_optimal", _percent),
        Column("bits per byte", "bpb", _score_and_error),
        Column("note", "note"),
    ]
    return Table(columns, rows(summary), " ".join(_captions(summary)))


def _score_and_error(row: dict[str, Any]) -> str:
    error = row.get("bpb_stderr")
    return f"{row['bpb']:.4f} ± {error:.4f}" if error else f"{row['bpb']:.4f}"


def _percent(value: float) -> str:
    return f"{value:.0f}" if value >= 10 else f"{value:.1f}"


def _captions(summary: dict[str, Any]) -> list[str]:
    lines = []
    metric = summary["metric"]["name"]
    if metric:
        optimal = f"{summary['tokens_per_parameter']:g} tokens a parameter"
        lines.append(f"Bits per byte on {metric} (lower is better), ± one standard error over documents.")
        lines.append(f"100% of optimal is {optimal}.")
    saved = summary["compute"]["saved_by_branching"]
    if saved:
        spent = summary["compute"]["flops"]
        share = saved / (saved + spent)
        lines.append(f"Training took {spent:.2e} FLOPs. Branching cooldowns saved {saved:.2e} ({share:.0%}).")
    return lines
