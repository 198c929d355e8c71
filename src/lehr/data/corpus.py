"""A source after reading and splitting: compressed Parquet parts of documents."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from lehr.data.split import held_out

SPLITS = ("train", "validation")
_PART_BYTES = 64 << 20


def write_corpus(texts: Iterable[str], fraction: float, folder: Path) -> dict[str, Any]:
    """Split documents into parts, and return their counts."""
    counts = {split: {"documents": 0, "bytes": 0} for split in SPLITS}
    waiting: dict[str, list[str]] = {split: [] for split in SPLITS}
    empty = 0

    def write(split: str) -> None:
        name = f"{split}-{len(list(folder.glob(f'{split}-*'))):05d}.parquet"
        pq.write_table(pa.table({"text": waiting[split]}), folder / name, compression="zstd", row_group_size=256)
        waiting[split].clear()

    for text in texts:
        if not text.strip():
            empty += 1
            continue
        split = SPLITS[held_out(text, fraction)]
        waiting[split].append(text)
        before = counts[split]["bytes"]
        counts[split] = {"documents": counts[split]["documents"] + 1, "bytes": before + len(text.encode())}
        if counts[split]["bytes"] // _PART_BYTES > before // _PART_BYTES:
            write(split)
    for split in SPLITS:
        if waiting[split]:
            write(split)
    totals = {key: sum(counts[split][key] for split in SPLITS) for key in ("documents", "bytes")}
    return {**totals, **counts, "dropped": {"empty": empty} if empty else {}}


def parts(folder: Path, split: str) -> list[Path]:
    """A split's files, in order."""
    return sorted(folder.glob(f"{split}-*.parquet"))


def read_part(part: Path) -> Iterator[list[str]]:
    """A part's documents, some at a time."""
    return (batch["text"].to_pylist() for batch in pq.ParquetFile(part).iter_batches(256, columns=["text"]))


def documents(folder: Path, split: str) -> Iterator[str]:
    """A split's documents."""
    return (text for part in parts(folder, split) for texts in read_part(part) for text in texts)
