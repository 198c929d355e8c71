"""Charts of training: the loss, the learning rate and the validation scores, by tokens."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from lehr.params.tuning import FINE_TUNES
from lehr.report.charts import vega
from lehr.report.charts.vega import Chart, Spec
from lehr.report.layout import file_name
from lehr.report.means import Summary

Models = Mapping[str, Any]
Curve = list[tuple[float, float]]

_ACTIVITIES = {"sft": "fine-tuning", "dpo": "preference tuning"}
_MOST_POINTS = 4000  # In one chart. With many models, each curve is thinned.
_MOST_LABELS = 4
_MOST_SOURCES = 12
_PICKED = "picked"  # The page sets this parameter to the run that its reader singles out.


def curve_charts(summary: Summary) -> dict[str, list[Chart]]:
    """Return the charts of each group of models, since losses per token compare only with one tokenizer and text."""
    groups: dict[tuple[str, str], dict[str, Any]] = {}
    # In the order of size, runs get the colours that they have in a law's charts.
    for name, model in sorted(summary["models"].items(), key=lambda item: item[1]["parameters"] or 0):
        if model["curve"] and model["curve"]["tokens"]:
            groups.setdefault((_ACTIVITIES.get(model["kind"], "pretraining"), model["tokenizer"]), {})[name] = model
    several_tokenizers = len({tokenizer for _, tokenizer in groups}) > 1
    charts = {}
    for (activity, tokenizer), models in groups.items():
        if several_tokenizers:
            charts[f"{activity}, tokenizer {tokenizer}"] = _charts(models, file_name(activity, tokenizer))
        else:
            charts[activity] = _charts(models, file_name(activity))
    return charts


def _charts(models: Models, prefix: str) -> list[Chart]:
    branches = ""
    if any(model["kind"] == "cooldown" for model in models.values()):
        branches = " A cooldown leaves its run part-way, and lets the learning rate decay from there."
    losses = {name: _curve(models, name, "loss") for name in models}
    rates = {name: _curve(models, name, "lr") for name in models}
    loss_axis = vega.number("y", "training loss, nats a token (lower is better)", **_sound_range(models, losses))
    rate_axis = vega.number("y", "learning rate", zero=True, **_sound_range(models, rates, share=1))
    smoothed = "Each point is the mean loss of the training steps since the point before."
    charts = [
        Chart(f"{prefix}-loss", "Training loss, smoothed", smoothed + branches, _lines(models, losses, loss_axis)),
        Chart(f"{prefix}-learning-rate", "Learning rate", "", _lines(models, rates, rate_axis)),
    ]
    is_tuning = all(model["kind"] in FINE_TUNES for model in models.values())
    unit = "held-out loss" if is_tuning else "bits per byte"
    sources = dict.fromkeys(source for model in models.values() for source in model["curve"]["validation"])
    for source in list(sources)[:_MOST_SOURCES]:
        scores = {name: _finite(model["curve"]["validation"].get(source, [])) for name, model in models.items()}
        spec = _lines(models, scores, vega.number("y", f"{unit} (lower is better)"), with_points=True)
        caption = "The same validation data is scored each time."
        charts.append(Chart(file_name(prefix, "validation", source), f"Validation on {source}", caption, spec))
    return charts


def _trunk(models: Models, name: str) -> str:
    model = models[name]
    return model["parent"] if model["kind"] == "cooldown" and model["parent"] in models else name


def _curve(models: Models, name: str, key: str) -> Curve:
    """Return a model's points. A cooldown's start on its trunk's curve, at the very token where it branches."""
    model = models[name]
    points = _finite(zip(model["curve"]["tokens"], model["curve"][key], strict=True))
    stride = -(-len(models) * len(points) // _MOST_POINTS) or 1
    points = points[::-1][::stride][::-1]  # From the end, so that the last point stays.
    trunk = _trunk(models, name)
    of_trunk = _curve(models, trunk, key) if trunk != name else []
    if not of_trunk:
        return points
    fork = model["branch_tokens"]
    tokens, values = np.array(of_trunk).T
    return [(fork, float(f"{np.interp(fork, tokens, values):.5g}")), *points]


def _finite(points: Any) -> Curve:
    return [(tokens, value) for tokens, value in points if value is not None]


def _sound_range(models: Models, curves: Mapping[str, Curve], share: float = 0.96) -> Spec:
    """End the axis below the first steps and any run that blew up, which would squeeze all else into a corner."""
    sound = [curve for name, curve in curves.items() if curve and models[name]["status"] != "diverged"]
    values = [value for curve in sound for _, value in curve]
    if len(set(values)) < 2:
        return {}
    top = np.quantile(values, share) if len(values) >= 60 else max(values)
    top = max(top, *(curve[-1][1] for curve in sound))
    return {"domainMax": float(top + 0.05 * (top - min(values)))}


def _lines(models: Models, curves: Mapping[str, Curve], y: Spec, with_points: bool = False) -> Spec:
    rows = []
    for name, curve in curves.items():
        if not curve:
            continue
        trunk = _trunk(models, name)
        run = f"{trunk} (diverged)" if models[trunk]["status"] == "diverged" else trunk
        tokens, values = zip(*curve, strict=True)
        part = "run" if trunk == name else "cooldown"
        rows.append({"name": name, "run": run, "part": part, "x": tokens, "y": values, "end": tokens[-1]})
    runs = list(dict.fromkeys(row["run"] for row in rows))
    is_shown = f"!{_PICKED} || datum.run === {_PICKED}"
    fading: Spec = {"opacity": {"condition": {"test": is_shown, "value": 1}, "value": 0.12}}
    dash: Spec = {}
    if any(row["part"] == "cooldown" for row in rows):
        scale = {"domain": ["run", "cooldown"], "range": [[1, 0], [4, 3]]}
        legend = {"symbolStrokeColor": vega.INK}
        dash["strokeDash"] = {"field": "part", "type": "nominal", "title": None, "scale": scale, "legend": legend}
    colour = vega.series("run", None, runs, shapes=False)
    line = {"type": "line", "clip": True, "strokeWidth": 1 if len(rows) > 40 else 1.5}
    layers = [vega.layer(line, readable=True, detail={"field": "name"}, **colour, **dash, **fading)]
    if with_points:
        layers.append(vega.layer(vega.dots(size=20, clip=True), **colour, **fading))
    # More labels than a few would cover each other, so then only the run that is singled out has them.
    is_labelled = is_shown if len(rows) <= _MOST_LABELS else f"datum.run === {_PICKED}"
    text = {"type": "text", "clip": True, "align": "right", "dy": -9, "color": vega.INK}
    labels = vega.layer(text, text={"condition": {"test": is_labelled, "field": "name"}, "value": ""})
    layers.append(labels | {"transform": [{"filter": "datum.x === datum.end"}]})

    spec = vega.layered(
        layers,
        {"y": y["title"].split(" (")[0], "x": "tokens"},
        height=280,
        data={"values": rows},
        transform=[{"flatten": ["x", "y"]}],  # A row for each model keeps the page small.
        params=[{"name": _PICKED, "value": None}],
        encoding={"x": vega.number("x", "training tokens", zero=True, nice=False) | {"axis": vega.COUNTS}, "y": y},
    )
    spec["usermeta"]["runs"] = runs
    return spec
