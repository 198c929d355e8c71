"""The points of a scaling law, from a table as people save it or from a summary.

Numbers are parsed here, since pandas drops a `thousands` separator wherever it stands, and so reads `2,75` as 275.
"""

import re
from collections.abc import Sequence
from itertools import compress, islice, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lehr.analysis.checks import obstacle
from lehr.analysis.intervals import Array
from lehr.analysis.ladder import Point
from lehr.analysis.laws import points_of
from lehr.analysis.scaling_fit import MOST_POINTS
from lehr.analysis.summary import Model, ScalingLaw, Summary
from lehr.data.io.files import list_files
from lehr.data.io.formats import format_of
from lehr.data.records import Reader, Record
from lehr.errors import LehrError, nearest
from lehr.params.data import Reading
from lehr.report.scaling import SIZE_NAMES
from lehr.report.summary_file import load_summary

# The usual names of each column, in the order in which they are looked for.
_SIZE_NAMES = ("parameters", "params", "N")
_TOKENS_NAMES = ("tokens", "D")
_LOSS_NAMES = ("loss", "bpb", "L")
# How spreadsheets label a row that sums up others.
_AGGREGATE = re.compile(r"((grand |sub-?)?totals?|sum|mean|average|avg|median|min|max):?", re.IGNORECASE)
_WIDEST_GAP = 2.5  # The ratio between neighbouring losses, beyond which they are not of the same kind.
_SUFFIXES = {"k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12}
# A number whose decimal mark is a point. Its digits may be grouped as in 1,500,000 or, as in India, 15,00,000.
_NUMBER = re.compile(
    r"\+?(?=\.?\d)(?P<digits>([1-9]\d{0,2}(,\d\d)*(,\d{3})+|\d*)(\.\d*)?(e[+-]?\d+)?)(?P<suffix>[kmbgt]?)"
)
# What else may stand between groups of digits. A table without a byte-order mark is read as Latin-1, so this has the
# bytes of UTF-8's narrow, thin and no-break spaces and its apostrophe, and of Windows-1252's apostrophe.
_DIGIT_SEPARATORS = re.compile(r"\xe2\x80[\xaf\x89\x99]|\xc2\xa0|[\s_'’\x92]")


class Points(NamedTuple):
    """The runs that `lehr fit` and `lehr predict` fit a law to. Those from a summary come with it and its law."""

    points: list[Point]
    size: str
    """What the sizes count."""
    notes: list[str]
    summary: Summary | None = None
    law: ScalingLaw | None = None


def read_points(
    path: Path, law: int | None = None, loss: str | None = None, size: str | None = None, tokens: str | None = None
) -> Points:
    """Read the points of a table, or of one of a summary's laws. The last three name other columns or scores."""
    if not path.exists():
        raise LehrError(f"{path} does not exist. Run the pipeline first, or name a table of runs.")
    if is_summary(path):
        return _from_summary(path, law or 1, loss, size)
    return _from_table(path, law or 1, loss, size, tokens)


def is_summary(path: Path) -> bool:
    """Whether a path is that of a summary or of its folder, and not of a table."""
    return path.is_dir() or (path.suffix == ".json" and path.is_file() and b'"format"' in path.read_bytes()[:200])


def _from_summary(path: Path, law_number: int, loss: str | None, size: str | None) -> Points:
    summary = load_summary(path)
    laws = summary.laws
    if law_number > len(laws):
        cause = f"It has {len(laws)}." if laws else "A law needs cooled models that were trained from scratch."
        raise LehrError(f"{path} has no law {law_number}. {cause}")
    law = laws[law_number - 1]
    counted = {None: law.parameters, "parameters": "all", "non_embedding_parameters": "non_embedding"}
    if size not in counted:
        raise LehrError(f"--size: a summary has parameters and non_embedding_parameters, not '{size}'.")
    law.parameters = counted[size]
    if loss:
        for name in law.models:
            _require_text_score(name, summary.models[name], loss)
    notes = [f"Law {law_number} of {len(laws)}; the loss is bits per byte on {loss or law.metric}.", *law.notes]
    return Points(points_of(law, summary.models, loss), SIZE_NAMES[law.parameters], notes, summary, law)


def _require_text_score(name: str, model: Model, score: str) -> None:
    texts = [key for key, figures in model.evals.items() if figures.get("bpb") is not None]
    if score not in texts:
        raise LehrError(f"--loss: {name} has no text score '{score}'. {nearest(score, texts)}")
    if flag := obstacle(model.flags, [], [score]):
        raise LehrError(f"--loss: no law can be fitted to {score}. {flag.explained(name)}")


def _from_table(path: Path, law_number: int, loss: str | None, size: str | None, tokens: str | None) -> Points:
    size_names = [size] if size else _SIZE_NAMES
    tokens_names = [tokens] if tokens else _TOKENS_NAMES
    rows = _read_rows(path, [*size_names, *tokens_names])
    size = _column(rows[0], size_names, "--size")
    tokens = _column(rows[0], tokens_names, "--tokens")
    loss = _column(rows[0], [loss, f"evals.{loss}"] if loss else _LOSS_NAMES, "--loss")

    amounts = [size, tokens]
    if rows[0].has("law") and rows[0].has("bpb"):  # The report's own table.
        amounts.append("flops")
        # A column with empty cells comes back from pandas or a spreadsheet as 1.0 or 1,00 for 1.
        runs = [row for row in rows if _parse_number(_cell(row, "law").replace(",", "."), False) == law_number]
        notes = [f"Using the {len(runs)} of {len(rows)} rows whose `law` is {law_number}."] if runs != rows else []
    else:
        runs = [row for row in rows if not _is_aggregate(row)]
        notes = [f"{row.where} sums up other rows, and is left out." for row in rows if _is_aggregate(row)]

    # A loss is too small to have groups of digits, so a comma in one is a decimal mark.
    has_comma = ["," in _cell(row, loss) for row in runs]
    losses = [_number(row, loss, comma) for row, comma in zip(runs, has_comma, strict=True)]
    decimal_comma = sum(has_comma) > len(runs) / 2
    sizes, lengths, *flops = (_read_column(runs, name, decimal_comma) for name in amounts)
    _require_runs(runs, np.array([sizes, lengths, losses]))
    points = [Point(*values) for values in zip(sizes, lengths, losses, *flops, strict=True)]
    return Points(points, "parameters" if size in _SIZE_NAMES else size.replace("_", " "), notes)


def _column(row: Record, names: Sequence[str], option: str) -> str:
    """Return the first of some names that a table has as a column."""
    for name in names:
        if row.has(name):
            return name
    columns = ", ".join(f"{name!r:.40}" for name in list(row.fields)[:30])
    raise LehrError(f"{row.where} has no column '{names[0]}'. Name one of these with {option}: {columns}.")


def _is_aggregate(row: Record) -> bool:
    return any(_AGGREGATE.fullmatch(str(cell).strip()) for cell in list(row.fields.values())[:1])


def _require_runs(rows: list[Record], columns: Array) -> None:
    """Refuse a row that is no run like the others: a total or a mean under any label, or a slip of the decimal mark."""
    losses = columns[-1]
    for count_below, (lower, higher) in enumerate(pairwise(losses.argsort()), 1):
        if losses[higher] > _WIDEST_GAP * losses[lower]:
            odd, usual = (lower, higher) if count_below < len(rows) / 2 else (higher, lower)
            raise LehrError(
                f"{rows[odd].where}: a loss of {losses[odd]:g} is far from the others, of which the nearest is "
                f"{losses[usual]:g}. Correct this row, or delete it if it is a total or a run that diverged."
            )
    if len(rows) > 3:
        of_others = columns.sum(1, keepdims=True) - columns
        is_total, is_mean = (np.isclose(columns, of_others / count, rtol=0.002) for count in (1, len(rows) - 1))
        for row in compress(rows, (is_total | is_mean).all(0)):
            raise LehrError(f"{row.where} is the total or the mean of the other rows, and no run. Delete it.")


def _read_rows(path: Path, wanted: Sequence[str]) -> list[Record]:
    files = list_files(str(path.resolve()), Path.cwd())
    # Numbers read the same in any encoding that extends ASCII, so a legacy one in a note does no harm.
    options = Reading(encoding="latin-1")
    if format_of(files[0], options) == "text":
        options = options.model_copy(update={"format": "csv"})
    records = Reader(options, wanted=wanted).all(files)
    rows = list(islice(records, 20 * MOST_POINTS))
    if not rows:
        raise LehrError(f"{path} has no rows. It needs the columns parameters, tokens and loss.")
    return rows


def _read_column(rows: list[Record], name: str, decimal_comma: bool) -> list[float]:
    """Read a column with the loss column's decimal mark, unless its own cells speak for the other one.

    One cell that fits only the other mark is a slip, where that mark would change many such as 1.250.
    """
    cells = [_cell(row, name) for row in rows]
    readings = [(_parse_number(cell, decimal_comma), _parse_number(cell, not decimal_comma)) for cell in cells]
    mended = sum(expected is None and other is not None for expected, other in readings)
    changed = sum(expected is not None and other != expected for expected, other in readings)
    if mended and mended >= changed:
        decimal_comma = not decimal_comma
    return [_number(row, name, decimal_comma) for row in rows]


def _cell(row: Record, name: str) -> str:
    return _DIGIT_SEPARATORS.sub("", str(row.get(name, ""))).lower()


def _number(row: Record, name: str, decimal_comma: bool) -> float:
    value = _parse_number(_cell(row, name), decimal_comma)
    if value is None:
        raise LehrError(f"{row.where}: {name} should be a number above 0, not {row.get(name)!r:.40}.")
    return value


def _parse_number(text: str, decimal_comma: bool) -> float | None:
    """Parse a positive number such as 1.5e9, 1.5b or 1,500,000. Anything else gives None."""
    found = _NUMBER.fullmatch(text.translate(str.maketrans(".,", ",.")) if decimal_comma else text)
    value = float(found["digits"].replace(",", "")) * _SUFFIXES.get(found["suffix"], 1) if found else 0
    return value if 0 < value < 1e30 else None
