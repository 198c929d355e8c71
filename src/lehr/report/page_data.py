"""What the dashboard's script is given: the summaries, with their answers in words and their charts' definitions."""

from collections.abc import Mapping
from typing import Any

from lehr.report import answers
from lehr.report.charts.curve_charts import curve_charts
from lehr.report.charts.law_charts import law_charts
from lehr.report.charts.score_charts import experiments_chart, fine_tune_charts, sweep_charts
from lehr.report.charts.vega import Chart
from lehr.report.experiments import experiments_answer
from lehr.report.means import Summary
from lehr.report.study_answers import Answer, advice_lines, answers_of, law_answer

# What a summary raises that was edited by hand. The page then shows the parts that it can.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError)
_DRAWN_ALREADY = ("curve", "blocks")  # These would make up most of a large study's page.


def page_data(summaries: Mapping[str, Summary]) -> dict[str, Any]:
    """Return the data for a page of some summaries, which are given by their labels."""
    studies = [{"label": label, "summary": _slim(each), **_view(each)} for label, each in summaries.items()]
    sound = {study["label"]: summaries[study["label"]] for study in studies if "error" not in study}
    return {"studies": studies, "ranking": _ranking(sound) if len(sound) > 1 else None}


def _ranking(summaries: Mapping[str, Summary]) -> dict[str, Any]:
    try:
        answer = experiments_answer(summaries)
    except _MALFORMED as error:
        answer = Answer("experiments", "These experiments cannot be ranked", [f"A summary is incomplete: {error!r}."])
    if answer.table is None:
        return _answer(answer) | {"charts": []}
    winner = answer.table.records[0]["experiment"]
    return _answer(answer) | {"charts": _charts([experiments_chart(answer.table)]), "winner": winner}


def _slim(summary: Summary) -> dict[str, Any]:
    models = {
        name: {key: value for key, value in model.items() if key not in _DRAWN_ALREADY}
        for name, model in summary["models"].items()
    }
    return {key: value for key, value in summary.items() if key != "sweeps"} | {"models": models}


def _view(summary: Summary) -> dict[str, Any]:
    try:
        return {
            "answers": [_with_charts(summary, answer) for answer in answers_of(summary)],
            "laws": [_law(summary, number) for number in range(1, len(summary["laws"]) + 1)],
            "curves": [[label, _charts(charts)] for label, charts in curve_charts(summary).items()],
        }
    except _MALFORMED as error:
        return {"error": f"{type(error).__name__}: {error}", "answers": [], "laws": [], "curves": []}


def _with_charts(summary: Summary, answer: Answer) -> dict[str, Any]:
    shown = _answer(answer)
    if answer.kind == "sweep":
        (sweep,) = [each for each in summary["sweeps"] if each["factor"] == answer.factor]
        shown["charts"] = [[score, vars(chart)] for score, chart in sweep_charts(summary, sweep).items()]
    elif answer.kind == "tuning":
        shown["charts"] = _charts(fine_tune_charts(summary))
    return shown


def _law(summary: Summary, number: int) -> dict[str, Any]:
    law = summary["laws"][number - 1]
    fit = law["fit"]
    shown = _answer(law_answer(law))
    if fit["verdict"] != "undetermined":
        shown["charts"] = _charts(law_charts(summary, number))
    if fit["verdict"] == "pinned":
        ahead = [optimum for optimum in law["frontier"] if optimum["times"] > 0.99]
        shown["budgets"] = [{"times": optimum["times"], "lines": advice_lines(optimum)} for optimum in ahead]
        shown["formula"] = answers.formula(fit)
        shown["checks"] = answers.check_lines(fit)
    return shown


def _answer(answer: Answer) -> dict[str, Any]:
    table = answer.table.for_page() if answer.table else None
    return {
        "kind": answer.kind,
        "factor": answer.factor,
        "headline": answer.headline,
        "lines": answer.lines,
        "table": table,
    }


def _charts(charts: list[Chart]) -> list[dict[str, Any]]:
    return [vars(chart) for chart in charts]
