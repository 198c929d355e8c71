"""The points of a scaling law, from a table as people save it or from a summary.

Numbers are parsed here because pandas would misread them. Its `thousands` option drops the separator wherever it
stands, so `2,75` becomes 275 and the typing error `2.1.3` becomes 213, and a column could not show which decimal mark
it uses. Nor does pandas read `124M`, or a column that groups digits in two ways. The separators outside ASCII are
listed by their bytes, because dropping whatever does not decode would also drop a typographic minus sign.
"""

import re
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from lehr.analysis.checks import explained, flags_of, obstacle
from lehr.analysis.scaling_fit import MOST_POINTS, Fit, Point
from lehr.data.io.files import list_files
from lehr.data.io.records import Reader, Record, format_of
from lehr.errors import LehrError
from lehr.params.data import Reading
from lehr.report.laws import points_of
from lehr.report.summary import read_summary

_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
# A number whose decimal mark is a point. One with a decimal comma has its marks swapped first.
_NUMBER = re.compile(
    r"""
    \+?
    (?: [1-9]\d{0,2} (?:,\d{3})+        # 1,500,000
      | [1-9]\d? (?:,\d\d)+ ,\d{3}      # 15,00,000, as in India
      | \d*
    )
    (?: \.\d* )?
    (?: e[+-]?\d+ )?
    """,
    re.VERBOSE,
)
_SWAP_MARKS = str.maketrans(".,", ",.")
# What else may stand between groups of digits. A table without a byte-order mark is read as Latin-1.
_DIGIT_SEPARATORS = re.compile(
    r"""
      [\s_'’]
    | \xe2\x80[\xaf\x99\x89]  # UTF-8's narrow no-break space, apostrophe and thin space
    | \xc2\xa0                # UTF-8's no-break space
    | \x92                    # Windows-1252's apostrophe
    """,
    re.VERBOSE,
)


@dataclass
class Points:
    """The runs that `lehr fit` and `lehr predict` fit a law to. Those from a summary come with it and its law."""

    points: list[Point]
    size: str = "parameters"
    """What the sizes count."""
    notes: list[str] = field(default_factory=list)
    summary: dict[str, Any] | None = None
    law: dict[str, Any] | None = None

    def fit(self) -> Fit:
        """Fit the law, within the text that the runs were trained on if that is known."""
        return Fit(self.points, self.law.get("text_tokens") if self.law else None)


def read_points(path: Path, law: int | None = None, loss: str | None = None, size: str | None = None) -> Points:
    """Read the points of a table, or of one of a summary's laws. `loss` and `size` name other columns or scores."""
    if path.is_dir() or (path.suffix == ".json" and _is_summary(path)):
        return _from_summary(path, law or 1, loss, size)
    if not path.is_file():
        raise LehrError(f"{path} does not exist.")
    return _from_table(path, law or 1, loss, size or "parameters")


def _is_summary(path: Path) -> bool:
    if not path.is_file():
        raise LehrError(f"{path} does not exist. Run the pipeline first, or name a table of runs.")
    with path.open("rb") as file:
        return b'"format"' in file.read(200)


def _from_summary(path: Path, law_number: int, loss: str | None, size: str | None) -> Points:
    summary = read_summary(path)
    laws = summary.get("laws") or []
    if not 1 <= law_number <= len(laws):
        cause = f"It has {len(laws)}." if laws else "A law needs cooled models that were trained from scratch."
        raise LehrError(f"{path} has no law {law_number}. {cause}")
    law = laws[law_number - 1]

    if size is None:
        counted = law["parameters"]
    elif size == "parameters":
        counted = "all"
    elif size == "non_embedding_parameters":
        counted = "non_embedding"
    else:
        raise LehrError(f"--size: a summary has parameters and non_embedding_parameters, not '{size}'.")
    size_label = "parameters" if counted == "all" else "non-embedding parameters"

    models = {name: summary["models"][name] for name in law["models"]}
    if loss:
        models = {name: model | {"bpb": _text_score(name, model, loss)} for name, model in models.items()}
    notes = [f"Law {law_number} of {len(laws)}; the loss is bits per byte on {loss or law['metric']}.", *law["notes"]]
    return Points(points_of(models, law["models"], counted), size_label, notes, summary, law)


