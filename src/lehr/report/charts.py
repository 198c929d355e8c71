"""Each chart's one definition, in Vega-Lite. The dashboard draws it in the browser, and `figure_files` into files."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import vl_convert

from lehr.analysis.laws import points_of
from lehr.analysis.recipe import LENGTHS, as_ratio
from lehr.analysis.scaling_law import NAMES, Law
from lehr.analysis.scores import UNITS
from lehr.analysis.summary import Curve, LawFit, MixtureLaw, Model, ScalingLaw, Series, SizeHoldout, Summary, Sweep
from lehr.analysis.verdict import mean_of, score_names
from lehr.console import short
from lehr.params.methods import METHODS
from lehr.report import vega
from lehr.report.before_and_after import own_label, trained_further
from lehr.report.layout import (
    Table,
    capitalised,
    escape_markdown,
    file_name,
    one_line,
    score_name,
    score_title,
    written,
    written_range,
)
from lehr.report.scaling import SIZE_NAMES
from lehr.report.vega import Chart, Spec

Row = dict[str, Any]
Line = Sequence[tuple[Any, float]]

_MOST_SCORES = 12  # That get a chart of their own.
_MOST_ROWS = 30
_ROW_HEIGHT = 15
_MOST_POINTS = 4000  # In one chart. With many models, each curve is thinned.
_PICKED = "picked"  # The page sets this parameter to the run that its reader singles out.
_RUN_READOUT = {"loss": "bits per byte", "interval": "95% interval", "size": "parameters", "tokens": "tokens"}
_SCORE_READOUT = {"score": "score", "change": "change", "interval": "95% interval"}
_THIN_LINE = {"type": "line", "strokeWidth": 1.2}


def all_charts(summary: Summary) -> list[Chart]:
    """Return every chart of a summary."""
    charts = mixture_charts(summary)
    charts += [chart for sweep in summary.open_sweeps() for chart in sweep_charts(summary, sweep).values()]
    charts += [chart for number in range(1, len(summary.laws) + 1) for chart in law_charts(summary, number)]
    charts += fine_tune_charts(summary)
    return charts + [chart for group in curve_charts(summary).values() for chart in group]


def figure_files(summary: Summary) -> dict[str, bytes]:
    """Return each of a summary's charts as SVG and PDF, and a list of their captions, by the files' names."""
    files = {}
    captions = ["# Figures\n"]
    for chart in all_charts(summary):
        # No chart names a URL. The empty list makes sure that nothing would be fetched.
        svg = vl_convert.vegalite_to_svg(chart.spec | {"background": "white"}, allowed_base_urls=[])
        files[f"{chart.name}.svg"] = svg.encode()
        files[f"{chart.name}.pdf"] = vl_convert.svg_to_pdf(svg)
        captions.append(f"- `{chart.name}`: {escape_markdown(chart.full_caption)}")
    return files | {"captions.md": "\n".join([*captions, ""]).encode()}


# Scores with their intervals


def sweep_charts(summary: Summary, sweep: Sweep) -> dict[str, Chart]:
    """Return a sweep's chart for each score, starting with the one that it is judged by."""
    scores = list(dict.fromkeys([sweep.score, *score_names(summary)]))[:_MOST_SCORES]
    charts = {score: _sweep_chart(summary, sweep, score) for score in scores}
    return {score: chart for score, chart in charts.items() if chart}


