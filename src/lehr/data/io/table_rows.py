"""Tables: CSV and TSV as spreadsheets save them, and Parquet and Arrow.

The csv module parses every row. lehr picks only the delimiter and the header row, by the names of the fields that are
asked for. Sniffers lack those names: csv.Sniffer gives up at a title, and DuckDB's splits prose at its semicolons and
silently skips every row above one that has a cell too many.
"""

import csv
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from statistics import median_high, multimode
from typing import Any, BinaryIO, NamedTuple, TextIO

from lehr.data.io.files import File
from lehr.data.io.text_stream import COMPRESSED, LFS_POINTER, MAX_RECORD, BadRow, bounded_lines, take, unpacked
from lehr.errors import LehrError

_SAMPLE_ROWS = 50
_SAMPLE_CHARACTERS = 1 << 18
# Excel heeds a first line such as `sep=;`. A program that takes it for a row pads it with delimiters.
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?[\s,;]*', re.IGNORECASE)
_CODE_FENCE = re.compile(r"```\w*\s*")
_BATCH_BYTES = 4 << 20
_MAX_BATCH_ROWS = 1024


class _Layout(NamedTuple):
    """One way to read a table."""

    options: dict[str, Any]
    """For `csv.reader`."""
    header_index: int
    """The number of rows above the header."""
    fit: tuple[bool, float]
    """Whether the header names a wanted field, and the share of the rows that are as wide as it."""


def spelling(name: str) -> str:
    """Return what is left of a field's name without case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\ufeff\u200b-]+", "", name).casefold()


def csv_rows(
    text: TextIO, file: File, delimiters: str, wanted: Sequence[str], dropped: Counter[str], columns: Sequence[str]
) -> Iterator[tuple[int, Any]]:
    """Yield each row's line, with its cells by column, None if it is blank, or a BadRow.

    `delimiters` are the characters to try. Of two that fit equally well, the earlier wins. With `columns`, the
    table has no header, and every row is data.
    """
    csv.field_size_limit(MAX_RECORD)
    lines = bounded_lines(text, file)
    sample = take(lines, _SAMPLE_CHARACTERS)
    if sample and (declared := _DECLARED_DELIMITER.fullmatch(sample[0])):
        delimiters = declared[1]
        sample[0] = "\n"  # A blank line in its place keeps the line numbers.
    layouts = [_layout(sample, delimiter, wanted, columns) for delimiter in delimiters]
    options, header_index, _ = max(layouts, key=lambda layout: layout.fit)

    rows = _numbered_rows(csv.reader(chain(sample, lines), strict=True, **options))
    for _ in islice(rows, header_index):
        dropped["above the header"] += 1
    header = list(columns)
    for number, row in rows:
        if not header:
            header = _column_names(row, f"{file}, line {number}")
        elif isinstance(row, BadRow):
            yield number, row
        elif not _count_filled(row):
            yield number, None
        elif len(row) == 1 and _CODE_FENCE.fullmatch(row[0]) and (len(header) > 1 or _CODE_FENCE.fullmatch(sample[0])):
            yield number, BadRow("this is a Markdown code fence. Delete that line.", "code fence")
        elif _repeats_header(row, header, columns):
            dropped["repeated header"] += 1
        elif _count_filled(row[len(header) :]):
            cause = f"this row has {len(row)} cells, and {'`columns`' if columns else 'the header'} has {len(header)}."
            remedy = f"Quote text that holds {options['delimiter']!r}, or set `csv_delimiter`."
            yield number, BadRow(f"{cause} {remedy}", "too many cells")
        else:
            yield number, {name: cell for name, cell in zip(header, row, strict=False) if name}


def _numbered_rows(reader: Any) -> Iterator[tuple[int, list[str] | BadRow]]:
    """Yield each row of a `csv.reader` with the line on which it starts, and go on after a row with bad quotes."""
    while True:
        number = reader.line_num + 1
        try:
            yield number, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            yield number, BadRow(f"a quotation mark here is not closed or not doubled ({error}).", "bad quotes")


def _column_names(row: list[str] | BadRow, where: str) -> list[str]:
    """Return the names in the header row. A fault here is an error even with `bad_rows: skip`."""
    if isinstance(row, BadRow):
        raise LehrError(f"{where}: {row}")
    names = [cell.strip() for cell in row]
    for name, count in Counter(names).items():
        if name and count > 1:
            raise LehrError(f"{where}: two columns are named '{name}'. Rename one.")
    return names


def _repeats_header(row: list[str], header: list[str], columns: Sequence[str]) -> bool:
    """Files that were joined with `cat` repeat their header, and a file that is given `columns` may have one anyway."""
    if not columns:
        return len(row) > 1 and [cell.strip(" \ufeff") for cell in row] == header
    pairs = zip(row, columns, strict=False)
    return len(row) >= len(columns) and all(spelling(cell) == spelling(name) for cell, name in pairs if name)


def _count_filled(cells: Iterable[str]) -> int:
    return sum(1 for cell in cells if cell.strip())


def _layout(sample: list[str], delimiter: str, wanted: Sequence[str], columns: Sequence[str]) -> _Layout:
    """Return how a table's first lines read with one delimiter."""
    options: dict[str, Any] = {"delimiter": delimiter}
    if delimiter == "\t" and _quotes_are_text(sample):
        options["quoting"] = csv.QUOTE_NONE
    rows = list(islice(csv.reader(sample, **options), _SAMPLE_ROWS))
    filled_rows = [row for row in rows if _count_filled(row)]
    if not filled_rows:
        return _Layout(options, len(rows), (False, 0.0))

    first = filled_rows[0] if columns else _header(filled_rows, wanted)
    # With no header to show the style, a cell's leading space is text. Only one before a quote must be padding.
    shows_padding = not columns or any(cell.startswith(' "') for row in rows for cell in row[1:])
    if shows_padding and len(first) > 1 and all(cell.startswith(" ") for cell in first[1:]):
        options["skipinitialspace"] = True

    header_index, width = (0, len(columns)) if columns else (rows.index(first), len(first))
    table = islice(csv.reader(sample, **options), header_index, _SAMPLE_ROWS)
    regular_rows = [row for row in table if _count_filled(row) and len(row) >= width and not _count_filled(row[width:])]
    regularity = len(regular_rows) / len(filled_rows)
    if columns:
        return _Layout(options, 0, (False, regularity))
    if width == 1:  # Any delimiter that does not occur gives one regular column. That loses to one that fits most rows.
        regularity = 0.5
    return _Layout(options, header_index, (_names_any(first, wanted or ["text"]), regularity))


