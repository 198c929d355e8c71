"""Commands that ask questions of results."""

import typer

commands = typer.Typer()
