"""What a study asks, going by its models, and the answers. The dashboard and the closing text both lead with these."""

from collections import defaultdict
from dataclasses import replace
from textwrap import indent

from lehr.analysis.checks import PARTLY_SEEN, Flag
from lehr.analysis.comparisons import SCALES
from lehr.analysis.summary import LawFit, ScalingLaw, Summary
from lehr.console import printable
from lehr.report.before_and_after import gguf_sentence, parents_answer
from lehr.report.layout import Answer, Table, escape_markdown, first_few, one_line
from lehr.report.mixtures import mixture_answer
from lehr.report.rankings import best_answer, sweep_answer
from lehr.report.scaling import SIZE_NAMES, law_answer, law_lines
from lehr.report.summary_file import revealed
from lehr.report.tables import closing_table, scaling_table

_MOST_ROWS = 10
_MOST_FAILURES = 3


def answers_of(summary: Summary) -> list[Answer]:
    """Return a study's answers, starting with the one that it was most likely run for. There is always one.

    A law of mixtures comes first, then any other setting that the user varied, then a ladder, then the models that
    were trained further, and then the best model.
    """
    sweeps = summary.open_sweeps()
    found = [mixture_answer(summary, summary.mixture_law)] if summary.mixture_law else []
    found += [sweep_answer(summary, sweep) for sweep in sweeps if sweep.factor not in SCALES]
    found += [law_answer(summary, law) for law in summary.laws[:1] if isinstance(law.fit, LawFit)]
    is_ranked = bool(found)
    if tuned := parents_answer(summary):
        found.append(tuned)
    firsts = [summary.models[names[0]] for names in summary.groups()]
    parents = [model.parent for model in firsts if not model.is_fine_tune]
    # Models that each go on from the one before have been set against each other already.
    has_rivals = len(set(parents)) < len(parents)
    if not is_ranked and (not tuned or has_rivals):
        found.append(best_answer(summary))
    found += [sweep_answer(summary, sweep) for sweep in sweeps if sweep.factor in SCALES]
    if not is_ranked and summary.laws and _is_meant_as_a_ladder(summary, summary.laws[0]):
        found.append(law_answer(summary, summary.laws[0]))
    return found


def _is_meant_as_a_ladder(summary: Summary, law: ScalingLaw) -> bool:
    """Whether runs that are too few for a law are a start on one, and no mere comparison of some models."""
    shapes = [(summary.models[name].parameters, summary.models[name].tokens) for name in law.models]
    sizes, budgets = ({*each} for each in zip(*shapes, strict=True))
    is_a_grid = len({*shapes}) > len(sizes) > 1 and len(budgets) > 1
    has_a_series = any(
        len(series.levels) > 2 for each in summary.sweeps if each.factor == "size" for series in each.series
    )
    # A ladder with a setting that is tuned for each size falls into several laws, until `may_vary` lists that.
    has_several_series = len(budgets) > 1 and len({model.parameters for model in summary.models.values()}) > 2
    return is_a_grid or has_a_series or (has_several_series and len(summary.groups()) > 5)


def closing_text(summary: Summary) -> str:
    """Write the few lines with which a pipeline ends: the answers, the scores that were asked for, and any faults."""
    summary = revealed(summary)
    answers = _main_answers(summary)
    paragraphs = [[f"{one_line(each.headline)}.", *_table_lines(each.table), *each.lines] for each in answers]
    scores = closing_table(summary, only_tasks=any(answer.table for answer in answers if answer.kind != "tuning"))
    paragraphs += [_table_lines(scores, rest="results/scaling.md"), _remarks(summary, answers)]
    return printable("\n\n".join("\n".join(lines) for lines in paragraphs if lines))