def _header(rows: list[list[str]], wanted: Sequence[str]) -> list[str]:
    """Return the first row that names a wanted field, or else the first that has too many cells filled to be a title.

    A title fills one cell, or two as in "Date,today". A header fills as many as the rows below it do, or one fewer in a
    wide table, whose index column may have no name.
    """
    width = max(multimode(map(len, rows)))
    if width == 1:  # Then a title looks like any other row.
        wanted = wanted or ["text"]
    for row in rows:
        has_a_number = any(cell.strip().isdecimal() for cell in row)  # Beside a number, the name is just a value.
        if _names_any(row, wanted) and not has_a_number:
            return row
    usual = median_high(map(_count_filled, rows))
    least = usual - 1 if usual > 3 else max(usual, min(width, 2))
    return next((row for row in rows if len(row) >= width and _count_filled(row) >= least), rows[0])


def _names_any(row: list[str], names: Sequence[str]) -> bool:
    return not set(map(spelling, names)).isdisjoint(map(spelling, row))


def _quotes_are_text(sample: list[str]) -> bool:
    """Tell whether a TSV has text after a closing quote. Spreadsheets quote cells, but most programs do not."""
    rows = _numbered_rows(csv.reader(sample, delimiter="\t", strict=True))
    return any(isinstance(row, BadRow) and "expected after" in str(row) for _, row in rows)


def arrow_batches(file: File, wanted: Sequence[str] = ()) -> Iterator[tuple[Any, float]]:
    """Yield each batch of a Parquet or Arrow file, and the share of the file that is read by its end."""
    import pyarrow as pa  # It is slow to import.

    with _seekable_bytes(file) as stream:
        head = stream.read(len(LFS_POINTER))
        stream.seek(0)
        try:
            if head.startswith(b"PAR1"):
                yield from _parquet_batches(stream, wanted)
            elif head.startswith(b"ARROW1"):
                reader = pa.ipc.open_file(stream)
                for index in range(reader.num_record_batches):
                    yield reader.get_batch(index), (index + 1) / reader.num_record_batches
            else:
                for batch in pa.ipc.open_stream(stream):
                    yield batch, stream.tell() / max(file.size, 1)
        except LehrError:  # An Outage is an OSError too.
            raise
        except (pa.ArrowException, OSError) as error:
            cause = "It is a Git LFS pointer: run `git lfs pull`." if head == LFS_POINTER else str(error)
            raise LehrError(f"{file} is cut short, damaged, or not Parquet or Arrow. {cause}") from None


@contextmanager
def _seekable_bytes(file: File) -> Iterator[BinaryIO]:
    """Open a file's bytes. These formats need to seek, so a compressed file is unpacked into a temporary one."""
    with file.open() as stream:
        # A name such as `rows.parquet.gzip` often means plain Parquet, whose columns are compressed inside it.
        if not COMPRESSED.search(file.base_name) or stream.read(4) == b"PAR1":
            stream.seek(0)
            yield stream
            return
    with tempfile.TemporaryFile() as copy, unpacked(file) as (decompressed, _):
        shutil.copyfileobj(decompressed, copy)
        copy.seek(0)
        yield copy


def _parquet_batches(stream: BinaryIO, wanted: Sequence[str]) -> Iterator[tuple[Any, float]]:
    import pyarrow.parquet as pq

    parquet = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    columns = _columns_to_read(parquet.schema_arrow.names, wanted)
    metadata = parquet.metadata
    total_bytes = sum(metadata.row_group(index).total_byte_size for index in range(metadata.num_row_groups))
    rows_that_fit = _BATCH_BYTES * metadata.num_rows // max(total_bytes, 1)
    rows_read = 0
    for batch in parquet.iter_batches(max(1, min(_MAX_BATCH_ROWS, rows_that_fit)), columns=columns, use_threads=False):
        rows_read += len(batch)
        yield batch, rows_read / metadata.num_rows


def _columns_to_read(names: list[str], wanted: Sequence[str]) -> list[str] | None:
    """Return the columns that hold the wanted fields. If one is missing, all are read, for the error to list them."""
    places = [[field, field.split(".")[0]] for field in wanted]  # `meta.book` may lie inside the column `meta`.
    if not wanted or not all(_names_any(names, each) for each in places):
        return None
    needed = [*chain(*places), "system", "tools"]  # A conversation uses these two if they are present.
    return sorted(name for name in names if _names_any([name], needed))