def _sweep_chart(summary: Summary, sweep: Sweep, score: str) -> Chart | None:
    factor, all_series = sweep.factor, sweep.series[: len(vega.COLOURS)]
    levels = [level for series in all_series for level in series.levels]
    has_seeds = all(len(level.models) > 1 for level in levels)
    rows = [row for series in all_series for row in _series_rows(summary, series, score, sweep.score, has_seeds)]
    if len(rows) < 2:
        return None
    measure = rows[0]["measure"]
    scale = _score_axis(score_name(summary, score), measure)
    if all(row["value"] is not None for row in rows):
        colour, marks = vega.series(rows, "series", shapes=False), vega.series(rows, "series")
        axes = {"x": _value_axis(summary, factor, rows), "y": scale}
        layers = [
            vega.layer(_THIN_LINE, **colour),
            *_bars(rows, y=scale | {"field": "low"}, y2={"field": "high"}, **colour),
            vega.layer(vega.dots(), readable=True, **marks),
        ]
        spec = vega.layered(layers, _SCORE_READOUT, data={"values": rows}, encoding=axes)
    else:
        spec = _dot_rows(rows, scale)

    if has_seeds:
        caption = "Points are means over seeds, and bars their 95% intervals."
    else:
        caption = "A bar is the 95% interval of that point's difference from the best, drawn around the point."
    if len(all_series) < len(sweep.series):
        caption += f" These are the best {len(all_series)} of {len(sweep.series)} series."
    name = file_name("sweep", factor) if score == sweep.score else file_name("sweep", factor, score)
    return Chart(name, f"{_heading(summary, score, measure)}, by {summary.label(factor)}", caption, spec)


def _heading(summary: Summary, score: str, measure: str = "bpb") -> str:
    return capitalised(score_title(score_name(summary, score), measure, with_direction=False))


def _series_rows(summary: Summary, series: Series, score: str, judged_by: str, has_seeds: bool) -> list[Row]:
    rows = []
    for index, level in enumerate(series.levels):
        mean = mean_of(summary, level.models, score)
        behind = level.behind.get(score)
        if mean is None or (behind is None and index != series.best):  # Such a score is not comparable.
            continue
        # The series' own means are on the items which none of its models saw.
        value = behind.second if behind else level.mean if score == judged_by and level.mean else mean.value
        change = dict(behind) if behind and not has_seeds else None
        row = _dot(summary.group_name(level.models), summary.label(level.label), value, mean.measure, change)
        if has_seeds:
            row |= {"low": mean.low, "high": mean.high, "interval": written_range(mean.low, mean.high, mean.measure)}
        rows.append(row | {"series": one_line(series.label), "value": level.value, "measure": mean.measure})
    return rows


def _dot(name: str, label: str, score: float, measure: str, change: Row | None = None) -> Row:
    """Return a score, with the interval of the change that ends at it. That holds the other score if it is unclear."""
    row = {"name": name, "label": one_line(label), "mean": vega.rounded(score), "score": written(score, measure)}
    if change and change["value"] is not None:
        row["change"] = written(change["value"], measure, "+")
        row["interval"] = written_range(change["low"], change["high"], measure, "+")
        start = score - change["value"]
        row |= {end: vega.rounded(start + change[end]) for end in ("low", "high") if change[end] is not None}
    return row


def _value_axis(summary: Summary, factor: str, rows: list[Row]) -> Spec:
    """Return an axis with a tick at each value. It is logarithmic if the values were chosen by ratio."""
    values = sorted({row["value"] for row in rows})
    title = "parameters" if factor == "size" else factor
    if factor.endswith(tuple(LENGTHS)):
        title += ", in tokens"
    labels = vega.COUNTS if factor == "size" or title.endswith("tokens") else {"format": ".6~g", "grid": False}
    title = summary.labels.get(factor, title)
    if values[0] > 0 and values[-1] / values[0] >= 4:
        return vega.logarithmic("value", title, values, labels)
    return vega.number("value", title, nice=False, padding=20) | {"axis": {"values": values, **labels}}


