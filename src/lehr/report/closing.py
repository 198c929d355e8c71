"""The few lines with which a pipeline ends: the study's answers, the scores that were asked for, and any faults."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lehr.analysis.checks import BELOW_COUNTS, flags_of, flags_on
from lehr.analysis.sweeps import SCALES
from lehr.console import printable, short
from lehr.params.tuning import FINE_TUNES
from lehr.report.answers import first_few, flag_lines
from lehr.report.before_and_after import dropped_lines, export_lines
from lehr.report.layout import Column, Table, figure, one_line
from lehr.report.means import Summary, groups_of, mean_of
from lehr.report.paper_tables import task_column, task_names, task_record
from lehr.report.private_text import revealed
from lehr.report.study_answers import Answer, answers_of

_MOST_ROWS = 10
_MOST_TASKS = 6
_MOST_FAILURES = 3


def closing_text(summary: Summary) -> str:
    """Write the answers for a terminal, each as a paragraph."""
    summary = revealed(summary)
    answers = _main_answers(summary)
    paragraphs = []
    for answer in answers:
        lines = [f"{one_line(answer.headline)}."]
        if answer.table:
            lines += _table_lines(answer.table, "results/tables/")
        paragraphs.append(lines + answer.lines)
    table = _scores_table(summary, only_tasks=any(answer.table for answer in answers if answer.kind != "tuning"))
    if table.records:
        paragraphs.append(_table_lines(table, "results/scaling.md"))
    paragraphs.append(_problems(summary, answers) + export_lines(summary))
    return printable("\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def findings(summary: Summary) -> list[str | Table]:
    """Return the same for a document, as sentences and whole tables."""
    found: list[str | Table] = []
    answers = _main_answers(summary)
    for answer in answers:
        found.append(f"{one_line(answer.headline)}.")
        if answer.table:
            found += [answer.table, answer.table.caption]
        found += map(one_line, answer.lines)
    return [*found, *map(one_line, _problems(summary, answers)), *export_lines(summary)]


def _main_answers(summary: Summary) -> list[Answer]:
    """What more parameters or tokens bring can be read off the table of models."""
    return [answer for answer in answers_of(summary) if answer.factor not in SCALES]


def _table_lines(table: Table, rest: str) -> list[str]:
    lines = replace(table, records=table.records[:_MOST_ROWS]).lines()
    if len(table.records) > _MOST_ROWS:
        lines.append(f"... and {len(table.records) - _MOST_ROWS} more in {rest}")
    return [*(f"  {line}" for line in lines), table.caption]


def _scores_table(summary: Summary, only_tasks: bool) -> Table:
    """Return the best recipes with their tasks. After an answer that has the scores, only tasks are still news."""
    metric = summary["metric"]["name"]
    all_tasks = [name for name in task_names(summary) if name != metric]
    tasks = all_tasks[:_MOST_TASKS]
    # The ranking's means are on the items that no model saw, and so may differ from each model's own.
    ranked = {tuple(place["models"]): place["mean"] for place in summary["ranking"]}
    records = []
    for names in map(list, dict.fromkeys([*ranked, *map(tuple, groups_of(summary))])):
        record = task_record(summary, names, tasks)
        if only_tasks and not any(f"evals.{task}" in record for task in tasks):
            continue
        first = summary["models"][names[0]]
        mean = mean_of(summary, names, metric) if metric else None
        seeds = f"mean of {len(names)} seeds" if len(names) > 1 else ""
        note = ", ".join(filter(None, [seeds, note_on(first, summary["metric"]["scores"])]))
        records.append(record | {"bpb": ranked.get(tuple(names)) or (mean and mean.value), "note": note})

    columns = [Column("model", "model"), figure("parameters", "parameters", short), figure("tokens", "tokens", short)]
    captions = []
    if metric:
        columns.append(figure("bits per byte", "bpb", "{:.4f}".format))
        captions.append(f"Bits per byte are on {metric}, and lower is better.")
    if len(all_tasks) > len(tasks):
        captions.append(f"results/tables/tasks.md has all {len(all_tasks)} tasks.")
    elif tasks:
        captions.append("results/tables/tasks.md has the tasks' intervals.")
    columns += [*(task_column(task, with_interval=False) for task in tasks), Column("", "note")]
    return Table(columns, records, " ".join(captions))


def _problems(summary: Summary, answers: list[Answer]) -> list[str]:
    """Name the models that failed, count dropped rows, and explain the flags that bear on the answers."""
    models = summary["models"]
    diverged = [name for name, model in models.items() if model["status"] == "diverged"]
    lines = [f"FAILED: {name} diverged: {models[name]['reason']}" for name in diverged[:_MOST_FAILURES]]
    if len(diverged) > _MOST_FAILURES:
        lines.append(f"So did {first_few(diverged[_MOST_FAILURES:])}.")
    skipped = [name for name, model in models.items() if model["status"] == "skipped"]
    if skipped:
        lines.append(f"Skipped, for want of a model to start from: {first_few(skipped)}.")
    said = "\n".join(line for answer in answers for line in (answer.headline, *answer.lines))
    return lines + dropped_lines(summary) + flag_lines(dict(summary), said)


def note_on(model: Mapping[str, Any], ranked_by: list[str]) -> str:
    """Return the remark that stands beside a model in a table."""
    if model["status"] == "diverged":
        return "FAILED: diverged"
    if model["status"] != "done":
        return f"skipped: {model['reason']}"
    notes = []
    if model["kind"] == "pretrained":
        notes.append("downloaded")
    elif model["kind"] in FINE_TUNES:
        notes.append(f"fine-tuned from {model['parent']}")
    if "kept_step" in model["facts"]:
        notes.append(f"kept step {model['facts']['kept_step']:,}")
    loss = model["facts"].get("completion_loss") or {}
    if loss.get("before") and loss.get("after"):
        notes.append(f"held-out loss {loss['before']:.2f} to {loss['after']:.2f}")
    notes += flag_labels(model, ranked_by)
    if model["not_ranked"]:
        is_compared = any(flag.reason == model["not_ranked"] for flag in flags_on(flags_of(model), ranked_by, "last"))
        notes.append("cannot win" if is_compared else "not ranked")
    return ", ".join(notes)


def flag_labels(model: Mapping[str, Any], ranked_by: list[str]) -> list[str]:
    """Name the flags on the score that a table shows, and the grave ones on other scores."""
    labels = []
    for flag in flags_of(model):
        if flag.label == BELOW_COUNTS and flag.ranked == "yes":
            continue  # That is on a text which it was not meant to learn.
        if flags_on([flag], ranked_by) or flag.ranked == "among_alike":
            labels.append(flag.label)
        elif flag.ranked != "yes":
            labels.append(f"{flag.label} ({', '.join(flag.scores)})")
    return list(dict.fromkeys(labels))
