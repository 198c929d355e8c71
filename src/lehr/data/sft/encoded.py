"""Keeping a fine-tune's encoded records in the cache, so that a stopped job does not encode them again."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from lehr.data.pieces import Pieces
from lehr.data.sft.labels import Labelled
from lehr.data.sft.messages import Unusable
from lehr.data.sft.samples import Sample
from lehr.disk import read_json, write_json

RECORDS_A_PIECE = 5000
"""They take a few seconds to encode. No more than this are not cached at all."""

Encoded = list[Labelled] | Unusable
"""Each side of a sample, or why it cannot be taught."""


def all_encoded(
    samples: Sequence[Sample], encode: Callable[[Sample], Encoded], pieces: Pieces | None
) -> Iterator[Encoded]:
    """Do what `map` does. The salt of `pieces` must cover all that decides `encode`."""
    if pieces is None or len(samples) <= RECORDS_A_PIECE:
        yield from map(encode, samples)
        return
    for start in range(0, len(samples), RECORDS_A_PIECE):
        some = samples[start : start + RECORDS_A_PIECE]
        key = ["examples", [repr(sample.sides) for sample in some]]
        yield from _read(pieces.get(key, partial(_write, map(encode, some))).folder)


def _write(outcomes: Iterator[Encoded], folder: Path) -> dict[str, Any]:
    rows: list[Any] = []
    sequences = []
    for outcome in outcomes:
        if isinstance(outcome, Unusable):
            rows.append({"kind": outcome.kind, "cause": str(outcome)})
            continue
        rows.append([_described(side) for side in outcome])
        sequences += [sequence for side in outcome for sequence in side.sequences]
    write_json(folder / "records.json", rows, indent=None)
    np.save(folder / "ids.npy", np.fromiter(chain.from_iterable(ids for ids, _ in sequences), np.int32))
    np.save(folder / "loss.npy", np.fromiter(chain.from_iterable(loss for _, loss in sequences), bool))
    return {}


def _described(side: Labelled) -> dict[str, Any]:
    lengths = [len(ids) for ids, _ in side.sequences]
    return {"lengths": lengths, "call_ends": sorted(side.call_ends), "notes": side.notes, "chats": side.chats}


def _read(folder: Path) -> Iterator[Encoded]:
    ids, loss = np.load(folder / "ids.npy"), np.load(folder / "loss.npy")
    taken = 0

    def take(length: int) -> tuple[list[int], list[bool]]:
        nonlocal taken
        taken += length
        return ids[taken - length : taken].tolist(), loss[taken - length : taken].tolist()

    def side_of(lengths: list[int], call_ends: list[int], notes: list[str], chats: bool) -> Labelled:
        return Labelled(list(map(take, lengths)), set(call_ends), notes, chats)

    for row in read_json(folder / "records.json"):
        yield Unusable(**row) if isinstance(row, dict) else [side_of(**side) for side in row]
