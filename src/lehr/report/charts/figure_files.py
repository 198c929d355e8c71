"""A summary's charts as SVG and PDF files, for results/figures/."""

import vl_convert

from lehr.report.charts.curve_charts import curve_charts
from lehr.report.charts.law_charts import law_charts
from lehr.report.charts.score_charts import fine_tune_charts, sweep_charts
from lehr.report.charts.vega import Chart
from lehr.report.layout import escape_markdown, one_line
from lehr.report.means import Summary


def figure_files(summary: Summary) -> dict[str, bytes]:
    """Return each chart in both formats, and a list of their captions, by the files' names."""
    files = {}
    captions = ["# Figures\n"]
    for chart in all_charts(summary):
        # No chart names a URL. The empty list makes sure that nothing would be fetched.
        svg = vl_convert.vegalite_to_svg(chart.spec | {"background": "white"}, allowed_base_urls=[])
        files[f"{chart.name}.svg"] = svg.encode()
        files[f"{chart.name}.pdf"] = vl_convert.svg_to_pdf(svg)
        captions.append(f"- `{chart.name}`: {escape_markdown(one_line(f'{chart.title}. {chart.caption}'))}")
    return files | {"captions.md": "\n".join([*captions, ""]).encode()}


def all_charts(summary: Summary) -> list[Chart]:
    """Return the charts that the dashboard shows of one summary."""
    charts = [chart for sweep in summary["sweeps"] for chart in sweep_charts(summary, sweep).values()]
    for number, law in enumerate(summary["laws"], 1):
        if law["fit"]["verdict"] != "undetermined":
            charts += law_charts(summary, number)
    charts += fine_tune_charts(summary)
    return charts + [chart for group in curve_charts(summary).values() for chart in group]
