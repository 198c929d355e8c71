"""Commands that look at data."""

import typer

commands = typer.Typer()
