"""What the report is made of: answers, figures as people read them, and tables.

A table is defined once, and written for a terminal, for the dashboard, and as CSV and Markdown. latex.py
fits it to a page.
"""

import csv
import io
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from lehr.analysis.recipe import as_ratio
from lehr.analysis.scores import MEASURES, UNITS
from lehr.analysis.summary import BEST, HELD_OUT, UNTESTED, WEIGHTED, Summary

Record = dict[str, Any]
Mark = Literal["best", "tie"]

MARKS = "The best is in bold, and those that are not clearly behind it are underlined."
_MARKS_BY_VERDICT: dict[str | None, Mark] = {BEST: "best", "no clear difference": "tie", UNTESTED: "tie"}
_MARKDOWN_MARKS = {"best": "**{}**", "tie": "<ins>{}</ins>", None: "{}"}


@dataclass(frozen=True)
class Column:
    """A column for people. Without `write`, it is text, and is aligned to the left."""

    heading: str
    key: str
    """The value that the column sorts by. A record without it gets a dash."""
    write: Callable[[Record], str] | None = None
    verdict: str = ""
    """The key of a record's verdict on this figure, by which the best and its ties are marked."""
    is_optional: bool = False
    """Whether a printed table may go without it, to fit the page."""

    def optional(self) -> "Column":
        """Return this column as one that a printed table may go without."""
        return replace(self, is_optional=True)

    def mark(self, record: Record) -> Mark | None:
        """Return how one record's cell stands out."""
        return _MARKS_BY_VERDICT.get(record.get(self.verdict))

    def typeset(self, record: Record) -> str:
        """Return one record's cell with true minus signs, which a terminal may lack."""
        text = self.text(record)
        return re.sub(r"(?<!\w)-(?=\d)", "−", "–" if text == "-" else text) if self.write else text

    def text(self, record: Record) -> str:
        """Return one record's cell, on one line."""
        if self.write is None:
            return one_line(record.get(self.key) or "")
        return "-" if record.get(self.key) is None else self.write(record)

    @classmethod
    def texts(cls, *keys: str) -> list["Column"]:
        """Return columns of text that have their keys for headings."""
        return [cls(key, key) for key in keys]

    @classmethod
    def figure(cls, key: str, write: Callable[[Any], str], heading: str = "") -> "Column":
        """Return a column that shows one number of each record."""
        return cls(heading or key, key, lambda record: write(record[key]))

    @classmethod
    def score(cls, heading: str, key: str, sign: str = "") -> "Column":
        """Return a column of scores or, with the sign `+`, of differences, each in its record's `measure`."""
        return cls(heading, key, lambda record: written(record[key], record["measure"], sign))

    @classmethod
    def interval(cls, sign: str = "") -> "Column":
        """Return the column of records' intervals from `low` to `high`."""
        return cls("95% interval", "low", lambda each: written_range(each["low"], each["high"], each["measure"], sign))