def fine_tune_charts(summary: Summary) -> list[Chart]:
    """Return a chart for each unit, of the phases' and fine-tunes' scores before and after."""
    by_measure: dict[str, list[Row]] = defaultdict(list)
    for name, against in trained_further(summary).items():
        model = summary.models[name]
        for score, change in model.changes().items():
            what = summary.label(score) if score in against.scores else own_label(model)
            label, measure = f"{summary.label(name)}: {what}", change.measure
            by_measure[measure].append(_dot(str(model.parent), label, change.first, measure) | {"series": "before"})
            by_measure[measure].append(_dot(name, label, change.second, measure, dict(change)) | {"series": "after"})
    charts = []
    for measure, rows in by_measure.items():
        spec = _dot_rows(rows[: 2 * _MOST_ROWS], _score_axis(None, measure))
        caption = "A bar is the 95% interval of the change, drawn around the score after it."
        charts.append(Chart(file_name("fine-tunes", measure), f"Before and after: {UNITS[measure]}", caption, spec))
    return charts


def experiments_chart(table: Table) -> Chart:
    """Draw the table of `experiments_answer`."""
    rows, score, measure = [], table.records[0]["score"], table.records[0]["measure"]
    for record in table.records[:_MOST_ROWS]:
        label, change = one_line(record["experiment"]), record | {"value": record["difference"]}
        rows.append(_dot(f"{label}: {record['model']}", label, record["mean"], measure, change) | {"series": ""})
    title = f"{capitalised(score_title(score, measure, with_direction=False))}, by experiment"
    caption = "A bar is the 95% interval of that experiment's difference from the best, drawn around its score."
    return Chart("experiments", title, caption, _dot_rows(rows, _score_axis(score, measure)))


def _dot_rows(rows: list[Row], scale: Spec) -> Spec:
    """Return a row of dots and bars for each `label`. Labels stand above their rows, so that a phone can show them."""
    names, labels = vega.distinct(rows, "series"), vega.distinct(rows, "label")
    axis = {"labels": False, "tickBand": "extent", "grid": True, "ticks": False, "domain": False}
    y = {"field": "label", "type": "nominal", "title": None, "axis": axis}
    y["scale"] = {"type": "band", "domain": labels, "paddingInner": 0, "paddingOuter": 0}
    # The first places in each row are left free for its label's lines.
    headings = [
        {"label": label, "line": line, "series": f"(line {number})"}
        for label in labels
        for number, line in enumerate(vega.wrapped(label))
    ]
    places = [*vega.distinct(headings, "series"), *names]
    offset = {"field": "series", "type": "nominal", "scale": {"domain": places}}
    x = scale | {"scale": scale["scale"] | {"padding": 12, "nice": False}, "axis": scale["axis"] | {"grid": False}}
    text = {"type": "text", "x": 0, "align": "left", "color": vega.INK}
    layers = [
        vega.layer(text, headings, text={"field": "line"}),
        *_bars(rows, x=x | {"field": "low"}, x2={"field": "high"}, **vega.series(rows, "series", shapes=False)),
        vega.layer(vega.dots(), readable=True, x=x, **vega.series(rows, "series")),
    ]
    height = len(labels) * _ROW_HEIGHT * len(places)
    return vega.layered(layers, _SCORE_READOUT, height, data={"values": rows}, encoding={"y": y, "yOffset": offset})


def _bars(rows: list[Row], **encoding: Any) -> list[Spec]:
    """Return the layer of the intervals, if any row has one."""
    has_interval = any(row.get("low") is not None for row in rows)
    return [vega.layer({"type": "rule", "strokeWidth": 2, "opacity": 0.7}, **encoding)] if has_interval else []


def _score_axis(score: str | None, measure: str) -> Spec:
    axis = {"tickCount": 6, **({"format": "%"} if measure == "accuracy" else {})}
    return vega.number("mean", score_title(score, measure)) | {"axis": axis}


# A scaling law


