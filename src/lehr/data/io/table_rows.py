"""Tables: CSV and TSV as spreadsheets save them, and Parquet and Arrow.

The csv module parses every row. lehr picks only the delimiter and the header row, by the names of the fields that are
asked for. Sniffers lack those names: csv.Sniffer gives up at a title, and DuckDB's splits prose at its semicolons and
silently skips every row above one that has a cell too many.
"""

import csv
import io
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from statistics import multimode
from typing import Any, BinaryIO, TextIO

from lehr.data.io.files import File, Slice
from lehr.data.io.text_stream import MAX_RECORD, BadRow, Rows, bounded_lines, take, unpacked
from lehr.errors import LehrError

_SAMPLE_ROWS = 50
_SAMPLE_CHARACTERS = 1 << 18
_LONGEST_NAME = 100  # Of a column. A row that starts with more is not compared with the header, which takes time.
# Excel heeds a first line such as `sep=;`. A program that takes it for a row pads it with delimiters.
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?[\s,;]*', re.IGNORECASE)
_ARROW_SIGNATURES = (b"PAR1", b"ARRO", b"\xff\xff\xff\xff")  # Parquet, an Arrow file and an Arrow stream.
_BATCH_BYTES = 4 << 20
_MAX_BATCH_ROWS = 1024


def spelling(name: str) -> str:
    """Return what is left of a field's name without case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\ufeff\u200b-]+", "", name).casefold()


def csv_rows(
    text: TextIO, file: File, delimiters: str, wanted: Sequence[str], dropped: Counter[str], columns: Sequence[str]
) -> Rows:
    """Yield each row's cells by column, or None if it is blank. With `columns`, the table has no header.

    `delimiters` are the characters to try. Of two that fit equally well, the earlier wins.
    """
    csv.field_size_limit(MAX_RECORD)
    lines = bounded_lines(text, file)
    sample = take(lines, _SAMPLE_CHARACTERS) or ["\n"]
    if sample[0].startswith("```"):
        raise LehrError(f"{file}, line 1: this is a Markdown code fence. Delete it, and the one at the end.")
    if declared := _DECLARED_DELIMITER.fullmatch(sample[0]):
        delimiters = declared[1]
        sample[0] = "\n"  # A blank line in its place keeps the line numbers.
    layouts = [_layout(sample, delimiter, wanted or ["text"], columns) for delimiter in delimiters]
    _, title_rows, dialect = max(layouts, key=lambda layout: layout[0])

    rows = _numbered_rows(csv.reader(chain(sample, lines), strict=True, **dialect))
    dropped.update("above the header" for _ in islice(rows, title_rows))
    header = list(columns)
    for number, row in rows:
        if not header:
            header = _column_names(row, f"{file}, line {number}")
        elif isinstance(row, BadRow):
            yield number, row
        elif (width := _width(row)) == 0:
            yield number, None
        elif width > len(header):
            cause = f"this row has {len(row)} cells, and {'`columns`' if columns else 'the header'} has {len(header)}."
            remedy = f"Quote text that holds {dialect['delimiter']!r}, or set `csv_delimiter`."
            yield number, BadRow(f"{cause} {remedy}", "too many cells")
        elif len(row[0]) < _LONGEST_NAME and _repeats_header(row, header):
            dropped["repeated header"] += 1
        else:
            yield number, {name: cell for name, cell in zip(header, row, strict=False) if name}


def _layout(
    sample: list[str], delimiter: str, wanted: Sequence[str], columns: Sequence[str]
) -> tuple[tuple[bool, int], int, dict[str, Any]]:
    """Return how well a delimiter fits a table's first lines, the count of title rows, and csv.reader's options.

    The best fit has a header that names a wanted field, and then the most rows that are as wide as the header.
    """
    dialect: dict[str, Any] = {"delimiter": delimiter}
    # Spreadsheets quote a TSV's cells, but most programs do not. Text after a closing quote gives those away.
    strict_rows = _numbered_rows(csv.reader(sample, strict=True, **dialect))
    if delimiter == "\t" and any(isinstance(row, BadRow) and "expected after" in str(row) for _, row in strict_rows):
        dialect["quoting"] = csv.QUOTE_NONE
    rows = list(islice(csv.reader(sample, **dialect), _SAMPLE_ROWS))
    if columns:
        # With no header to show the style, a cell's leading space is text. Only one before a quote must be padding.
        dialect["skipinitialspace"] = any(cell.startswith(' "') for row in rows for cell in row[1:])
        return (False, sum(_width(row) <= len(columns) <= len(row) for row in rows)), 0, dialect

    title_rows = _header_index(rows, wanted)
    header = rows[title_rows]
    dialect["skipinitialspace"] = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    # Any delimiter that does not occur gives one column, so that is no sign of a fit.
    fitting_rows = sum(_width(row) <= len(header) <= len(row) for row in rows) if len(header) > 1 else 0
    return (_names_any(header, wanted), fitting_rows), title_rows, dialect


def _header_index(rows: list[list[str]], wanted: Sequence[str]) -> int:
    """Find the first row that names a wanted field, or else the first that is as wide as most.

    A title is narrower than the header, or a blank row follows it. Below any other row, one name may be a value.
    """
    widths = list(map(_width, rows))
    title_width = 0
    for index, (row, width) in enumerate(zip(rows, widths, strict=True)):
        named = sum(_names_any(row, [name]) for name in set(wanted))
        if named > 1 or (named and title_width < max(2, width)):
            return index
        title_width = max(title_width, width) if width else 0
    usual = max(multimode(len(row) for row in rows if row), default=0)
    return next(index for index, width in enumerate(widths) if width >= min(usual, max(widths)))


def _width(row: list[str]) -> int:
    """Count a row's cells up to the last that is filled. Spreadsheets pad every row to the width of the widest."""
    width = len(row)
    while width and not row[width - 1].strip():
        width -= 1
    return width


