"""Gather every stage's facts into the summary, the tables, the figures and the dashboard."""

from typing import Any

from lehr.disk import digest, write_json, write_text
from lehr.params.results import Report
from lehr.pipeline.context import Context
from lehr.report import tables
from lehr.report.charts.figure_files import figure_files
from lehr.report.closing import closing_text
from lehr.report.dashboard import page
from lehr.report.paper_tables import table_files
from lehr.report.summary import read_summary, summarise, write_summary


def run(context: Context) -> dict[str, Any]:
    """Write every file that dvc.yaml lists for the report, even if models diverged or were skipped."""
    out, report = context.out, Report.model_validate(context.settings["report"])
    summary = summarise(context.artefacts, dict(context.settings["models"]), report)
    write_summary(out / "summary.json", summary)
    write_json(out / "metrics.json", tables.metrics(summary))
    write_text(out / "scaling.csv", tables.scaling_csv(summary))
    write_text(out / "scaling.md", tables.scaling_markdown(summary))
    write_text(out / "scaling.tex", tables.scaling_latex(summary))
    write_text(out / "curves.csv", tables.curves_csv(summary))
    write_text(out / "dashboard.html", page({"results": summary}))
    for name, text in table_files(summary).items():
        write_text(out / "tables" / name, text)
    (out / "figures").mkdir(exist_ok=True)
    for name, contents in figure_files(summary).items():
        (out / "figures" / name).write_bytes(contents)
    places = "For a paper: results/figures/ and results/tables/\nDashboard: results/dashboard.html"
    # The manifest stays out of git, so it can keep the user's text for `lehr dashboard`.
    private = {"private": summary["private"], "summary": digest(read_summary(out))}
    return {"message": f"\n{closing_text(summary)}\n\n{places}", **private}