def _text_score(name: str, model: dict[str, Any], evaluation: str) -> float:
    bits_per_byte = model["evals"].get(evaluation, {}).get("bpb")
    if bits_per_byte is None:
        known = ", ".join(key for key, score in model["evals"].items() if "bpb" in score)
        raise LehrError(f"--loss: {name} has no text score '{evaluation}'. It has: {known}.")
    flag = obstacle(flags_of(model), [], [evaluation])
    if flag:
        raise LehrError(f"--loss: no law can be fitted to {evaluation}. {explained(name, flag)}")
    return bits_per_byte


def _from_table(path: Path, law_number: int, loss: str | None, size: str) -> Points:
    rows = _read_rows(path, size)
    is_scaling_csv = rows[0].has("law") and rows[0].has("bpb")  # The report's own table.
    loss = _loss_column(rows[0], loss, is_scaling_csv)
    column_names = [size, "tokens", loss]
    notes = []
    if is_scaling_csv:
        column_names.append("flops")
        rows_of_law = [row for row in rows if _is_of_law(row, law_number)]
        if len(rows_of_law) < len(rows):
            notes.append(f"Using the {len(rows_of_law)} of {len(rows)} rows whose `law` is {law_number}.")
        rows = rows_of_law

    # A loss is too small to have groups of digits, so a comma in one is a decimal mark.
    decimal_comma = any("," in str(row.get(loss)) for row in rows)
    columns = [_read_column(rows, name, decimal_comma) for name in column_names]
    points = [Point(*values) for values in zip(*columns, strict=True)]
    return Points(points, size.replace("_", " "), notes)


def _is_of_law(row: Record, number: int) -> bool:
    """A column with empty cells comes back from pandas or a spreadsheet as 1.0 or 1,00 for 1."""
    return re.fullmatch(rf"{number}([.,]0*)?", str(row.get("law", "")).strip()) is not None


def _read_rows(path: Path, size: str) -> list[Record]:
    files = list_files(str(path.resolve()), Path.cwd())
    # Numbers read the same in any encoding that extends ASCII, so a legacy one in a note does no harm.
    options = Reading(encoding="latin-1")
    if format_of(files[0], options) == "text":
        options = options.model_copy(update={"format": "csv"})
    records = Reader(options, wanted=[size, "tokens"]).all(files)
    rows = list(islice(records, 20 * MOST_POINTS))
    if not rows:
        raise LehrError(f"{path} has no rows. It needs the columns parameters, tokens and loss.")
    return rows


def _loss_column(row: Record, requested: str | None, is_scaling_csv: bool) -> str:
    if requested:
        name = requested
    elif is_scaling_csv or (row.has("bpb") and not row.has("loss")):
        name = "bpb"
    else:
        name = "loss"
    if not row.has(name) and row.has(f"evals.{name}"):
        return f"evals.{name}"
    return name


def _read_column(rows: list[Record], name: str, decimal_comma: bool) -> list[float]:
    """Read a column with the decimal mark that fits more of its cells.

    Where both fit, as for 124.000, `decimal_comma` decides.
    """
    cells = [_DIGIT_SEPARATORS.sub("", str(row.get(name))).lower() for row in rows]
    expected_reading = [_parse_number(cell, decimal_comma) for cell in cells]
    other_reading = [_parse_number(cell, not decimal_comma) for cell in cells]
    best_reading = min(expected_reading, other_reading, key=lambda reading: reading.count(None))

    values = []
    for row, value in zip(rows, best_reading, strict=True):
        if value is None:
            raise LehrError(f"{row.where}: {name} should be a number above 0, not {row.get(name)!r:.40}.")
        values.append(value)
    return values


def _parse_number(text: str, decimal_comma: bool) -> float | None:
    """Parse a positive number such as 1.5e9, 1.5b or 1,500,000. Anything else gives None."""
    if decimal_comma:
        text = text.translate(_SWAP_MARKS)
    factor = 1.0
    if text[-1:] in _SUFFIXES:
        factor = _SUFFIXES[text[-1]]
        text = text[:-1]
    if not _NUMBER.fullmatch(text):
        return None
    try:
        value = float(text.replace(",", "")) * factor
    except ValueError:  # The pattern also lets a text without any digit through.
        return None
    return value if 0 < value < 1e30 else None
