"""The `lehr` command line: arguments and printing only. The work is done in `lehr.commands` and below.

Read `project_commands` first (init, plan, smoke, gc and the like). `data_commands` look at data, `model_commands` use a
model, and `result_commands` ask questions of results. This file joins the four into one Typer app.

A command imports what it calls only when it runs, so that `lehr --help` does not wait for torch. A command's docstring
is its help text.
"""

from typing import Annotated

import typer

import lehr
from lehr.cli import data_commands, model_commands, project_commands, result_commands
from lehr.errors import exiting_on_errors

app = typer.Typer(
    help="From your text to a trained, fine-tuned, measured and exported language model.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for group in (project_commands, data_commands, model_commands, result_commands):
    app.add_typer(group.commands)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"lehr {lehr.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print lehr's version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


def main() -> None:
    """Run a command. An error that the user can fix comes without a traceback."""
    with exiting_on_errors():
        app()
