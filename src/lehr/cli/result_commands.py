"""Commands that ask questions of results."""

from pathlib import Path
from typing import Annotated

import typer

from lehr.errors import LehrError
from lehr.pipeline.project import Project

commands = typer.Typer()

SUMMARY = Path("results/summary.json")
_POINTS = "A table with the columns parameters (or N), tokens (or D) and loss, or a summary.json."
_STUDIES = "What to show or compare: summary files, project folders, git revisions, DVC experiments, or `workspace`."
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Law = Annotated[int | None, typer.Option(min=1, help="Which of a project's scaling laws. The default is the first.")]
Loss = Annotated[str | None, typer.Option(help="Another column, or another of a project's text scores, to fit.")]
Size = Annotated[str | None, typer.Option(help="Another column for the size, such as non_embedding_parameters.")]
Tokens = Annotated[str | None, typer.Option(help="Another column of a table for the training tokens.")]


@commands.command()
def fit(
    table: Annotated[Path, typer.Argument(help=_POINTS)] = SUMMARY,
    as_json: Json = False,
    law: Law = None,
    loss: Loss = None,
    size: Size = None,
    tokens: Tokens = None,
) -> None:
    """Fit the scaling law L = E + A / N^alpha + B / D^beta, and say how far to trust it."""
    from lehr.commands.predict import Predictor
    from lehr.report.points import read_points

    print(Predictor(read_points(table, law, loss, size, tokens)).describe(as_json))


@commands.command()
def predict(
    runs: Annotated[list[str] | None, typer.Argument(help="Runs in params.yaml, or PARAMETERS:TOKENS.")] = None,
    compute: Annotated[list[str] | None, typer.Option(help="FLOPs, or a multiple of the largest run: 10x.")] = None,
    table: Annotated[Path, typer.Option("--from", help=_POINTS)] = SUMMARY,
    as_json: Json = False,
    law: Law = None,
    loss: Loss = None,
    size: Size = None,
    tokens: Tokens = None,
    add: Annotated[bool, typer.Option("--add", help="Write the advised run into params.yaml.")] = False,
    name: Annotated[str | None, typer.Option(help="That run's name. The default is made of its shape.")] = None,
) -> None:
    """Predict a planned run's score, or say what to train next: the best mixture, or the best use of more compute."""
    from lehr.commands.predict import Predictor, add_mixture_runs, mixture_advice
    from lehr.report.points import is_summary, read_points
    from lehr.report.summary_file import load_summary

    if (add or name) and (runs or as_json or not add):
        raise LehrError("--add writes the run for a --compute budget. It takes --name, but neither runs nor --json.")
    is_about_scale = runs or law or loss or size or tokens or (compute and not add)
    summary = load_summary(table) if is_summary(table) and not is_about_scale else None
    if summary and (of_mixtures := summary.mixture_law):
        if add:
            print(add_mixture_runs(Project.here(), summary, of_mixtures, compute or [], name))
        else:
            print(mixture_advice(summary, of_mixtures, as_json))
        return
    predictor = Predictor(read_points(table, law, loss, size, tokens))
    if add:
        print(predictor.add_runs(Project.here(), compute or [], name))
    else:
        print(predictor.predict(Project.here(), runs or [], compute or [], as_json))


@commands.command()
def sweep(
    axes: Annotated[list[str] | None, typer.Argument(help="KEY=A,B such as seed=0,1 or size=2x64,4x128.")] = None,
    mixtures: Annotated[int | None, typer.Option(help="How many mixtures of the sources to try, for a law.")] = None,
    budgets: Annotated[str, typer.Option(help="Token budgets for a scaling ladder, such as 1M,2M,4M,8M.")] = "",
    origin: Annotated[str | None, typer.Option("--from", help="A run whose settings the grid starts from.")] = None,
    name: Annotated[str, typer.Option(help="The start of each run's name.")] = "",
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print what would be added.")] = False,
) -> None:
    """Add a grid of runs to params.yaml, keeping its comments."""
    from lehr.commands import sweep

    print(sweep.sweep(Project.here(), axes or [], origin, name, budgets, dry_run, mixtures))


@commands.command()
def dashboard(
    summaries: Annotated[list[Path] | None, typer.Argument(help=_STUDIES)] = None,
    out: Annotated[Path, typer.Option("--out", "-o", help="The page to write.")] = Path("dashboard.html"),
) -> None:
    """Draw the dashboard from summaries alone or, while this project trains, from how far it has come."""
    from lehr.commands.status import summary_so_far
    from lehr.report.dashboard import read_named, write_page

    so_far = None if summaries else summary_so_far(Project.here())
    write_page({"so far": so_far} if so_far else read_named(summaries or [SUMMARY]), out)
    print(f"Wrote {out}")
