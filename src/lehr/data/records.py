"""The one reader of users' files."""

import csv
import gzip
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lehr.errors import LehrError, nearest


@dataclass(frozen=True)
class Record:
    """A row of a file. A plain text file is one record, whose field is `text`."""

    fields: dict[str, Any]
    where: str
    """The file and line, for messages."""

    def get(self, field: str) -> Any:
        """A field's value. A missing field is an error that lists those found."""
        if field not in self.fields:
            raise LehrError(f"{self.where} has no field '{field}'. {nearest(field, self.fields)}")
        return self.fields[field]

    def fill(self, template: str) -> str:
        """A template with each `{field}` replaced."""
        try:
            return template.format_map(self.fields)
        except KeyError as error:
            return self.get(error.args[0])


def read_records(path: str, root: Path) -> Iterator[Record]:
    """The records of every file that a `path` setting names."""
    from lehr.data.files import list_files

    for file in list_files(path, root).values():
        yield from _read(file)


def _read(file: Path) -> Iterator[Record]:
    zipped = file.suffix.lower() == ".gz"
    kind = (file.with_suffix("") if zipped else file).suffix.lower()
    if kind == ".parquet":
        import pyarrow.parquet as pq

        rows = (row for batch in pq.ParquetFile(file).iter_batches(256) for row in batch.to_pylist())
        yield from (Record(row, f"{file}, row {number}") for number, row in enumerate(rows, 1))
        return
    with (gzip.open if zipped else open)(file, "rt", encoding="utf-8-sig") as text:
        if kind == ".jsonl":
            yield from (Record(json.loads(x), f"{file}, line {n}") for n, x in enumerate(text, 1) if x.strip())
        elif kind == ".csv":
            yield from (Record(row, f"{file}, line {n}") for n, row in enumerate(csv.DictReader(text), 2))
        else:
            yield Record({"text": text.read()}, str(file))
