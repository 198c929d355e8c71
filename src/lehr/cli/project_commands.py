"""Commands that act on a project."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from lehr.console import short
from lehr.pipeline.project import Project

commands = typer.Typer()

_PRESETS = (
    "default, own-text, knowledge, assistant, reward, ladder, gpt2, race, race-long, t4, hybrid, multilingual, "
    "ternary or long-sft"
)
_CHECK_PARTS = "paths, compiled, parallel, study, gpt2, llama, multilingual, hybrid, t4, ternary"
Measure = Annotated[bool, typer.Option("--measure", help="Measure this machine's speed again.")]


@commands.command()
def init(
    folder: Annotated[Path | None, typer.Argument(help="Where the project goes, or with --update, is.")] = None,
    preset: Annotated[str, typer.Option(help=f"The params.yaml to start from: {_PRESETS}.")] = "default",
    copy_rules: Annotated[
        bool, typer.Option("--copy-rules", help="Give the project its own copy of the Snakemake rules, to edit.")
    ] = False,
    update: Annotated[
        bool, typer.Option("--update", help="Bring a project's workflow files up to this release, keeping your edits.")
    ] = False,
    force: Annotated[
        bool, typer.Option("--force", help="With --update: replace edited rules and stages, and save yours in kept/.")
    ] = False,
) -> None:
    """Make a project folder in which Snakemake and DVC both run, or update the workflow files of one."""
    from lehr.commands.init import init_project, update_project

    if update:
        if preset != "default":
            raise typer.BadParameter("--update leaves params.yaml alone, so it takes no --preset.")
        print(*update_project(folder or Path(), copy_rules, force), sep="\n")
        return
    if force:
        raise typer.BadParameter("--force goes with --update. A new project overwrites nothing.")
    if folder is None:
        raise typer.BadParameter("name a folder for the project.")
    init_project(folder, preset, copy_rules)
    print(f"Made {folder}. Edit its params.yaml, check it with `lehr plan`, and run `snakemake --cores all`.")


@commands.command()
def plan(measure: Measure = False) -> None:
    """Check params.yaml, and list what is cached and what would run, with its time and memory."""
    from lehr.commands.show_plan import show_plan

    show_plan(Project.here(), measure)


@commands.command()
def size(
    run: Annotated[str, typer.Argument(help="A run, a phase, a cooldown or a fine-tune.")],
    time: Annotated[str, typer.Option(help="How long it may train, such as 90s, 10min or 2h.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print what would be written.")] = False,
    measure: Measure = False,
) -> None:
    """Write into params.yaml the length, and a run's shape and rates, that suit some time on this machine."""
    from lehr.commands import size

    print(size.size(Project.here(), run, time, dry_run, measure))


@commands.command()
def status() -> None:
    """Show each model's progress, latest scores and time left. Run it from another terminal."""
    from lehr.commands.status import status_text

    print(status_text(Project.here()))


@commands.command()
def smoke() -> None:
    """Run the whole job at a tiny size, to find its faults before you pay for it."""
    from lehr.commands import smoke

    smoke.smoke(Project.here())


@commands.command()
def schema(markdown: Annotated[bool, typer.Option("--markdown", help="Print it as a page.")] = False) -> None:
    """Print the JSON Schema of params.yaml."""
    from lehr.commands import settings_reference

    if markdown:
        print(settings_reference.markdown().rstrip())
    else:
        print(json.dumps(settings_reference.json_schema(), indent=1))


@commands.command()
def gpu_check(
    micro_batch: Annotated[int | None, typer.Option(min=1, help="Sequences a pass in the timings.")] = None,
    device: Annotated[
        str | None, typer.Option(help="cuda, cuda:N, mps or cpu. The default is an NVIDIA GPU, else Apple's.")
    ] = None,
    only: Annotated[str | None, typer.Option(help=f"The parts to run, with commas between: {_CHECK_PARTS}.")] = None,
    output: Annotated[Path, typer.Option(dir_okay=False, help="Where the figures go.")] = Path("gpu-check.json"),
    profile: Annotated[bool, typer.Option("--profile", help="Record each timing's costliest kernels.")] = False,
    no_compile: Annotated[bool, typer.Option("--no-compile", help="Leave torch.compile out.")] = False,
    minutes: Annotated[float, typer.Option(min=0.1, max=1440, help="The time that the parts share.")] = 7.5,
    small: Annotated[bool, typer.Option("--small", help="Shrink every model, to try the check itself.")] = False,
) -> None:
    """Check a GPU against the CPU, train a real model on it, and time the presets. It needs no project or network."""
    from lehr.commands.gpu_check.command import run
    from lehr.commands.gpu_check.processes import Options

    parts = () if only is None else tuple(part.strip() for part in only.split(","))
    options = Options(
        device=device,
        micro_batch=micro_batch,
        compile=not no_compile,
        profile=profile,
        small=small,
        only=parts,
        minutes=minutes,
    )
    for line in run(options, output):
        print(line, flush=True)


@commands.command()
def discard(stage: Annotated[str, typer.Argument(help="A model's name, or a stage as `lehr plan` lists it.")]) -> None:
    """Delete a stage's results and checkpoints, so that it runs again."""
    from lehr.commands import cleanup

    print(f"Discarded {cleanup.discard(Project.here(), stage)}.")


@commands.command()
def gc(
    unfinished: Annotated[bool, typer.Option("--unfinished", help="Also delete abandoned half-trained runs.")] = False,
    checkpoints: Annotated[
        bool, typer.Option("--checkpoints", help="Also delete what finished models keep in order to train on.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list what would go.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Delete trained models without asking.")] = False,
) -> None:
    """Free the disk of results that params.yaml no longer leads to. It asks before it deletes a trained model."""
    from lehr.commands.cleanup import collect_garbage, free_checkpoints

    def confirm(models: list[str]) -> bool:
        if yes:
            return True
        print("params.yaml no longer leads to these trained models:", *models, sep="\n  ")
        if sys.stdin.isatty() and not dry_run:
            return typer.confirm("Delete them?", default=False)
        print("They are kept. To delete them too, run `lehr gc --yes`.")
        return False

    deleted, freed_bytes = collect_garbage(Project.here(), unfinished, dry_run, confirm)
    spare, spare_bytes = free_checkpoints(Project.here(), dry_run or not checkpoints)
    if checkpoints:
        deleted, freed_bytes = deleted + spare, freed_bytes + spare_bytes
    verb = "Would free" if dry_run else "Freed"
    print(*deleted, f"{verb} {short(freed_bytes)} bytes.", sep="\n")
    if spare and not checkpoints:
        print(
            f"`lehr gc --checkpoints` would free {short(spare_bytes)} more. Any edit of a model then trains it again."
        )
    if spare and checkpoints and (Project.here().root / "dvc.lock").exists():
        print("DVC's cache has these files too. To free them, run `dvc repro --force` and `dvc gc --workspace`.")
