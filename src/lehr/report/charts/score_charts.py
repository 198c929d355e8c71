"""Charts of scores with their intervals: a sweep, fine-tunes before and after, and experiments."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from lehr.analysis.recipe import LENGTHS
from lehr.analysis.scores import MEASURES, UNITS
from lehr.report.before_and_after import trained_further
from lehr.report.charts import vega
from lehr.report.charts.vega import Chart, Spec
from lehr.report.layout import Table, file_name, one_line
from lehr.report.means import Summary, group_name, mean_of, score_names, score_title, written, written_interval

Row = dict[str, Any]

_MOST_SCORES = 12
_MOST_ROWS = 30
_ROW_HEIGHT = 20
_READOUT = {"score": "score", "change": "change", "interval": "95% interval"}


def sweep_charts(summary: Summary, sweep: Mapping[str, Any]) -> dict[str, Chart]:
    """Return a sweep's chart for each score, starting with the one that it is judged by."""
    scores = list(dict.fromkeys([sweep["score"], *score_names(summary)]))[:_MOST_SCORES]
    charts = {score: _sweep_chart(summary, sweep, score) for score in scores}
    return {score: chart for score, chart in charts.items() if chart}


def _sweep_chart(summary: Summary, sweep: Mapping[str, Any], score: str) -> Chart | None:
    factor, all_series = sweep["factor"], sweep["series"][: len(vega.COLOURS)]
    levels = [level for series in all_series for level in series["levels"]]
    has_seeds = all(len(level["models"]) > 1 for level in levels)
    rows = [row for series in all_series for row in _series_rows(summary, series, score, sweep["score"], has_seeds)]
    if len(rows) < 2:
        return None
    measure = rows[0]["measure"]
    scale = _score_axis("mean", score_title(score, measure), measure)
    names = list(dict.fromkeys(row["series"] for row in rows))
    colour, marks = vega.series("series", None, names, shapes=False), vega.series("series", None, names)
    if all(row["value"] is not None for row in rows):
        axes = {"x": _value_axis(factor, rows), "y": scale}
        layers = [
            vega.layer({"type": "line", "strokeWidth": 1.2}, **colour),
            *_bars(rows, y=scale | {"field": "low"}, y2={"field": "high"}, **colour),
            vega.layer(vega.dots(), readable=True, **marks),
        ]
        spec = vega.layered(layers, _READOUT, data={"values": rows}, encoding=axes)
    else:
        spec = _dot_rows(rows, scale, "series", names)

    if has_seeds:
        caption = "Points are means over seeds, and bars their 95% intervals."
    else:
        caption = "A bar is the 95% interval of that point's difference from the best, drawn around the point."
    if len(all_series) < len(sweep["series"]):
        caption += f" These are the best {len(all_series)} of {len(sweep['series'])} series."
    name = file_name("sweep", factor) if score == sweep["score"] else file_name("sweep", factor, score)
    return Chart(name, f"Score by {factor}", caption, spec)


def _series_rows(summary: Summary, series: Mapping[str, Any], score: str, judged_by: str, has_seeds: bool) -> list[Row]:
    rows = []
    for index, level in enumerate(series["levels"]):
        mean = mean_of(summary, level["models"], score)
        behind = level["behind"].get(score)
        if mean is None or (behind is None and index != series["best"]):  # Such a score is not comparable.
            continue
        if behind:  # That is on the items which no model of the series saw.
            mean = replace(mean, value=behind["second"])
        elif score == judged_by:
            mean = replace(mean, value=level["mean"])
        row = {
            "name": group_name(summary, level["models"]),
            "series": one_line(series["label"]),
            "label": one_line(level["label"]),
            "value": level["value"],
            "measure": mean.measure,
            "mean": vega.rounded(mean.value),
            "score": written(mean.value, mean.measure),
        }
        if has_seeds:
            row |= {"low": mean.low, "high": mean.high, "interval": written_interval(vars(mean))}
        elif behind:
            row |= _around(mean.value, behind["value"], behind)
        rows.append(row)
    return rows


def _around(score: float, change: float, interval: Mapping[str, Any]) -> Row:
    """Move a change's interval to the score that it ends at. It then holds the other score if the change is unclear."""
    texts = {"change": written(change, interval["measure"], "+"), "interval": written_interval(interval, "+")}
    if interval["low"] is None:
        return texts
    return texts | {end: vega.rounded(score - change + interval[end]) for end in ("low", "high")}


def _value_axis(factor: str, rows: list[Row]) -> Spec:
    """Return an axis with a tick at each value. It is logarithmic if the values were chosen by ratio."""
    values = sorted({row["value"] for row in rows})
    title = "parameters" if factor == "size" else factor
    if factor.endswith(tuple(LENGTHS)):
        title += ", in tokens"
    labels = vega.COUNTS if factor == "size" or title.endswith("tokens") else {"format": ".6~g", "grid": False}
    if values[0] > 0 and values[-1] / values[0] >= 4:
        return vega.logarithmic("value", title, values, labels)
    return vega.number("value", title, nice=False, padding=20) | {"axis": {"values": values, **labels}}


