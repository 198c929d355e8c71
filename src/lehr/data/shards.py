"""Token shards: numpy files in which the boundary token comes before every document."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lehr.data.tokenizer import Tokenizer
from lehr.disk import read_json, write_json

FORMAT = 1


def write_shards(parts: Iterable[Iterable[list[str]]], tokenizer: Tokenizer, folder: Path) -> dict[str, Any]:
    """Write a shard for each part, each with the offsets at which its documents start."""
    dtype = np.dtype(np.uint16 if tokenizer.size <= 1 << 16 else np.uint32)
    shards = []
    for number, part in enumerate(parts):
        texts = [np.array([tokenizer.boundary, *ids], dtype) for some in part for ids in tokenizer.encode_all(some)]
        starts = np.cumsum([0, *map(len, texts)])
        np.save(folder / f"{number:05d}.npy", np.concatenate(texts))
        np.save(folder / f"{number:05d}.starts.npy", starts[:-1])
        shards.append({"file": f"{number:05d}.npy", "tokens": int(starts[-1])})
    write_json(folder / "shards.json", {"format": FORMAT, "dtype": dtype.name, "shards": shards})
    return {"tokens": sum(shard["tokens"] for shard in shards), "dtype": dtype.name}


class Shard:
    """A memory-mapped token file."""

    def __init__(self, path: Path) -> None:
        self.tokens = np.load(path, mmap_mode="r")

    def __len__(self) -> int:
        return len(self.tokens)

    def read(self, start: int, stop: int) -> NDArray[np.integer]:
        """The tokens in a range."""
        return self.tokens[start:stop]


def open_shards(folder: Path) -> list[Shard]:
    """The training shards in a folder."""
    return [Shard(folder / entry["file"]) for entry in read_json(folder / "shards.json", FORMAT)["shards"]]
