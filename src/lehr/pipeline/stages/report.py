"""Gather every stage's facts into the summary, the tables, the figures and the dashboard."""

from typing import Any

from lehr.disk import write_json, write_text
from lehr.params.results import Report
from lehr.pipeline.context import Context
from lehr.report.answers import closing_text, scaling_markdown
from lehr.report.charts import figure_files
from lehr.report.dashboard import page
from lehr.report.summarise import Stage, summarise
from lehr.report.summary_file import private_facts, write_summary
from lehr.report.tables import metrics, table_files


def run(context: Context) -> dict[str, Any]:
    """Write every file that dvc.yaml lists for the report, even if models diverged or were skipped."""
    out, report = context.out, Report.model_validate(context.settings["report"])
    stages = {name: Stage.of(result.folder, result.manifest) for name, result in context.artefacts.items()}
    summary = summarise(stages, dict(context.settings["models"]), report)
    write_summary(out / "summary.json", summary)
    write_json(out / "metrics.json", metrics(summary))
    write_text(out / "scaling.md", scaling_markdown(summary))
    write_text(out / "dashboard.html", page({"results": summary}))
    for name, text in table_files(summary).items():
        write_text(out / name, text)
    (out / "figures").mkdir(exist_ok=True)
    for name, contents in figure_files(summary).items():
        (out / "figures" / name).write_bytes(contents)
    places = "For a paper: results/figures/ and results/tables/\nDashboard: results/dashboard.html"
    return {"message": f"\n{closing_text(summary)}\n\n{places}", **private_facts(summary)}