def fine_tune_charts(summary: Summary) -> list[Chart]:
    """Return a chart for each unit, of the phases' and fine-tunes' scores before and after."""
    by_measure: dict[str, list[Row]] = {}
    for name, model in trained_further(summary).items():
        against = model["against_parent"]
        held_out = "held-out pairs ranked right" if model["kind"] == "dpo" else "held-out loss"
        for score, change in ({held_out: against["held_out"]} | against["scores"]).items():
            if change:
                by_measure.setdefault(change["measure"], []).extend(_before_and_after(name, model, score, change))
    charts = []
    for measure, rows in by_measure.items():
        direction = "higher" if MEASURES[measure] > 0 else "lower"
        scale = _score_axis("mean", f"{UNITS[measure]} ({direction} is better)", measure)
        spec = _dot_rows(rows[: 2 * _MOST_ROWS], scale, "when", ["before", "after"])
        caption = "A bar is the 95% interval of the change, drawn around the score after it."
        charts.append(Chart(file_name("fine-tunes", measure), f"Before and after: {UNITS[measure]}", caption, spec))
    return charts


def _before_and_after(name: str, model: Mapping[str, Any], score: str, change: Mapping[str, Any]) -> list[Row]:
    def row(when: str, whose: str, value: float) -> Row:
        figures = {"mean": vega.rounded(value), "score": written(value, change["measure"])}
        return {"label": f"{name}: {score}", "when": when, "name": whose, **figures}

    after = row("after", name, change["second"]) | _around(change["second"], change["value"], change)
    return [row("before", model["parent"], change["first"]), after]


def experiments_chart(table: Table) -> Chart:
    """Draw the table of `experiments_answer`."""
    rows = []
    for record in table.records[:_MOST_ROWS]:
        label = one_line(record["experiment"])
        row = {"label": label, "name": f"{label}: {record['model']}", "series": "", "mean": record["mean"]}
        row["score"] = written(record["mean"], record["measure"])
        if record["difference"] is not None:
            row |= _around(record["mean"], record["difference"], record)
        rows.append(row)
    title = table.caption.removeprefix("Scores are ").removesuffix(".")
    spec = _dot_rows(rows, _score_axis("mean", title, table.records[0]["measure"]), "series", [""])
    caption = "A bar is the 95% interval of that experiment's difference from the best, drawn around its score."
    return Chart("experiments", "Score by experiment", caption, spec)


def _dot_rows(rows: list[Row], scale: Spec, field: str, names: Sequence[str]) -> Spec:
    """Return a row of dots and bars for each `label`. Labels stand above their rows, so that a phone can show them."""
    labels = list(dict.fromkeys(row["label"] for row in rows))
    axis = {"labels": False, "tickBand": "extent", "grid": True, "ticks": False, "domain": False}
    y = {"field": "label", "type": "nominal", "title": None, "axis": axis}
    y["scale"] = {"type": "band", "domain": labels, "paddingInner": 0}
    # The first place in each row is left free for its label.
    offset = {"field": field, "type": "nominal", "scale": {"domain": ["(label)", *names]}}
    x = scale | {"scale": scale["scale"] | {"padding": 12, "nice": False}, "axis": scale["axis"] | {"grid": False}}
    text = {"type": "text", "x": 0, "align": "left", "fontSize": 12, "color": vega.INK}
    headings = [{"label": label, field: "(label)"} for label in labels]
    layers = [
        vega.layer(text, headings, text={"field": "label"}),
        *_bars(rows, x=x | {"field": "low"}, x2={"field": "high"}, **vega.series(field, None, names, shapes=False)),
        vega.layer(vega.dots(), readable=True, x=x, **vega.series(field, None, names)),
    ]
    height = len(labels) * _ROW_HEIGHT * (len(names) + 1)
    return vega.layered(layers, _READOUT, height, data={"values": rows}, encoding={"y": y, "yOffset": offset})


def _bars(rows: list[Row], **encoding: Any) -> list[Spec]:
    """Return the layer of the intervals, if any row has one."""
    has_interval = any(row.get("low") is not None for row in rows)
    return [vega.layer({"type": "rule", "strokeWidth": 2, "opacity": 0.7}, **encoding)] if has_interval else []


def _score_axis(field: str, title: str, measure: str) -> Spec:
    axis: Spec = {"tickCount": 6}
    if measure == "accuracy":
        axis["format"] = "%"
    return vega.number(field, title) | {"axis": axis}
