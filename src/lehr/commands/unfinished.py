"""Models that are training or were stopped part-way, as the store shows them to another process."""

import json
import os
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lehr.pipeline.project import Project
from lehr.pipeline.store.contents import StoreContents, read_record
from lehr.pipeline.store.locks import is_held

Row = dict[str, Any]
_TAIL_BYTES = 1 << 16


@dataclass(frozen=True)
class Unfinished:
    """One attempt at a stage that has no result yet."""

    stage: str
    entry: Path
    """Its folder in the store."""

    @property
    def folder(self) -> Path:
        """Where its log and its checkpoints are."""
        return self.entry / "partial"

    @property
    def log(self) -> Path:
        """Its training log, if it has begun to train."""
        return self.folder / "train.jsonl"

    @cached_property
    def running(self) -> bool:
        """Whether a job is at work on it."""
        return is_held(self.entry / "lock")

    @cached_property
    def record(self) -> dict[str, Any]:
        """What the stage has noted of itself. `training` is there once it has begun to train."""
        return read_record(self.entry)

    @cached_property
    def last_rows(self) -> list[Row]:
        """The newest rows of its log."""
        with suppress(FileNotFoundError), self.log.open("rb") as log:
            start = max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES)
            log.seek(start)
            # The first line may lack its start, and the last may still be being written.
            lines = log.read().split(b"\n")[1 if start else 0 : -1]
            return [json.loads(line) for line in lines]
        return []

    @property
    def last_written(self) -> float:
        """When its log last grew, or 0."""
        with suppress(FileNotFoundError):
            return self.log.stat().st_mtime
        return 0.0

    def last_scored(self) -> Row | None:
        """Return the newest row that has validation scores."""
        newest = None
        with suppress(FileNotFoundError), self.log.open("rb") as log:
            for line in log:
                if b'"evals"' in line and line.endswith(b"\n"):
                    newest = line
        return json.loads(newest) if newest else None

    @property
    def saved(self) -> list[Path]:
        """Its checkpoints and snapshots, oldest first."""
        return self.checkpoints()

    def checkpoints(self) -> list[Path]:
        """List its checkpoints, oldest first."""
        return sorted(self.folder.glob("checkpoints/step-*"))


def unfinished_work(project: Project) -> dict[str, Unfinished]:
    """Return, for each stage that has one, the attempt that is running, or else the one that ran last."""
    found = {}
    for stage, entries in StoreContents(project).folders.items():
        attempts = [Unfinished(stage, entry) for entry in entries if (entry / "partial").is_dir()]
        if attempts:
            found[stage] = max(attempts, key=lambda attempt: (attempt.running, attempt.last_written))
    return found
