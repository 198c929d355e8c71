"""Commands that act on a project."""

from pathlib import Path
from typing import Annotated

import typer

from lehr.console import short
from lehr.pipeline.project import Project

commands = typer.Typer()


@commands.command()
def init(
    folder: Annotated[Path, typer.Argument(help="Where the project goes.")],
    preset: Annotated[str, typer.Option(help="The params.yaml to start from.")] = "default",
) -> None:
    """Make a project folder in which Snakemake and DVC both run."""
    from lehr.pipeline.scaffold import init_project

    init_project(folder, preset)
    print(f"Made {folder}. In it, edit params.yaml, then run `snakemake --cores all` or `dvc repro`.")


@commands.command()
def plan() -> None:
    """Check params.yaml, and list what is cached and what would run."""
    from lehr.pipeline.overview import show_plan

    show_plan(Project.here())


@commands.command()
def discard(stage: Annotated[str, typer.Argument(help="A model's name, or a stage as `lehr plan` lists it.")]) -> None:
    """Delete a stage's results and checkpoints, so that it runs again."""
    from lehr.pipeline import upkeep

    print(f"Discarded {upkeep.discard(Project.here(), stage)}.")


@commands.command()
def gc(
    unfinished: Annotated[bool, typer.Option("--unfinished", help="Also delete abandoned half-trained runs.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
) -> None:
    """Free the disk of results that params.yaml no longer leads to."""
    from lehr.pipeline.upkeep import collect_garbage

    gone, freed = collect_garbage(Project.here(), unfinished, dry_run)
    print(*gone, f"{'Would free' if dry_run else 'Freed'} {short(freed)} bytes.", sep="\n")