def scaling_markdown(summary: Summary) -> str:
    """Write the table of models in Markdown, with the answers below it."""
    answers = _main_answers(summary)
    parts: list[str | Table] = []
    for answer in answers:
        table: list[str | Table] = [answer.table, answer.table.caption] if answer.table else []
        parts += [f"{answer.headline}.", *table, *answer.lines]
    parts += _remarks(summary, answers)
    for law in summary.laws[:1]:
        if isinstance(law.fit, LawFit) and law.fit.verdict == "pinned":  # Its answer has given the cautions.
            parts += law_lines(law.fit.model_copy(update={"cautions": []}), SIZE_NAMES[law.parameters])
    paragraphs = [
        indent("\n".join(part.lines()), "    ") if isinstance(part, Table) else escape_markdown(one_line(part))
        for part in parts
    ]
    return "\n\n".join([scaling_table(summary).markdown().rstrip(), *paragraphs]) + "\n"


def _main_answers(summary: Summary) -> list[Answer]:
    """What more parameters or tokens bring can be read off the table of models."""
    return [answer for answer in answers_of(summary) if answer.factor not in SCALES]


def _table_lines(table: Table | None, rest: str = "results/tables/") -> list[str]:
    if table is None or not table.records:
        return []
    lines = replace(table, records=table.records[:_MOST_ROWS]).lines()
    if len(table.records) > _MOST_ROWS:
        lines.append(f"... and {len(table.records) - _MOST_ROWS} more in {rest}")
    return [*(f"  {line}" for line in lines), table.caption]


def _remarks(summary: Summary, answers: list[Answer]) -> list[str]:
    """Name the models that failed, count dropped rows, explain the flags that bear on the answers, and list exports."""
    models = summary.models
    diverged = [name for name, model in models.items() if model.status == "diverged"]
    lines = [f"FAILED: {name} diverged: {models[name].reason}" for name in diverged[:_MOST_FAILURES]]
    if len(diverged) > _MOST_FAILURES:
        lines.append(f"So did {first_few(diverged[_MOST_FAILURES:])}.")
    skipped = [name for name, model in models.items() if model.status == "skipped"]
    if skipped:
        lines.append(f"Skipped, for want of a model to start from: {first_few(skipped)}.")
    said = "\n".join(line for answer in answers for line in (answer.headline, *answer.lines))
    lines += _dropped_lines(summary) + _flag_lines(summary, said)
    files = {name: facts["gguf"] for name, facts in summary.exports.items() if "gguf" in facts}
    return lines + [f"exports/{name}: {gguf_sentence(file)}" for name, file in files.items()]


def _dropped_lines(summary: Summary) -> list[str]:
    """Count the rows that each fine-tune left out. Fine-tunes that left out the same share a line."""
    names_by_loss = defaultdict(list)
    for name, model in summary.models.items():
        examples = model.facts.get("examples", {})
        if dropped := examples.get("dropped"):
            count = sum(dropped.values())
            read = examples["train"] + examples["validation"] + count + model.facts.get("records", {}).get("seen", 0)
            reasons = ", ".join(f"{rows:,} {reason}" for reason, rows in dropped.items())
            names_by_loss[f"{count:,} of {read:,} rows ({count / read:.0%}): {reasons}"].append(name)
    return [f"{', '.join(names)} dropped {loss}." for loss, names in names_by_loss.items()]


def _flag_lines(summary: Summary, said: str) -> list[str]:
    """Explain the flags that a reader must know of, unless `said` does. Models with the same flag share a line."""
    flagged: dict[str, dict[str, Flag]] = defaultdict(dict)
    for name, model in summary.models.items():
        for flag in model.flags:
            if flag.label == PARTLY_SEEN:  # Each count of unseen items is news.
                flagged[flag.reason][name] = flag
            elif flag.is_notable(summary.metric.scores) and (flag.ranked != "among_alike" or model.not_ranked):
                flagged[flag.label].setdefault(name, flag)
    lines = []
    for flags in flagged.values():
        first, *others = flags
        flag = flags[first]
        if others:
            lines.append(f"{flag.explained(first)} The same flag is on {first_few(others)}.")
        elif flag.explained(first) not in said and (flag.remedy or flag.reason not in said):
            lines.append(flag.explained(first))
    return lines