def law_charts(summary: Summary, number: int) -> list[Chart]:
    """Return the charts of one of a summary's laws, counted from 1. An undetermined one has none."""
    law = summary.laws[number - 1]
    if not isinstance(law.fit, LawFit):
        return []
    runs: list[Row] = []
    for name, point in zip(law.models, points_of(law, summary.models), strict=True):
        figures = {"flops": float(point.flops or 0), "loss": vega.rounded(point.loss)}
        runs.append({"name": summary.label(name), "size": short(point.parameters), **vars(point), **figures})
    runs.sort(key=lambda run: (run["parameters"], run["tokens"]))
    labelled = law.model_copy(update={"metric": score_name(summary, law.metric)})
    charts = [_prediction(labelled, law.fit.holdout, runs)] if law.fit.holdout else []
    charts.append(_by_compute(labelled, runs))
    if number == 1:
        return charts
    recipe = ", ".join(f"{summary.label(key)} {summary.label(value)}" for key, value in law.differs.items())
    return [replace(chart, name=f"{chart.name}-{number}", title=f"{chart.title}, with {recipe}") for chart in charts]


def _sizes(law: ScalingLaw, runs: list[Row], lines: list[Row]) -> list[Spec]:
    """Return the layers that give each size a line, and each of its runs a dot."""
    title = SIZE_NAMES[law.parameters]
    return [
        vega.layer(_THIN_LINE, lines, **vega.series(runs, "size", title, shapes=False)),
        vega.layer(vega.dots(), runs, readable=True, **vega.series(runs, "size", title)),
    ]


def _loss_axis(law: ScalingLaw) -> Spec:
    return vega.number("loss", score_title(law.metric, "bpb"), padding=16, nice=False)


def _prediction(law: ScalingLaw, holdout: SizeHoldout, runs: list[Row]) -> Chart:
    size = short(holdout.parameters)
    predicted = [
        {"name": "predicted", "size": size, "tokens": point["tokens"], "loss": vega.rounded(point["predicted"])}
        for point in holdout.points
    ]
    ticks = vega.round_ticks([run["tokens"] for run in runs])
    axes = {"x": vega.logarithmic("tokens", "training tokens", ticks, vega.COUNTS), "y": _loss_axis(law)}
    ring = {"type": "point", "size": 220, "color": vega.INK, "strokeWidth": 1.3, "opacity": 1}
    # Scores fall to the right, so the corner below and to the left of the last ring is empty.
    label = {"type": "text", "text": f"{size}, predicted", "align": "right", "dx": -14, "dy": 8, "color": vega.INK}
    layers = [*_sizes(law, runs, runs), vega.layer(ring, predicted, readable=True), vega.layer(label, predicted[-1:])]
    caption = f"Each ring is where a law that was fitted to the smaller sizes expects the size of {size} to score."
    spec = vega.layered(layers, _RUN_READOUT, encoding=axes)
    return Chart(
        "prediction", f"Bits per byte on {law.metric}, with the largest size left out and predicted", caption, spec
    )


def _by_compute(law: ScalingLaw, runs: list[Row]) -> Chart:
    lines, caption, ahead = runs, "Lines only join the runs of one size.", []
    if law.fit.verdict == "pinned":
        lines = _fitted_curves(law, runs)
        ahead = _best_for_the_compute(law, runs)
        caption = (
            "Solid lines are the law for each size. The dashed line is its best score for the compute, "
            "with the 95% interval shaded, and ends at ten times the largest run."
        )
    layers = [*ahead, *_sizes(law, runs, lines)]
    ticks = vega.round_ticks([times * run["flops"] for run in runs for times in (1, 10)])
    axes = {"x": vega.logarithmic("flops", "training FLOPs", ticks, vega.POWERS), "y": _loss_axis(law)}
    spec = vega.layered(layers, _RUN_READOUT, encoding=axes)
    return Chart("scaling", f"Bits per byte on {law.metric}, by training compute", caption, spec)


def _fitted_curves(law: ScalingLaw, runs: list[Row]) -> list[Row]:
    """Return the law's curve for each size, from its shortest run to twice its longest."""
    fitted = Law(**{key: getattr(law.fit, key) for key in NAMES})
    rows = []
    for size in vega.distinct(runs, "size"):
        of_size = [run for run in runs if run["size"] == size]
        first, last = of_size[0], of_size[-1]
        for tokens in np.geomspace(first["tokens"], 2 * last["tokens"], 12):
            flops = vega.rounded(tokens * first["flops"] / first["tokens"])
            rows.append({"size": size, "flops": flops, "loss": vega.rounded(fitted.loss(first["parameters"], tokens))})
    return rows


