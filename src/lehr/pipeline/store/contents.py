"""What the store holds: the stage that each of its folders belongs to, and each stage's attempts."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from lehr.disk import read_json
from lehr.errors import LehrError
from lehr.pipeline.project import MANIFEST, Project
from lehr.pipeline.spec import Artefact
from lehr.pipeline.store.locks import is_held

RECORD = "stage.json"
DISCARDS = "discards.json"
OPTIMISER_STATE = "optimizer.safetensors"
"""The file that makes a checkpoint full. The module that writes it imports torch."""
UNKNOWN = "unknown"
"""Stands for the stage, or the code, of a folder whose record was lost."""
_FINGERPRINT = re.compile(r"[0-9a-f]{32}")
_TAIL_BYTES = 1 << 16


@dataclass(frozen=True, eq=False)
class Attempt:
    """One folder of work in the store, finished or not."""

    folder: Path
    stage: str
    code: str
    """The hash of the code that did the work."""
    essence: dict[str, Any] | None
    """That of its spec. None if its record was lost."""
    inputs: dict[str, str]
    """The content hash of each of its needs."""
    artefact: Artefact | None
    """None while it is unfinished."""

    @property
    def entry(self) -> Path:
        """Its fingerprint's folder."""
        return self.folder.parent

    @cached_property
    def record(self) -> dict[str, Any]:
        """What that folder's stage.json says. `training` is there once it has begun to train."""
        return read_record(self.entry)

    @property
    def facts(self) -> dict[str, Any]:
        """What its stage has reported or, while it is unfinished, recorded."""
        return self.artefact.facts if self.artefact else self.record

    @property
    def checkpoints(self) -> Path:
        """The folder that has its checkpoints, if it trains."""
        return self.folder / "checkpoints"

    @property
    def saved(self) -> list[Path]:
        """Its checkpoints and snapshots, oldest first."""
        return sorted(self.checkpoints.glob("step-[0-9]*-*"))

    @property
    def last_step(self) -> int:
        """The step of its newest checkpoint, or 0."""
        return max(map(step_of, self.saved), default=0)

    @property
    def last_used(self) -> float:
        """When it was last published or, if it is unfinished, when it last saved a checkpoint."""
        return _modified(self.folder / MANIFEST if self.artefact else self.checkpoints)

    @property
    def planned_steps(self) -> int:
        """The steps that a fine-tune's examples come to, or 0 if that is not recorded."""
        return self.facts.get("planned_steps", 0)

    @property
    def checkpoint_keys(self) -> list[str]:
        """The `run_key`s that its checkpoints are named by, where a migration has noted that they are not today's."""
        return self.facts.get("checkpoint_keys", [])

    @cached_property
    def running(self) -> bool:
        """Whether a job is at work on it."""
        return is_held(self.entry / "lock")

    @property
    def log(self) -> Path:
        """Its training log, if it has begun to train."""
        return self.folder / "train.jsonl"

    @property
    def last_written(self) -> float:
        """When its log last grew, or 0."""
        return _modified(self.log)

    @cached_property
    def last_rows(self) -> list[dict[str, Any]]:
        """The newest rows of its log."""
        with suppress(FileNotFoundError), self.log.open("rb") as log:
            start = max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES)
            log.seek(start)
            # The first line may lack its start, and the last may still be being written.
            lines = log.read().split(b"\n")[1 if start else 0 : -1]
            return [json.loads(line) for line in lines]
        return []

    def last_scored(self) -> dict[str, Any] | None:
        """Return the newest row of its log that has validation scores."""
        newest = None
        with suppress(FileNotFoundError), self.log.open("rb") as log:
            for line in log:
                if b'"evals"' in line and line.endswith(b"\n"):
                    newest = line
        return json.loads(newest) if newest else None