def _repeats_header(row: list[str], header: list[str]) -> bool:
    """Files that were joined with `cat` repeat their header, and a file that is given `columns` may have one anyway."""
    is_alike = (cell.strip(" \ufeff").lower() == name.lower() for cell, name in zip(row, header, strict=False) if name)
    return len(row) >= len(header) > 1 and all(is_alike)


def _names_any(row: list[str], names: Sequence[str]) -> bool:
    return not set(map(spelling, names)).isdisjoint(map(spelling, row))


def _numbered_rows(reader: Any) -> Rows:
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


def arrow_batches(file: File, wanted: Sequence[str] = ()) -> Iterator[tuple[Any, float]]:
    """Yield each batch of a Parquet or Arrow file, and the share of the file that is read by its end."""
    import pyarrow as pa  # It is slow to import.

    with _seekable_bytes(file) as stream:
        head = stream.read(6)
        stream.seek(0)
        try:
            if head.startswith(b"PAR1"):
                yield from _parquet_batches(stream, wanted, file.slice)
            elif head.startswith(b"ARROW1"):
                reader = pa.ipc.open_file(stream)
                for index in range(reader.num_record_batches):
                    yield reader.get_batch(index), (index + 1) / reader.num_record_batches
            else:
                for batch in pa.ipc.open_stream(stream):
                    yield batch, stream.tell() / max(file.bytes_to_read, 1)
        except LehrError:  # An Outage is an OSError too.
            raise
        except (pa.ArrowException, OSError) as error:
            raise LehrError(f"{file} is cut short, damaged, or not Parquet or Arrow. {error}") from None


@contextmanager
def _seekable_bytes(file: File) -> Iterator[BinaryIO]:
    """Open a file's bytes. These formats need to seek, so a compressed file is unpacked into a temporary one."""
    if file.slice and file.slice.content:
        yield io.BytesIO(file.slice.content)
        return
    with file.open() as stream:
        if stream.read(4) in _ARROW_SIGNATURES:
            stream.seek(0)
            yield stream
            return
    with tempfile.TemporaryFile() as copy, unpacked(file) as (decompressed, _):
        shutil.copyfileobj(decompressed, copy)
        copy.seek(0)
        yield copy


def _parquet_batches(stream: BinaryIO, wanted: Sequence[str], part: Slice | None) -> Iterator[tuple[Any, float]]:
    import pyarrow.parquet as pq

    parquet = pq.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    columns = _columns_to_read(parquet.schema_arrow.names, wanted)
    numbers = range(part.start, part.stop) if part else range(parquet.num_row_groups)
    groups = [parquet.metadata.row_group(number) for number in numbers]
    rows = sum(group.num_rows for group in groups)
    rows_that_fit = _BATCH_BYTES * rows // max(sum(group.total_byte_size for group in groups), 1)
    batch_rows = max(1, min(_MAX_BATCH_ROWS, rows_that_fit))
    rows_read = 0
    for batch in parquet.iter_batches(batch_rows, list(numbers), columns, use_threads=False):
        rows_read += len(batch)
        yield batch, rows_read / rows


def _columns_to_read(names: list[str], wanted: Sequence[str]) -> list[str] | None:
    """Return the columns that hold the wanted fields. If one is missing, all are read, for the error to list them."""
    places = [[field, field.split(".")[0]] for field in wanted]  # `meta.book` may lie inside the column `meta`.
    if not wanted or not all(_names_any(names, each) for each in places):
        return None
    needed = [*chain(*places), "system", "tools"]  # A conversation uses these two if they are present.
    return sorted(name for name in names if _names_any([name], needed))
