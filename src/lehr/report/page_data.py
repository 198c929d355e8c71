"""What the dashboard's script is given: the summaries, with their answers in words and their charts' definitions."""

from collections import ChainMap
from collections.abc import Mapping
from typing import Any

from lehr.report import answers
from lehr.report.before_and_after import caveats, trained_further
from lehr.report.charts.curve_charts import curve_charts
from lehr.report.charts.law_charts import law_charts
from lehr.report.charts.score_charts import experiments_chart, fine_tune_charts, sweep_charts
from lehr.report.charts.vega import Chart
from lehr.report.experiments import experiments_answer
from lehr.report.means import Summary
from lehr.report.paper_tables import groups
from lehr.report.private_text import revealed, with_settings
from lehr.report.study_answers import Answer, advice_lines, answers_of, law_answer
from lehr.report.summary import MALFORMED


def page_data(summaries: Mapping[str, Summary]) -> dict[str, Any]:
    """Return the data for a page of some summaries, which are given by their labels."""
    whole = {label: revealed(summary) for label, summary in summaries.items()}
    studies = [{"label": label, "summary": _slim(each), **_view(each)} for label, each in whole.items()]
    sound = {study["label"]: summaries[study["label"]] for study in studies if "error" not in study}
    # Settings are compared by their digests, since a summary from git has nothing else.
    known = dict(ChainMap(*(each["private"]["settings"] for each in sound.values() if "private" in each)))
    return {"studies": studies, "ranking": with_settings(_ranking(sound), known) if len(sound) > 1 else None}


def _ranking(summaries: Mapping[str, Summary]) -> dict[str, Any]:
    try:
        answer = experiments_answer(summaries)
    except MALFORMED as error:
        answer = Answer("experiments", "These experiments cannot be ranked", [f"A summary is incomplete: {error!r}."])
    if answer.table is None:
        return _answer(answer) | {"charts": []}
    winner = answer.table.records[0]["experiment"]
    return _answer(answer) | {"charts": _charts([experiments_chart(answer.table)]), "winner": winner}


def _slim(summary: Summary) -> dict[str, Any]:
    """Leave out what the answers and charts already have, which would make up most of a large study's page."""
    models = {}
    for name, model in summary["models"].items():
        left_out = ("curve", "blocks", "against_parent") if model["kind"] == "cooldown" else ("curve", "blocks")
        models[name] = {key: value for key, value in model.items() if key not in left_out}
    ranking = [{"models": place["models"], "mean": place["mean"]} for place in summary["ranking"]]
    return {**summary, "models": models, "ranking": ranking, "sweeps": None}


def _view(summary: Summary) -> dict[str, Any]:
    """Of a summary that was edited by hand, the page shows the parts that it can."""
    try:
        return {
            "answers": [_with_charts(summary, answer) for answer in answers_of(summary)],
            "laws": [_law(summary, number) for number in range(1, len(summary["laws"]) + 1)],
            "curves": [[label, _charts(charts)] for label, charts in curve_charts(summary).items()],
            "groups": groups(summary).for_page(),
        }
    except MALFORMED as error:
        return {"error": f"{type(error).__name__}: {error}", "answers": [], "laws": [], "curves": []}


def _with_charts(summary: Summary, answer: Answer) -> dict[str, Any]:
    shown = _answer(answer)
    if answer.kind == "sweep":
        (sweep,) = [each for each in summary["sweeps"] if each["factor"] == answer.factor]
        shown["charts"] = [[score, vars(chart)] for score, chart in sweep_charts(summary, sweep).items()]
    elif answer.kind == "tuning":
        shown["charts"] = _charts(fine_tune_charts(summary))
        shown["models"] = [[name, caveats(model)] for name, model in trained_further(summary).items()]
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
