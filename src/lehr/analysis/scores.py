"""An evaluation's files: scores.json, and the sums for each passage or question that intervals need."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save_file

from lehr.analysis.intervals import Array
from lehr.disk import read_json, write_json

FORMAT = 1
MEASURES = {"bpb": -1, "accuracy": 1, "mse": -1, "nats_per_token": -1, "reward": 1}
"""A score's main figure is the first of these that it has. The sign says whether more is better."""
UNITS = {
    "bpb": "bits per byte",
    "accuracy": "accuracy",
    "mse": "squared error",
    "nats_per_token": "nats a token",
    "reward": "reward",
}
_LEAST_UNSEEN = 8


def measure_of(figures: dict[str, Any]) -> str | None:
    """Return the key of a score's main figure."""
    return next((key for key in MEASURES if figures.get(key) is not None), None)


def enough_unseen(seen: NDArray[np.bool_]) -> bool:
    """Whether the items that were not trained on give a score. Of a very small set, half of them will do."""
    return bool((~seen).sum() >= min(_LEAST_UNSEEN, len(seen) / 2))


@dataclass(frozen=True)
class Score:
    """One model's result on one evaluation, with the items whose sums its main figure is the ratio of."""

    figures: dict[str, Any]
    items: Array | None = None
    """[2, items]: each passage's bits and bytes, or each question's 0 or 1, and 1."""
    seen: NDArray[np.bool_] | None = None
    """Which items the model or an ancestor trained on, if that was checked. The figures leave those out."""
    documents: NDArray[np.int64] | None = None
    """For text, the number of each passage's document."""


@dataclass
class Scores:
    """All of one model's scores and samples. The evaluation stage writes them, and the report reads them."""

    evals: dict[str, Score] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    keys: dict[str, str] = field(default_factory=dict)
    """For each score, a hash of all that decides it."""

    @classmethod
    def read(cls, folder: Path) -> "Scores":
        """Read the scores in a folder."""
        stored = read_json(folder / "scores.json", FORMAT)
        items = load_file(folder / "items.safetensors")
        evals = {
            name: Score(figures, items.get(name), items.get(f"{name}/seen"), items.get(f"{name}/documents"))
            for name, figures in stored["evals"].items()
        }
        return cls(evals, stored["samples"], stored["keys"])

    def write(self, folder: Path) -> None:
        """Write scores.json and items.safetensors."""
        evals = {name: finite(score.figures) for name, score in self.evals.items()}
        stored = {"format": FORMAT, "evals": evals, "samples": self.samples, "keys": self.keys}
        write_json(folder / "scores.json", stored)
        items: dict[str, NDArray[Any]] = {}
        for name, score in self.evals.items():
            arrays = {name: score.items, f"{name}/seen": score.seen, f"{name}/documents": score.documents}
            items |= {key: np.ascontiguousarray(array) for key, array in arrays.items() if array is not None}
        save_file(items, folder / "items.safetensors")


def finite(value: Any) -> Any:
    """Return a JSON value with None in place of each NaN or infinity, which strict JSON lacks."""
    if isinstance(value, dict):
        return {key: finite(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [finite(inner) for inner in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