def _best_for_the_compute(law: ScalingLaw, runs: list[Row]) -> list[Spec]:
    """Return the layers of the law's frontier. It starts where it comes below the worst run, so no axis cuts it off."""
    worst = max(run["loss"] for run in runs)
    rows = [
        {
            "name": f"the best for {optimum.times:.2g} times the largest run",
            "flops": optimum.flops,
            "loss": vega.rounded(optimum.loss.value),
            "low": vega.rounded(optimum.loss.low),
            "high": vega.rounded(optimum.loss.high),
            "interval": f"{optimum.loss.low:.3f} to {optimum.loss.high:.3f}",
            "size": short(optimum.parameters.value),
            "tokens": round(optimum.tokens.value),
        }
        for optimum in law.frontier
        if optimum.times < 10.1 and optimum.loss.value <= worst
    ]
    band: Spec = {"y": _loss_axis(law) | {"field": "low"}, "y2": {"field": "high"}}
    return [
        vega.layer({"type": "area", "color": vega.INK, "opacity": 0.12}, rows, **band),
        vega.layer({"type": "line", "color": vega.INK, "strokeDash": [5, 4], "strokeWidth": 1.4}, rows, readable=True),
    ]


# The law of mixtures


def mixture_charts(summary: Summary) -> list[Chart]:
    """Return the advised shares beside the mixtures that were tried, and the check on left-out mixtures."""
    law = summary.mixture_law
    if law is None:
        return []
    heading, metric = _heading(summary, law.metric), score_name(summary, law.metric)
    points = [
        {"name": summary.group_name(point.models), "mixture": as_ratio(point.mixture)}
        | {"loss": vega.rounded(point.loss), "predicted": vega.rounded(point.predicted)}
        for point in law.points
    ]
    values = [value for point in law.points for value in (point.loss, point.predicted)]
    ends = [{"loss": value, "predicted": value} for value in (min(values), max(values))]
    axes = {
        axis: vega.number(key, title, padding=12, nice=False) | {"axis": {"tickCount": 5}}
        for axis, key, title in (
            ("x", "loss", f"measured {score_title(metric, 'bpb')}"),
            ("y", "predicted", "predicted"),
        )
    }
    layers = [
        vega.layer({**_THIN_LINE, "color": vega.INK, "opacity": 0.4}, ends),
        vega.layer(vega.dots(color=vega.COLOURS[0]), points, readable=True),
    ]
    spec = vega.layered(layers, {"mixture": "mixture", "loss": "measured", "predicted": "predicted"}, encoding=axes)
    caption = f"Each is predicted by the law of the others, with a mean error of {law.holdout.error:.2%}."
    check = Chart("mixture-prediction", f"{heading}, for left-out mixtures", caption, spec)
    return [_by_share(summary, law), check]