@dataclass(frozen=True)
class Table:
    """Records with every figure in full, and the columns in which people see them."""

    columns: Sequence[Column]
    records: Sequence[Record]
    caption: str = ""
    grouped_by: str = ""
    """The key of a column whose value a printed table gives once, in a line above its rows."""

    def cells(self) -> list[list[str]]:
        """Return the headings, and then each record's cells."""
        headings = [one_line(column.heading) for column in self.columns]
        return [headings, *([column.text(record) for column in self.columns] for record in self.records)]

    def lines(self) -> list[str]:
        """Write the table with aligned columns, for a terminal."""
        rows = self.cells()
        widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
        formats = [f"{'>' if each.write else '<'}{width}" for each, width in zip(self.columns, widths, strict=True)]
        return ["  ".join(map(format, row, formats)).rstrip() for row in rows]

    def csv(self) -> str:
        """Write every value of the records, unrounded. Excel reads all but ASCII wrong without a byte-order mark."""
        keys = dict.fromkeys(key for record in self.records for key in record) or [each.key for each in self.columns]
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        for row in (keys, *([record.get(key) for key in keys] for record in self.records)):
            writer.writerow(_not_a_formula(value) if isinstance(value, str) else value for value in row)
        return text.getvalue() if text.getvalue().isascii() else f"\ufeff{text.getvalue()}"

    @property
    def full_caption(self) -> str:
        """Its caption where the best is marked, as it is everywhere but in a terminal."""
        has_marks = any(column.mark(record) for column in self.columns for record in self.records)
        return one_line(f"{self.caption} {MARKS if has_marks else ''}")

    def markdown(self) -> str:
        """Write the table in Markdown, with its caption below it."""
        headings = [escape_markdown(heading) for heading in self.cells()[0]]
        alignments = ["---:" if column.write else "---" for column in self.columns]
        body = [
            [_MARKDOWN_MARKS[each.mark(record)].format(escape_markdown(each.typeset(record))) for each in self.columns]
            for record in self.records
        ]
        table = "".join(f"| {' | '.join(row)} |\n" for row in (headings, alignments, *body))
        return f"{table}\n{escape_markdown(self.full_caption)}\n" if self.caption else table

    def for_page(self) -> dict[str, Any]:
        """Return what the dashboard's script needs to draw, sort and copy the table."""
        return {
            "columns": [{"heading": each.heading, "key": each.key, "left": not each.write} for each in self.columns],
            "cells": [[each.typeset(record) for each in self.columns] for record in self.records],
            "marks": [[each.mark(record) or 0 for each in self.columns] for record in self.records],
            "records": list(self.records),
            "caption": self.full_caption,
        }


@dataclass(frozen=True)
class Answer:
    """The answer to one of a study's questions."""

    kind: str
    """`experiments`, `mixture`, `sweep`, `scaling`, `tuning` or `best`."""
    headline: str
    lines: list[str] = field(default_factory=list)
    table: Table | None = None
    factor: str | None = None
    """What a sweep varies."""


def written(value: float, measure: str | None, sign: str = "") -> str:
    """Write a score or, with the sign `+`, a difference."""
    return f"{value:{sign}.1%}" if measure == "accuracy" else f"{value:{sign}.4f}"


def written_range(low: float | None, high: float | None, measure: str, sign: str = "", absent: str = "none") -> str:
    """Write the interval of a score or of a difference."""
    return absent if low is None or high is None else f"{written(low, measure, sign)} to {written(high, measure, sign)}"


def score_name(summary: Summary, score: str) -> str:
    """Return a score's label. Without one, a weighted mean goes by its weights."""
    if score == WEIGHTED and score not in summary.labels:
        return f"the {WEIGHTED} {as_ratio(summary.metric.parts())}"
    return summary.label(score)


def score_title(score: str | None, measure: str, with_direction: bool = True) -> str:
    """Name a score with its unit, or else the unit alone, and say which way is better."""
    what = {None: UNITS[measure], HELD_OUT: f"{HELD_OUT}, {UNITS[measure]}"}.get(score, f"{UNITS[measure]} on {score}")
    return f"{what} ({'higher' if MEASURES[measure] > 0 else 'lower'} is better)" if with_direction else what


def capitalised(text: str) -> str:
    """Return a text that can start a sentence. Unlike `str.capitalize`, it leaves the names in it alone."""
    return text[:1].upper() + text[1:]


def first_few(names: Sequence[str], most: int = 5) -> str:
    """List some names, and count those that would make the list long."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def one_line(text: str) -> str:
    """Return a text without line breaks or control characters."""
    printable = "".join(character if character.isprintable() else " " for character in text)
    return " ".join(printable.split())


def file_name(*parts: str) -> str:
    """Join parts into a name that suits any file system, and LaTeX, which stumbles over dots."""
    return "-".join(re.sub(r"[^A-Za-z0-9_]+", "-", part).strip("-") for part in parts)


def _not_a_formula(text: str) -> str:
    """Quote a cell that a spreadsheet would run as a formula."""
    return f"'{text}" if re.match(r"[\t\r]|\s*[=+\-@]", text) else text


def escape_markdown(text: str) -> str:
    """Return Markdown that shows a text as it is."""
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text)
