"""Cutting a large file into slices, which several processes can read at once.

Where the cuts fall depends on the file alone. A file that can be entered in the middle is cut by offsets. Any other,
such as a compressed one, is unpacked here as its slices are asked for, which takes less time than reading them.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lehr.data.io.files import File, Slice
from lehr.data.io.formats import document_kind, format_of, is_archive, require_plain_text
from lehr.data.io.json_rows import is_misnamed_json
from lehr.data.io.table_rows import arrow_batches
from lehr.data.io.text_stream import MAX_RECORD, decoded, is_compressed, take, unpacked
from lehr.errors import LehrError
from lehr.params.data import Reading

LARGE_BYTES = 32 << 20
"""A smaller file is read whole."""
SLICE_BYTES = (8 << 20, 30 << 20)
"""The least and the most. Each slice becomes a shard, so a huge file has large ones."""
_LONGEST_LINE = 4 * MAX_RECORD + 1  # In bytes. The reader refuses a longer one.
_LONGEST_FIRST_LINE = 1 << 23


def slices(file: File, options: Reading, wanted: Sequence[str], may_unpack: bool) -> Iterator[File]:
    """Yield a file's slices, or the file itself if it is small or cannot be cut. CSV and JSON arrays cannot."""
    size = min(max(file.size // 32, SLICE_BYTES[0]), SLICE_BYTES[1])
    is_large = file.size > LARGE_BYTES and not document_kind(file, options) and not is_archive(file, options)
    found: Iterator[Slice] = iter(())
    try:
        file_format = format_of(file, options) if is_large else None
        if file_format == "parquet" and (row_groups := _row_groups(file, size)):
            found = iter(row_groups)
        elif file_format in ("parquet", "arrow") and may_unpack:
            found = _batches(file, wanted, size)
        elif file_format in ("jsonl", "lines", "text") and _has_lines(file, file_format, options):
            if not file.remote and not is_compressed(file):
                found = _ranges(file, file_format, size)
            elif may_unpack:
                found = _blocks(file, file_format, size)
    except (LehrError, pa.ArrowException):  # Reading the whole file gives the error, or leaves the file out.
        pass
    is_cut = False
    for each in found:
        is_cut = True
        yield file._replace(slice=each)
    if not is_cut:
        yield file


def with_lines_counted(file: File) -> File:
    """Return a slice that knows the number of its first line."""
    if file.slice is None or file.slice.rows_before or file.slice.start == 0:
        return file
    with file.open() as stream:
        sizes = [min(1 << 20, file.slice.start - start) for start in range(0, file.slice.start, 1 << 20)]
        lines = sum(stream.read(size).count(b"\n") for size in sizes)
    return file._replace(slice=file.slice._replace(rows_before=lines))


def _has_lines(file: File, file_format: str, options: Reading) -> bool:
    """Whether a file is UTF-8 that can be cut after any \\n."""
    with decoded(file, options.encoding) as (text, _):
        if options.encoding != "utf-8" or not text.encoding.startswith("utf-8"):
            return False
        if file_format == "jsonl" and is_misnamed_json(text):
            return False
        head = text.read(1 << 16) + text.readline(_LONGEST_FIRST_LINE)
        if file_format == "text":
            require_plain_text(file, head, options)
        return text.newlines not in (None, "\r")


def _ranges(file: File, file_format: str, size: int) -> Iterator[Slice]:
    with file.open() as stream:
        start = 0
        while start < file.size:
            stream.seek(min(start + size, file.size))
            stream.readline(_LONGEST_LINE)
            yield Slice(file_format, start, stop := stream.tell(), stop - start)
            start = stop


def _blocks(file: File, file_format: str, size: int) -> Iterator[Slice]:
    with unpacked(file) as (stream, _):
        start = lines = 0
        while block := stream.read(size) + stream.readline(_LONGEST_LINE):
            yield Slice(file_format, start, start + len(block), len(block), lines, block)
            start += len(block)
            lines += block.count(b"\n")


def _row_groups(file: File, size: int) -> list[Slice]:
    """Return nothing if the groups are too large. pandas writes a million rows into each."""
    if is_compressed(file):
        return []
    with file.open() as stream:
        metadata = pq.read_metadata(stream)
    groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
    if any(group.total_byte_size > max(4 * size, file.size / 4) for group in groups):
        return []
    found = []
    start = rows = 0
    remaining = iter(groups)
    while run := take(remaining, size, lambda group: group.total_byte_size):
        found.append(Slice("parquet", start, start + len(run), sum(group.total_byte_size for group in run), rows))
        start += len(run)
        rows += sum(group.num_rows for group in run)
    return found


def _batches(file: File, wanted: Sequence[str], size: int) -> Iterator[Slice]:
    def small_batches() -> Iterator[Any]:
        for batch, _ in arrow_batches(file, wanted):
            rows_each = max(1, len(batch) * (size // 4) // max(batch.nbytes, 1))
            yield from (batch.slice(start, rows_each) for start in range(0, len(batch), rows_each))

    remaining = small_batches()
    rows = 0
    while run := take(remaining, size, lambda batch: batch.nbytes):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, run[0].schema) as writer:
            writer.write_table(pa.Table.from_batches(run))
        content = sink.getvalue().to_pybytes()
        yield Slice("arrow", rows, stop := rows + sum(map(len, run)), len(content), rows, content)
        rows = stop
