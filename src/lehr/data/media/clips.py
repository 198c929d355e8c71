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

from lehr.data.tokens.tokenizer import Tokenizer
from lehr.disk import read_json

FORMAT = 1
INDEX = "media.json"


class Ragged:
    """Arrays of unequal length, stored end to end, such as the matrices of one part."""

    def __init__(self, folder: Path, name: str) -> None:
        self.path = folder / f"{name}.npy"
        self.starts = np.load(folder / f"{name}.starts.npy")

    @staticmethod
    def write(arrays: Sequence[NDArray[Any]], folder: Path, name: str) -> None:
        """Store some arrays."""
        np.save(folder / f"{name}.npy", np.concatenate(arrays))
        np.save(folder / f"{name}.starts.npy", np.cumsum([0, *map(len, arrays)]))

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> NDArray[Any]:
        # The file is mapped anew each time: a large source has more parts than a process may keep open.
        rows = np.load(self.path, mmap_mode="r")
        return np.array(rows[self.starts[index] : self.starts[index + 1]])

    def lengths(self) -> NDArray[np.int64]:
        """Return each array's length."""
        return np.diff(self.starts)


class Clips:
    """A prepared source of images, audio or video. `Preparation` writes its folder, and later stages read it here."""

    def __init__(self, folder: Path) -> None:
        index = read_json(folder / INDEX, FORMAT)
        self.folder = folder
        self.modality = index["modality"]
        self.parts: dict[str, list[str]] = index["parts"]
        """The names of each split's parts."""

    def captions(self, part: str) -> list[str]:
        """Return a part's captions."""
        return read_json(self.folder / f"{part}.captions.json")

    def examples(self, split: str) -> Iterator[tuple[NDArray[Any], str]]:
        """Yield a split's matrices, each with its caption."""
        for part in self.parts[split]:
            matrices = Ragged(self.folder, part)
            for index, caption in enumerate(self.captions(part)):
                yield matrices[index], caption

    def write_ids(self, tokenizer: Tokenizer, folder: Path) -> int:
        """Write each training part's captions as ids, in the order of its matrices, and return their number."""
        tokens = 0
        for part in self.parts["train"]:
            captions = [np.array(ids, np.uint32) for ids in tokenizer.encode_all(self.captions(part))]
            Ragged.write(captions, folder, part)
            tokens += sum(map(len, captions))
        return tokens

    def sample(self, most: int) -> NDArray[Any]:
        """Return up to about `most` training rows, spread evenly over the source's first 256 parts."""
        parts = [np.load(self.folder / f"{part}.npy", mmap_mode="r") for part in self.parts["train"][:256]]
        share = min(1.0, most / sum(len(rows) for rows in parts))
        samples = []
        for rows in parts:
            count = max(1, round(share * len(rows)))
            picks = np.linspace(0, len(rows) - 1, count).astype(int)
            samples.append(rows[picks])
        return np.concatenate(samples)
