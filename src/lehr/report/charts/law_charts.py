"""A scaling law's charts: its prediction of the largest size, and the scores by compute."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lehr.analysis.scaling_law import NAMES, Law
from lehr.console import short
from lehr.report.charts import vega
from lehr.report.charts.vega import Chart, Spec
from lehr.report.laws import SIZE_KEYS
from lehr.report.means import Summary, score_title

Row = dict[str, Any]

_READOUT = {"loss": "bits per byte", "interval": "95% interval", "size": "parameters", "tokens": "tokens"}


def law_charts(summary: Summary, number: int) -> list[Chart]:
    """Return the charts of one of a summary's laws, counted from 1."""
    law = summary["laws"][number - 1]
    runs = _runs(summary, law)
    suffix = "" if number == 1 else f"-{number}"
    charts = [_by_compute(law, runs, f"scaling{suffix}")]
    if law["fit"]["holdout"]:
        charts.insert(0, _prediction(law, runs, f"prediction{suffix}"))
    return charts


def _runs(summary: Summary, law: Mapping[str, Any]) -> list[Row]:
    rows = []
    for name in law["models"]:
        model = summary["models"][name]
        parameters = model[SIZE_KEYS[law["parameters"]]]
        figures = {"tokens": model["tokens"], "flops": float(model["flops"]), "loss": vega.rounded(model["bpb"])}
        rows.append({"name": name, "size": short(parameters), "parameters": parameters, **figures})
    return sorted(rows, key=lambda row: (row["parameters"], row["tokens"]))


def _sizes(law: Mapping[str, Any], runs: list[Row], shapes: bool = True) -> Spec:
    title = "parameters" if law["parameters"] == "all" else "non-embedding parameters"
    return vega.series("size", title, list(dict.fromkeys(run["size"] for run in runs)), shapes)


def _score_axis(law: Mapping[str, Any]) -> Spec:
    return vega.number("loss", score_title(law["metric"], "bpb"), padding=16, nice=False)


def _prediction(law: Mapping[str, Any], runs: list[Row], name: str) -> Chart:
    holdout = law["fit"]["holdout"]
    size = short(holdout["parameters"])
    predicted = [
        {"name": "predicted", "size": size, "tokens": point["tokens"], "loss": vega.rounded(point["predicted"])}
        for point in holdout["points"]
    ]
    ticks = vega.round_ticks([run["tokens"] for run in runs])
    axes = {"x": vega.logarithmic("tokens", "training tokens", ticks, vega.COUNTS), "y": _score_axis(law)}
    ring = {"type": "point", "size": 220, "color": vega.INK, "strokeWidth": 1.3, "opacity": 1}
    label = {"type": "text", "text": f"{size}, predicted", "align": "right", "dx": -18, "dy": 8, "color": vega.INK}
    layers = [
        vega.layer({"type": "line", "strokeWidth": 1.2}, runs, **_sizes(law, runs, shapes=False)),
        vega.layer(vega.dots(), runs, readable=True, **_sizes(law, runs)),
        vega.layer(ring, predicted, readable=True),
        vega.layer(label, predicted[-1:]),
    ]
    caption = f"Each ring is where a law that was fitted to the smaller sizes expects the size of {size} to score."
    return Chart(
        name, "The largest size, left out and predicted", caption, vega.layered(layers, _READOUT, encoding=axes)
    )


def _by_compute(law: Mapping[str, Any], runs: list[Row], name: str) -> Chart:
    lines, caption, ahead = runs, "Lines only join the runs of one size.", []
    if law["fit"]["verdict"] == "pinned":
        lines = _fitted_curves(law, runs)
        ahead = _best_for_the_compute(law, runs)
        caption = (
            "Solid lines are the law for each size. The dashed line is its best score for the compute, "
            "with the 95% interval shaded, and ends at ten times the largest run."
        )
    layers = [
        *ahead,
        vega.layer({"type": "line", "strokeWidth": 1.2}, lines, **_sizes(law, runs, shapes=False)),
        vega.layer(vega.dots(), runs, readable=True, **_sizes(law, runs)),
    ]
    ticks = vega.round_ticks([times * run["flops"] for run in runs for times in (1, 10)])
    axes = {"x": vega.logarithmic("flops", "training FLOPs", ticks, vega.POWERS), "y": _score_axis(law)}
    return Chart(name, "Score by training compute", caption, vega.layered(layers, _READOUT, encoding=axes))


def _fitted_curves(law: Mapping[str, Any], runs: list[Row]) -> list[Row]:
    """Return the law's curve for each size, from its shortest run to twice its longest."""
    fitted = Law(**{key: law["fit"][key] for key in NAMES})
    rows = []
    for size in dict.fromkeys(run["size"] for run in runs):
        of_size = [run for run in runs if run["size"] == size]
        first, last = of_size[0], of_size[-1]
        for tokens in np.geomspace(first["tokens"], 2 * last["tokens"], 12):
            flops = vega.rounded(tokens * first["flops"] / first["tokens"])
            rows.append({"size": size, "flops": flops, "loss": vega.rounded(fitted.loss(first["parameters"], tokens))})
    return rows


def _best_for_the_compute(law: Mapping[str, Any], runs: list[Row]) -> list[Spec]:
    """Return the layers of the law's frontier. It starts where it comes below the worst run, so no axis cuts it off."""
    worst = max(run["loss"] for run in runs)
    rows = [
        {
            "name": f"the best for {optimum['times']:.2g} times the largest run",
            "flops": optimum["flops"],
            "loss": vega.rounded(optimum["loss"]["value"]),
            "low": vega.rounded(optimum["loss"]["low"]),
            "high": vega.rounded(optimum["loss"]["high"]),
            "interval": f"{optimum['loss']['low']:.3f} to {optimum['loss']['high']:.3f}",
            "size": short(optimum["parameters"]["value"]),
            "tokens": round(optimum["tokens"]["value"]),
        }
        for optimum in law["frontier"]
        if optimum["times"] < 10.1 and optimum["loss"]["value"] <= worst
    ]
    band: Spec = {"y": _score_axis(law) | {"field": "low"}, "y2": {"field": "high"}}
    return [
        vega.layer({"type": "area", "color": vega.INK, "opacity": 0.12}, rows, **band),
        vega.layer({"type": "line", "color": vega.INK, "strokeDash": [5, 4], "strokeWidth": 1.4}, rows, readable=True),
    ]
