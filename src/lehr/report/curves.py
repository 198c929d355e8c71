"""A training log, thinned to what a chart can show."""

import json
from pathlib import Path
from statistics import fmean
from typing import Any

_POINTS, _FEWEST_POINTS = 100, 8
_ROWS_A_POINT = 32  # Enough for a smooth line. Parsing all of a million steps would hold the report up.


def read_curve(log: Path, offset: int = 0, span: int = 0) -> dict[str, Any] | None:
    """Mean loss and rate by tokens, and the scores taken on the way.

    `offset` is the tokens before the log's own count starts. A cooldown passes its trunk's steps as `span`, so that
    both are smoothed alike.
    """
    if not log.exists():
        return None
    with log.open("rb") as lines:
        count = sum(1 for _ in lines)
    width = max(1, min(-(-max(count, span) // _POINTS), count // _FEWEST_POINTS))
    skip = max(1, width // _ROWS_A_POINT)
    curve: dict[str, Any] = {"tokens": [], "loss": [], "lr": [], "validation": {}}
    losses = []
    with log.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            last = (count - number) % width == 0  # Counted from the end, so that the last point is a whole one.
            if not (last or number % skip == 0 or b'"evals"' in line):
                continue
            row = json.loads(line)
            losses += [] if row["loss"] is None else [row["loss"]]
            for name, score in row.get("evals", {}).items():
                curve["validation"].setdefault(name, []).append([row["tokens"] + offset, score and round(score, 4)])
            if last:
                curve["tokens"].append(row["tokens"] + offset)
                curve["loss"].append(round(fmean(losses), 4) if losses else None)
                curve["lr"].append(float(f"{row['lr']:.4g}"))
                losses = []
    return curve if count else None
