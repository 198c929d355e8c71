"""What all charts share.

A user's text goes into a chart only as data or as a title. It is never a field's name or part of an expression.
"""

import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lehr.report.layout import one_line

Spec = dict[str, Any]

INK = "currentColor"
"""Black in a file, and the colour of the text on the page, which may be dark."""
# Okabe and Ito's colours, which colour-blind readers can tell apart. Their yellow is too pale, and grey stands in.
COLOURS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#888888"]
_MORE_COLOURS = ["#6f4fb8", "#8c564b", "#999933", "#d6246e", "#117777", "#b0a0e0", "#44cc88"]
MOST_IN_LEGEND = len(COLOURS) + len(_MORE_COLOURS)
WIDTH = 340
"""Of a whole figure, in pixels. At a column's 3.25 inches, its letters are then 8 points. A phone is about as wide."""
_LETTER = 6.5  # Pixels.
_LETTERS_A_LINE = 40
_LETTERS_IN_LEGEND = 32
COUNTS = {"format": ".3~s", "labelExpr": "replace(datum.label, 'G', 'B')", "grid": False}
"""An axis's labels for tokens or parameters, as in 2.5B."""
POWERS = {"format": ".0e", "labelExpr": "replace(datum.label, '+', '')"}
_SHAPES = ["circle", "square", "triangle-up", "diamond", "triangle-down", "cross"]
_CONFIG = {
    "font": "Liberation Sans, Helvetica, Arial, sans-serif",
    "background": None,
    "view": {"stroke": None},
    "mark": {"aria": False},  # The page reads points out itself, and a label on each of thousands would slow it down.
    "text": {"fontSize": 12},
    "axis": {
        "labelFontSize": 12,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "titlePadding": 8,
        "gridColor": "#e6e6e6",
        "labelOverlap": True,
        "labelSeparation": 8,
        "labelLimit": 0,
    },
}
_LEGEND = {
    "orient": "bottom",
    "labelFontSize": 12,
    "titleFontSize": 12,
    "titleFontWeight": "normal",
    "labelLimit": 0,
    "titleLimit": 0,
    "rowPadding": 4,
    "symbolOpacity": 1,
    "layout": {"bottom": {"direction": "vertical", "margin": 6}},
}


@dataclass(frozen=True)
class Chart:
    """A chart. Its title and caption stand outside the drawing, as they do in a paper."""

    name: str
    """Its file's name, without the extension."""
    title: str
    caption: str
    spec: Spec

    @property
    def full_caption(self) -> str:
        """Its title and its caption, as they stand below a printed figure."""
        return one_line(f"{self.title}. {self.caption}")


def layered(layers: Sequence[Spec], readout: dict[str, str], height: int = 230, **more: Any) -> Spec:
    """Return a whole chart. `readout` labels the fields that the page shows of a point, beside its `name`."""
    # The page finds the layers to read by their names, which have to differ.
    named = [layer | {"name": f"readable{index}"} if "name" in layer else layer for index, layer in enumerate(layers)]
    legends = [each["encoding"]["color"] for each in layers if each["encoding"].get("color", {}).get("legend")]
    longest = max((len(name) for legend in legends for name in legend["scale"]["domain"]), default=0)
    entry = 30 + _LETTER * min(max(longest, 3), _LETTERS_IN_LEGEND)  # The page fits columns to its own width.
    config = _CONFIG | {"legend": _LEGEND | {"columns": max(1, int((WIDTH - 60) / entry))}}
    frame = {"width": WIDTH, "height": height, "autosize": {"type": "fit-x", "contains": "padding"}, "config": config}
    return {**frame, "usermeta": {"readout": readout, "entry": entry}, "layer": named, **more}


def wrapped(text: str) -> list[str]:
    """Break a text into lines that fit a figure. Names from a sweep differ at their ends, so none is ever cut."""
    text = one_line(text)
    # A closing remark, such as `(lower is better)`, gets a line of its own.
    parts = re.split(r" (?=\([^()]*\)$)", text) if len(text) > _LETTERS_A_LINE else [text]
    return [line for part in parts for line in textwrap.wrap(part, _LETTERS_A_LINE)] or [""]


def layer(mark: Spec, rows: Sequence[dict[str, Any]] | None = None, readable: bool = False, **encoding: Any) -> Spec:
    """Return one layer. Without `rows`, it draws the chart's own. The pointer and the keys find a `readable` one."""
    spec: Spec = {"mark": mark, "encoding": encoding}
    if rows is not None:
        spec["data"] = {"values": list(rows)}
    if readable:
        spec["name"] = "readable"
    return spec


def number(field: str, title: str, **scale: Any) -> Spec:
    """Return a linear axis, which need not start at zero."""
    return {"field": field, "type": "quantitative", "title": wrapped(title), "scale": {"zero": False, **scale}}


def logarithmic(field: str, title: str, ticks: Sequence[float], labels: Spec) -> Spec:
    """Return a logarithmic axis. Vega's own ticks on one are at every digit, with labels wherever there is room."""
    axis = {"values": list(ticks), "grid": False, **labels}
    return number(field, title) | {"scale": {"type": "log", "nice": False, "padding": 20}, "axis": axis}


def round_ticks(values: Sequence[float]) -> list[float]:
    """Return a few round numbers for a logarithmic axis of some values."""
    lowest, highest = math.log10(min(values)), math.log10(max(values))
    digits = (1, 2, 5) if highest - lowest < 2 else (1, 3)
    return [digit * 10.0**power for power in range(math.floor(lowest), math.ceil(highest) + 1) for digit in digits]


def distinct(rows: Sequence[Spec], field: str) -> list[Any]:
    """Return the values of a field, in the order in which some rows first have them."""
    return list(dict.fromkeys(row[field] for row in rows))


def series(rows: Sequence[Spec], field: str, title: str | None = None, shapes: bool = True) -> Spec:
    """Return the channels that tell rows apart by a field. With shapes too, no meaning rests on colour alone."""
    names = distinct(rows, field)
    legend: Spec | None = None
    if 1 < len(names) <= MOST_IN_LEGEND:
        starts = range(0, max(map(len, names)), _LETTERS_IN_LEGEND)
        lines = ", ".join(f"substring(datum.label, {start}, {start + _LETTERS_IN_LEGEND})" for start in starts)
        legend = {"labelExpr": f"[{lines}]" if len(starts) > 1 else "datum.label"}
    channel = {"field": field, "type": "nominal", "title": title, "legend": legend}
    channels = {"color": channel | {"scale": {"domain": names, "range": COLOURS + _MORE_COLOURS}}}
    if shapes:
        channels["shape"] = channel | {"scale": {"domain": names, "range": _SHAPES}}
    return channels


def dots(**more: Any) -> Spec:
    """Return the mark of a measured score."""
    return {"type": "point", "filled": True, "size": 60, "opacity": 1, **more}


def rounded(value: float | None) -> float | None:
    """Keep six digits, since the page holds every number of every chart."""
    return None if value is None else float(f"{value:.6g}")
