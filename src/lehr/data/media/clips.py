"""Prepared media on disk: parts that each hold many examples' rows, end to end, and their captions.

media.json                     format, modality, settings, and each split's parts
train-00000.npy                the rows, memory-mapped
train-00000.starts.npy         where each example starts, and where the last one ends
train-00000.captions.json      their texts
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lehr.disk import read_json, write_json

FORMAT = 1
INDEX = "media.json"


class Ragged:
    """Arrays of unequal length, stored end to end."""

    def __init__(self, folder: Path, name: str) -> None:
        self.path, self.starts = folder / f"{name}.npy", np.load(folder / f"{name}.starts.npy")

    @staticmethod
    def write(arrays: Sequence[NDArray[Any]], folder: Path, name: str) -> None:
        """Store some arrays."""
        np.save(folder / f"{name}.npy", np.concatenate(arrays))
        np.save(folder / f"{name}.starts.npy", np.cumsum([0, *map(len, arrays)]))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> NDArray[Any]:
        # Mapped anew each time: a large source has more parts than a process may keep open.
        return np.array(np.load(self.path, mmap_mode="r")[self.starts[index] : self.starts[index + 1]])

    def lengths(self) -> NDArray[np.int64]:
        """Each array's length."""
        return np.diff(self.starts)


def write_part(examples: Sequence[tuple[NDArray[Any], str]], folder: Path, name: str) -> None:
    """Store examples, each a matrix and its caption."""
    Ragged.write([rows for rows, _ in examples], folder, name)
    write_json(folder / f"{name}.captions.json", [caption for _, caption in examples], indent=None)


class Clips:
    """A prepared source."""

    def __init__(self, folder: Path) -> None:
        index = read_json(folder / INDEX, FORMAT)
        self.folder, self.modality, self.settings = folder, index["modality"], index["settings"]
        self.parts: dict[str, list[str]] = index["parts"]

    def captions(self, part: str) -> list[str]:
        """A part's texts."""
        return read_json(self.folder / f"{part}.captions.json")

    def examples(self, split: str) -> Iterator[tuple[NDArray[Any], str]]:
        """A split's matrices and captions."""
        for part in self.parts[split]:
            rows = Ragged(self.folder, part)
            yield from ((rows[index], caption) for index, caption in enumerate(self.captions(part)))

    def sample(self, most: int) -> NDArray[Any]:
        """Up to about `most` training rows, spread evenly over the source."""
        parts = [np.load(self.folder / f"{part}.npy", mmap_mode="r") for part in self.parts["train"][:256]]
        share = min(1.0, most / sum(map(len, parts)))
        picks = [np.linspace(0, len(rows) - 1, max(1, round(share * len(rows)))).astype(int) for rows in parts]
        return np.concatenate([rows[pick] for rows, pick in zip(parts, picks, strict=True)])
