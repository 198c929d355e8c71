"""Settings of evaluations and of the report."""

from typing import Literal

from lehr.params.base import Settings


class Eval(Settings):
    """An entry of `evals`."""

    task: Literal["text"] = "text"
    """What to measure."""
    path: str
    """The file to measure on."""
    field: str = "text"
    """The field or column that holds a record's text."""


class Report(Settings):
    """The `report` block."""

    prompts: list[str] = ["The"]
    """What each model's samples start from."""
