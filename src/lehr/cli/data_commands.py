"""Commands that look at data."""

import json
import os
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Annotated

import typer

from lehr.console import say
from lehr.errors import LehrError
from lehr.pipeline.project import Project

commands = typer.Typer()


@commands.command()
def peek(
    path: Annotated[str, typer.Argument(help="A file, a folder, a glob, a URL or synthetic://NAME.")],
    field: Annotated[list[str] | None, typer.Option(help="Show only this field. May be repeated.")] = None,
    limit: Annotated[int, typer.Option(min=1, help="How many records to show.")] = 5,
    encoding: Annotated[str, typer.Option(help="The encoding of files without a byte-order mark.")] = "utf-8",
    columns: Annotated[str, typer.Option(help="For a table with no header: its columns' names, as in q,a.")] = "",
    file_format: Annotated[str, typer.Option("--format", help="As a source's `format`, such as jsonl.")] = "auto",
) -> None:
    """Print the first records of some files as lehr reads them, one JSON object a line."""
    from pydantic import ValidationError

    from lehr.data.io.files import list_files
    from lehr.data.records import Reader
    from lehr.params.data import Reading
    from lehr.params.load import explain
    from lehr.params.synthetic import PAIRS, TEST, is_test, synthetic_name

    if entry := synthetic_name(path):
        file = Project.here().folder(f"synthetic/{entry}") / (TEST if is_test(path) else PAIRS)
        if not file.exists():
            raise LehrError(f"{path} is not written yet. Run `snakemake --cores all --until synthetic`.")
        path = os.path.relpath(file)
    names = [name.strip() for name in columns.split(",")] if columns else []
    try:
        options = Reading.model_validate({"encoding": encoding, "columns": names, "format": file_format})
    except ValidationError as error:
        key, message = explain(dict(error.errors()[0]))
        raise LehrError(f"--{key}: {message}") from None
    dropped: Counter[str] = Counter()
    reader = Reader(options, dropped, field or (), documents=True)
    for record in islice(reader.all(list_files(path, Path.cwd(), dropped=dropped)), limit):
        shown = {name: record.get(name) for name in field} if field else record.fields
        typer.echo(json.dumps(shown, ensure_ascii=False, default=str).encode())
    reasons = [f"{reason}: {count:,}" for reason, count in dropped.items() if count > 0]
    if reasons:
        say("\n  ".join([f"Left out so far: {', '.join(reasons)}.", *reader.left_out[:limit]]))


@commands.command()
def repin(
    containing: Annotated[str, typer.Argument(help="Only the entries of sources.lock whose names hold this.")] = "",
) -> None:
    """Pin remote files, tokenizers and models to what they are now. What uses a changed one will run again."""
    from lehr.params.load import load_params
    from lehr.pipeline.plan.build import plan
    from lehr.pipeline.store.sources_lock import Lock

    project = Project.here()
    lock = Lock(project)
    old_pins = lock.forget_remote(containing)
    plan(load_params(project.root / "params.yaml"), lock)
    if lock.unresolved:
        raise LehrError(f"sources.lock stays as it is. {' '.join(lock.unresolved.values())}")
    lock.save()
    for name, old_pin in old_pins.items():
        if name not in lock.new:
            print(f"{name}: no longer used")
        elif lock.new[name] == old_pin:
            print(f"{name}: same")
        else:
            print(f"{name}: changed")
    if not old_pins:
        print("sources.lock has no such remote entry.")