def _by_share(summary: Summary, law: MixtureLaw) -> Chart:
    """Return a chart of what each score loses, as the source that it depends on most gets a smaller share."""
    rows, advised = [], []
    for score, curve in list(law.scores.items())[: vega.MOST_IN_LEGEND]:
        label = summary.label(score) if score == curve.own else f"{summary.label(score)}, by {summary.label(curve.own)}"
        means = {rival.models[0]: rival.mean for rival in law.rankings[score] if rival.mean}
        for point in (each for each in law.points if each.models[0] in means):
            loss, share = means[point.models[0]], point.mixture.get(curve.own, 0)
            figures = {"loss": vega.rounded(loss), "excess": vega.rounded(loss - min(means.values()))}
            names = {"name": summary.group_name(point.models), "mixture": as_ratio(point.mixture)}
            rows.append({"series": one_line(label), "share": share, **names, **figures})
        advised.append({"series": one_line(label), "share": law.best.mixture.get(curve.own, 0)})
    x = vega.number("share", "the source's share of the tokens", zero=True) | {"axis": {"format": "%", "grid": False}}
    y = vega.number("excess", "bits per byte above its lowest", padding=8, nice=False)
    rule = {"type": "rule", "strokeDash": [4, 3], "strokeWidth": 1.4}
    layers = [
        vega.layer(rule, advised, x=x, **vega.series(rows, "series", shapes=False)),
        vega.layer(vega.dots(size=40), rows, readable=True, x=x, y=y, **vega.series(rows, "series")),
    ]
    spec = vega.layered(layers, {"mixture": "mixture", "series": "score", "loss": "bits per byte"})
    caption = "A point is one mixture's score, and a dashed line the share that the law advises."
    return Chart("mixture-shares", "Bits per byte on each text, by its source's share", caption, spec)


# Training


def curve_charts(summary: Summary) -> dict[str, list[Chart]]:
    """Return the charts of each group of models, since losses per token compare only with one tokenizer and text."""
    groups: dict[tuple[str, str], dict[str, Model]] = defaultdict(dict)
    # In the order of size, runs get the colours that they have in a law's charts.
    for name, model in sorted(summary.models.items(), key=lambda item: item[1].parameters or 0):
        if model.curve and model.curve.tokens:
            activity = METHODS[model.kind].title.lower() if model.is_fine_tune else "pretraining"
            groups[activity, model.tokenizer][name] = model
    charts = {}
    for (activity, tokenizer), models in groups.items():
        has_several = len({each for _, each in groups}) > 1
        prefix = file_name(activity, tokenizer) if has_several else file_name(activity)
        title = f"{activity}, tokenizer {summary.label(tokenizer)}" if has_several else activity
        charts[title] = _charts(summary, models, prefix, title)
    return charts


def _charts(summary: Summary, models: Mapping[str, Model], prefix: str, activity: str) -> list[Chart]:
    runs = {name: _run_label(summary, models, name) for name in models}
    notes = []
    if any(model.kind == "cooldown" for model in models.values()):
        notes.append("A cooldown leaves its run part-way, and lets the learning rate decay from there.")
    if len(names := set(runs.values())) == 1:
        notes.append(f'The run is "{min(names)}".')
    elif len(names) > vega.MOST_IN_LEGEND:
        notes.append(f"The {len(names)} runs are too many for a legend.")

    def chart(name: str, title: str, caption: str, curves: Mapping[str, Line], y: Spec, **more: bool) -> Chart:
        spec = _lines(models, runs, curves, y, **more)
        return Chart(f"{prefix}-{name}", f"{title} in {activity}", " ".join(filter(None, [caption, *notes])), spec)

    losses, rates = ({name: _line(models, name, key) for name in models} for key in ("loss", "lr"))
    loss_axis = vega.number("y", "training loss, nats a token (lower is better)", **_sound_range(models, losses))
    rate_axis = vega.number("y", "learning rate", zero=True, **_sound_range(models, rates, share=1))
    smoothing = "Each point is the mean loss of the training steps since the point before."
    charts = [
        chart("loss", "Training loss", smoothing, losses, loss_axis),
        chart("learning-rate", "Learning rate", "", rates, rate_axis),
    ]
    unit = "held-out loss" if all(model.is_fine_tune for model in models.values()) else "bits per byte"
    validation: dict[str, dict[str, Line]] = defaultdict(dict)
    for name, model in models.items():
        for source, points in (model.curve or Curve()).validation.items():
            validation[source][name] = [(tokens, score) for tokens, score in points if score is not None]
    for source, scores in list(validation.items())[:_MOST_SCORES]:
        title, y = f"{capitalised(unit)} on {summary.label(source)}", vega.number("y", f"{unit} (lower is better)")
        caption = "The same validation data is scored each time."
        charts.append(chart(file_name("validation", source), title, caption, scores, y, with_points=True))
        charts[-1].spec["usermeta"]["source"] = summary.label(source)
    return charts


