"""The step from which a training stage will go on, and the steps that it has left."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from lehr.params.tuning import FINE_TUNES
from lehr.pipeline.spec import Artefact, Spec
from lehr.pipeline.store.contents import Attempt, StoreContents
from lehr.pipeline.store.entries import Code
from lehr.pipeline.training_path import TrainingPath
from lehr.train.checkpoint.timeline import Timeline


@dataclass(frozen=True)
class Forecast:
    """What a training stage will do. It takes the store's checkpoints to be undamaged, and looks at no mirror."""

    first: int
    """The step from which it starts with no checkpoint: 0, or a cooldown's branch point."""
    start: int
    last: int | None
    """None for a fine-tune whose examples have not been counted yet."""
    steps_left: int | None
    """This can be less than `last - start`: a run that goes back for a new branch point then jumps ahead again."""
    reused: list[Attempt] = field(default_factory=list)
    """The attempts whose checkpoints it can take."""
    same_weights_as: Artefact | None = None
    """A finished model that has the very weights which this one will end with."""
    caveat: str = ""
    """What it depends on that is not known yet. It is empty if the forecast is certain."""

    @property
    def share_left(self) -> float:
        """The part of the stage's whole work that is left."""
        if self.last is None or self.steps_left is None:
            return 1.0
        return self.steps_left / (self.last - self.first)


def from_scratch(spec: Spec) -> Forecast:
    """Return the forecast for a stage that has no checkpoint to go on from."""
    first = spec.settings.get("branch", 0)
    if spec.kind in FINE_TUNES:
        return Forecast(first, first, None, None)
    last = spec.settings["curve"]["steps"]
    return Forecast(first, first, last, last - first)


class StoredTraining:
    """The training in the store, indexed once, so that a sweep's forecasts do not each go through all of it."""

    def __init__(self, store: StoreContents) -> None:
        self.store = store

    def on_path(self, timeline: Timeline, code: Code) -> dict[Path, Attempt]:
        """Return the checkpoints that a timeline covers, oldest first, each with the attempt that holds it."""
        found: dict[Path, Attempt] = {}
        for step, by_name in sorted(self._checkpoints.items()):
            if timeline.first < step <= timeline.last:
                for name in timeline.names(step):
                    holders = [attempt for attempt in by_name.get(name, []) if code.accepts(attempt.code)]
                    found |= {attempt.checkpoints / name: attempt for attempt in holders}
        return found

    def fine_tunes_like(self, path: TrainingPath, code: Code) -> list[Attempt]:
        """List the attempts that trained as a fine-tune will."""
        return [attempt for attempt in self._fine_tunes.get(path.key, []) if code.accepts(attempt.code)]

    @cached_property
    def _checkpoints(self) -> dict[int, dict[str, list[Attempt]]]:
        """The attempts that hold each checkpoint, by its step and then by its name."""
        index: dict[int, dict[str, list[Attempt]]] = {}
        for attempt in self.store.attempts_under("models/"):
            for folder in attempt.saved:
                index.setdefault(_step_of(folder), {}).setdefault(folder.name, []).append(attempt)
        return index

    @cached_property
    def _fine_tunes(self) -> dict[str, list[Attempt]]:
        """The attempts at fine-tunes, by the key of their path."""
        index: dict[str, list[Attempt]] = {}
        for attempt in self.store.attempts_under("models/"):
            if attempt.essence is not None and attempt.essence["kind"] in FINE_TUNES:
                index.setdefault(TrainingPath.of(attempt).key, []).append(attempt)
        return index


def forecast(stored: StoredTraining, spec: Spec, inputs: Mapping[str, str], code: Code) -> Forecast:
    """Work out what a stage will do, given the content hashes of the needs that decide its path."""
    path = TrainingPath(spec, inputs)
    own = [attempt for attempt in stored.store.attempts(spec.id) if code.accepts(attempt.code)]
    planned_steps = 0
    if spec.kind in FINE_TUNES:
        planned_steps = max((attempt.planned_steps for attempt in stored.fine_tunes_like(path, code)), default=0)
        if not planned_steps:
            return from_scratch(spec)

    timeline = path.timeline(own, planned_steps)
    on_path = stored.on_path(timeline, code)
    own_full = [_step_of(folder) for folder, attempt in on_path.items() if attempt in own and _is_full(folder)]
    start, steps_left = _walk(timeline, list(on_path), max(own_full, default=0))
    ends_there = [attempt.artefact for folder, attempt in on_path.items() if _step_of(folder) == timeline.last]
    finished = [model for model in ends_there if model and model.status == "done"]
    twins = [model for model in finished if model.facts.get("kept_step", model.facts["steps"]) == timeline.last]
    twin = twins[0] if twins and spec.settings.get("keep") != "best" else None
    reused = list({attempt.folder: attempt for attempt in on_path.values()}.values())
    same_weights_as = twin if steps_left == 0 else None
    return Forecast(timeline.first, start, timeline.last, steps_left, reused, same_weights_as)


def _walk(timeline: Timeline, checkpoints: list[Path], own_reach: int) -> tuple[int, int]:
    """Follow the loop, which looks for a jump at its start and at each step that it keeps for good.

    Return the step at which it starts, and the number of steps that it takes.
    """
    saved = {_step_of(folder) for folder in checkpoints}
    full = {_step_of(folder) for folder in checkpoints if _is_full(folder)}

    def has(step: int, needs_full: bool) -> bool:
        return step in (full if needs_full else saved)

    def jump(step: int) -> int:
        return timeline.resume_step(step, full, own_reach, has) or step

    start = step = jump(timeline.first)
    taken = 0
    for mark in sorted(timeline.branches | timeline.snapshots):
        if mark > step:
            taken += mark - step
            step = jump(mark) if max(full, default=0) > mark else mark
    return start, taken


def _step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.split("-")[1])


def _is_full(checkpoint: Path) -> bool:
    return (checkpoint / "optimizer.safetensors").exists()