class StoreContents:
    """A listing of the store. It is read when first asked for, and does not follow later changes."""

    def __init__(self, project: Project) -> None:
        self.project = project
        self._attempts: dict[str, list[Attempt]] = {}

    @cached_property
    def folders(self) -> dict[str, list[Path]]:
        """The folders `.work/FINGERPRINT/` that hold work, by the id of their stage."""
        by_stage: dict[str, list[Path]] = {}
        for folder in sorted(self.project.work.glob("*")):
            if _FINGERPRINT.fullmatch(folder.name) and ((folder / RECORD).exists() or _work_in(folder)):
                by_stage.setdefault(_stage_of(folder), []).append(folder)
        return by_stage

    def attempts(self, stage: str) -> list[Attempt]:
        """List a stage's attempts, under any settings."""
        if stage not in self._attempts:
            folders = [work for entry in self.folders.get(stage, []) for work in _work_in(entry)]
            self._attempts[stage] = list(_attempts(stage, folders))
        return self._attempts[stage]

    def results(self, stage: str) -> list[Artefact]:
        """List a stage's finished results, under any settings."""
        return [attempt.artefact for attempt in self.attempts(stage) if attempt.artefact]

    def attempts_under(self, prefix: str) -> list[Attempt]:
        """List the attempts of every stage whose id starts with a prefix, such as `models/`."""
        return [attempt for stage in self.folders if stage.startswith(prefix) for attempt in self.attempts(stage)]


def unfinished_work(project: Project) -> dict[str, Attempt]:
    """Return, for each stage that has one, the unfinished attempt that is running, or else the one that ran last."""
    found = {}
    for stage, entries in StoreContents(project).folders.items():
        attempts = list(_attempts(stage, [work for entry in entries for work in entry.glob("partial")]))
        if attempts:
            found[stage] = max(attempts, key=lambda attempt: (attempt.running, attempt.last_written))
    return found


def step_of(checkpoint: Path) -> int:
    """Return the step in the name of a checkpoint's folder."""
    return int(checkpoint.name.split("-")[1])


def read_record(folder: Path) -> dict[str, Any]:
    """Return what a folder's stage.json says. A full disk or a power cut can leave it empty, which gives {}."""
    return _read_mapping(folder / RECORD)


def discard_counts(project: Project) -> dict[str, int]:
    """Return how often each stage has been discarded. The counts only prompt DVC, so losing them stops nothing."""
    return _read_mapping(project.work / DISCARDS)


def artefact_if_any(folder: Path) -> Artefact | None:
    """Return the artefact in a folder, unless its manifest is missing, torn or another program's."""
    if not _read_mapping(folder / MANIFEST).keys() >= {"format", "stage"}:
        return None
    return Artefact.at(folder)


def _read_mapping(file: Path) -> dict[str, Any]:
    with suppress(LehrError):
        value = read_json(file)
        if isinstance(value, dict):
            return value
    return {}


def _work_in(folder: Path) -> list[Path]:
    return [*sorted(folder.glob("built-*")), *folder.glob("partial")]


def _stage_of(folder: Path) -> str:
    """Return the id of the stage that a folder belongs to. If its record is lost, a manifest may still say."""
    if stage := read_record(folder).get("stage"):
        return stage
    results = filter(None, map(artefact_if_any, _work_in(folder)))
    return next((result.manifest["stage"] for result in results), UNKNOWN)


def _modified(path: Path) -> float:
    with suppress(FileNotFoundError):
        return path.stat().st_mtime
    return 0.0


def _attempts(stage: str, folders: Iterable[Path]) -> Iterator[Attempt]:
    """Yield the attempt in each of some folders of work. A finished one whose manifest is torn does not count."""
    for work in folders:
        if work.name == "partial":
            record = read_record(work.parent)
            yield Attempt(work, stage, record.get("code", UNKNOWN), record.get("spec"), record.get("inputs", {}), None)
        elif artefact := artefact_if_any(work):
            manifest = artefact.manifest
            yield Attempt(work, stage, manifest["code"], manifest["spec"], manifest["inputs"], artefact)
