"""Commands that use a model."""

import typer

commands = typer.Typer()