def _run_label(summary: Summary, models: Mapping[str, Model], name: str) -> str:
    """Return what the legend calls a model. A cooldown goes by its trunk."""
    trunk = _trunk(models, name)
    return one_line(summary.label(trunk)) + (" (diverged)" if models[trunk].status == "diverged" else "")


def _trunk(models: Mapping[str, Model], name: str) -> str:
    model = models[name]
    return model.parent if model.kind == "cooldown" and model.parent and model.parent in models else name


def _line(models: Mapping[str, Model], name: str, key: str) -> Line:
    """Return a model's points. A cooldown's start on its trunk's curve, at the very token where it branches."""
    curve, fork, trunk = models[name].curve or Curve(), models[name].branch_tokens or 0, _trunk(models, name)
    points = curve.points(key)
    stride = -(-len(models) * len(points) // _MOST_POINTS) or 1
    points = points[::-1][::stride][::-1]  # From the end, so that the last point stays.
    of_trunk = _line(models, trunk, key) if trunk != name else []
    if not of_trunk:
        return points
    tokens, values = np.array(of_trunk).T
    return [(fork, float(f"{np.interp(fork, tokens, values):.5g}")), *points]


def _sound_range(models: Mapping[str, Model], curves: Mapping[str, Line], share: float = 0.96) -> Spec:
    """End the axis below the first steps and any run that blew up, which would squeeze all else into a corner."""
    sound = [curve for name, curve in curves.items() if curve and models[name].status != "diverged"]
    values = [value for curve in sound for _, value in curve]
    if len(set(values)) < 2:
        return {}
    top = np.quantile(values, share) if len(values) >= 60 else max(values)
    top = max(top, *(curve[-1][1] for curve in sound))
    return {"domainMax": float(top + 0.05 * (top - min(values)))}


def _lines(
    models: Mapping[str, Model], runs: Mapping[str, str], curves: Mapping[str, Line], y: Spec, with_points: bool = False
) -> Spec:
    rows = []
    for name, curve in curves.items():
        if not curve:
            continue
        tokens, values = zip(*curve, strict=True)
        part = "run" if _trunk(models, name) == name else "cooldown"
        rows.append({"name": name, "run": runs[name], "part": part, "x": tokens, "y": values})
    is_shown = f"!{_PICKED} || datum.run === {_PICKED}"
    fading: Spec = {"opacity": {"condition": {"test": is_shown, "value": 1}, "value": 0.12}}
    dash: Spec = {}
    if any(row["part"] == "cooldown" for row in rows):
        scale = {"domain": ["run", "cooldown"], "range": [[1, 0], [4, 3]]}
        legend = {"symbolStrokeColor": vega.INK, "columns": 2}
        dash["strokeDash"] = {"field": "part", "type": "nominal", "title": None, "scale": scale, "legend": legend}
    colour = vega.series(rows, "run", shapes=False)
    line = {"type": "line", "clip": True, "strokeWidth": 1 if len(rows) > 40 else 1.5}
    layers = [vega.layer(line, readable=True, detail={"field": "name"}, **colour, **dash, **fading)]
    if with_points:
        layers.append(vega.layer(vega.dots(size=20, clip=True), **colour, **fading))

    spec = vega.layered(
        layers,
        {"y": " ".join(y["title"]).split(" (")[0], "x": "tokens"},
        data={"values": rows},
        transform=[{"flatten": ["x", "y"]}],  # A row for each model keeps the page small.
        params=[{"name": _PICKED, "value": None}],
        encoding={"x": vega.number("x", "training tokens", zero=True, nice=False) | {"axis": vega.COUNTS}, "y": y},
    )
    spec["usermeta"]["runs"] = vega.distinct(rows, "run")
    return spec
