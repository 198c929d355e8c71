"""What an edit will cost: from which step each model will go on, and the warning if trained steps go unused.

This is worked out from the store, before anything runs and without torch. A checkpoint is named by the content of all
that its model read. So the forecast first foresees what the cheap stages before the model will write.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from lehr.params.methods import METHODS
from lehr.pipeline.changes import change_since, has_only_another_test
from lehr.pipeline.spec import Artefact, Spec
from lehr.pipeline.store.contents import OPTIMISER_STATE, Attempt, StoreContents, artefact_if_any, step_of
from lehr.pipeline.store.entries import Code, Entry
from lehr.pipeline.training_path import TrainingPath
from lehr.train.checkpoint.timeline import Timeline

NO_FULL_CHECKPOINT = "it was stopped before it saved a full checkpoint of that step"
"""Why a model that nobody edited goes back. A snapshot lacks the optimiser's state."""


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


@dataclass
class Forecaster:
    """Follows the plan's stages in order, and keeps what each one holds or is going to hold."""

    store: StoreContents
    content: dict[str, Artefact]
    """By stage, a result in the store whose files later stages will find there."""
    doubts: dict[str, str] = field(default_factory=dict)
    """By stage, what could make its `content` wrong."""
    unknown: dict[str, str] = field(default_factory=dict)
    """For each other stage, the earliest stage that must run before its content is known."""

    def foresee(self, spec: Spec, code: Code) -> None:
        """Take in a stage that is not cached."""
        needs = [need.stage for need in spec.needs.values()]
        if blocker := first_of(self.unknown, needs):
            self.unknown[spec.id] = blocker
            return
        found = Entry(self.store.project, spec.id, spec.fingerprint(self.content)).finished(code)
        doubt = first_of(self.doubts, needs)
        if found is None and spec.kind == "gate":
            found, gate_doubt = self._like_gate(spec, code)
            doubt = doubt or gate_doubt
        if found is None:
            self.unknown[spec.id] = spec.id
        else:
            self.content[spec.id], self.doubts[spec.id] = found, doubt

    def foresee_pairs(self, spec: Spec, published: Artefact) -> None:
        """Expect the same pairs after an edit to the test alone. A teacher's pair is left out if the test asks it."""
        if has_only_another_test(published, spec, self.content):
            del self.unknown[spec.id]
            self.content[spec.id] = published
            if not spec.settings["pairs"]:
                self.doubts[spec.id] = "unless an added or a removed test question is also one of the teacher's pairs"

    def _like_gate(self, spec: Spec, code: Code) -> tuple[Artefact | None, str]:
        """Find a gate of any name that recorded the same data. Its files name no model, so a renamed run keeps them."""
        inputs, essence = spec.inputs(self.content), spec.essence()
        likely = None
        for attempt in code.accepted(self.store.attempts_under("gates/")):
            if attempt.artefact is None or attempt.essence is None or attempt.inputs != inputs:
                continue
            if attempt.essence | {"id": spec.id} == essence:
                return attempt.artefact, ""
            if attempt.essence["needs"] == essence["needs"] and (likely is None or attempt.stage == spec.id):
                likely = attempt.artefact
        return likely, "unless the check for held-out text now leaves out other documents"

    def training(self, spec: Spec, code: Code, earlier: Attempt | None) -> Forecast:
        """Return the forecast for a training stage that `foresee` has taken in. `earlier` is its latest attempt."""
        needs = {role: spec.needs[role] for role in TrainingPath.roles(spec)}
        stages = [need.stage for need in needs.values()]
        if blocker := first_of(self.unknown, stages):
            return self._worst_case(spec, code, earlier, blocker)
        inputs = {role: self.content[need.stage].digest(need) for role, need in needs.items()}
        result = replace(self.given(spec, inputs, code), caveat=first_of(self.doubts, stages))
        if spec.id in self.content:  # The store has this very result, be it a diverged one.
            return replace(result, start=result.last or result.start, steps_left=0)
        if result.same_weights_as is not None:
            del self.unknown[spec.id]
            self.content[spec.id], self.doubts[spec.id] = result.same_weights_as, result.caveat
        return result

    def _worst_case(self, spec: Spec, code: Code, earlier: Attempt | None, blocker: str) -> Forecast:
        """Expect the worst of a stage that must run first, and say so if the model would otherwise go on."""
        worst = _from_scratch(spec)
        if earlier is None or not earlier.inputs.keys() >= set(TrainingPath.roles(spec)):
            return worst
        best = self.given(spec, earlier.inputs, code)
        if best.start == best.first and best.share_left == 1:
            return worst
        return replace(worst, reused=best.reused, caveat=f"unless {blocker} comes out as it was")

    def given(self, spec: Spec, inputs: Mapping[str, str], code: Code) -> Forecast:
        """Work out what a stage will do, given the content hashes of the needs that decide its path."""
        path = TrainingPath(spec, inputs)
        planned_steps = 0
        if spec.kind in METHODS:
            alike = code.accepted(self._fine_tunes.get(path.key, []))
            planned_steps = max((attempt.planned_steps for attempt in alike), default=0)
            if not planned_steps:
                return _from_scratch(spec)

        own = code.accepted(self.store.attempts(spec.id))
        timeline = path.timeline(own, planned_steps)
        on_path = self._checkpoints_on(timeline, code)
        own_full = [step_of(folder) for folder, attempt in on_path.items() if attempt in own and _is_full(folder)]
        start, steps_left = _walk(timeline, list(on_path), max(own_full, default=0))
        twin = _ending_at(timeline.last, on_path) if steps_left == 0 and spec.settings.get("keep") != "best" else None
        return Forecast(timeline.first, start, timeline.last, steps_left, list(dict.fromkeys(on_path.values())), twin)

    def _checkpoints_on(self, timeline: Timeline, code: Code) -> dict[Path, Attempt]:
        """Return the checkpoints that a timeline covers, oldest first, each with the attempt that holds it."""
        found: dict[Path, Attempt] = {}
        for step, holders in sorted(self._checkpoints.items()):
            if timeline.first < step <= timeline.last:
                for name in timeline.names(step):
                    found |= {attempt.checkpoints / name: attempt for attempt in code.accepted(holders.get(name, []))}
        return found

    # These two indexes spare a sweep's forecasts from each going through the whole store.
    @cached_property
    def _checkpoints(self) -> dict[int, dict[str, list[Attempt]]]:
        """The attempts that hold each checkpoint, by its step and then by its name."""
        index: dict[int, dict[str, list[Attempt]]] = {}
        for attempt in self.store.attempts_under("models/"):
            for folder in attempt.saved:
                index.setdefault(step_of(folder), {}).setdefault(folder.name, []).append(attempt)
        return index

    @cached_property
    def _fine_tunes(self) -> dict[str, list[Attempt]]:
        """The attempts at fine-tunes, by the key of their path."""
        index: dict[str, list[Attempt]] = {}
        for attempt in self.store.attempts_under("models/"):
            if attempt.essence is not None and attempt.essence["kind"] in METHODS:
                index.setdefault(TrainingPath.of(attempt).key, []).append(attempt)
        return index


def first_of(notes: Mapping[str, str], stages: list[str]) -> str:
    """Return the note on the first of some stages that has one, or else ""."""
    return next((notes[stage] for stage in stages if notes.get(stage)), "")


def _from_scratch(spec: Spec) -> Forecast:
    first = spec.settings.get("branch", 0)
    if spec.kind in METHODS:
        return Forecast(first, first, None, None)
    last = spec.settings["curve"]["steps"]
    return Forecast(first, first, last, last - first)


def _walk(timeline: Timeline, checkpoints: list[Path], own_reach: int) -> tuple[int, int]:
    """Follow the loop, which looks for a jump at its start and at each step that it keeps for good.

    Return the step at which it starts, and the number of steps that it takes.
    """
    saved = {step_of(folder) for folder in checkpoints}
    full = {step_of(folder) for folder in checkpoints if _is_full(folder)}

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


def _is_full(checkpoint: Path) -> bool:
    return (checkpoint / OPTIMISER_STATE).exists()


def _ending_at(step: int, checkpoints: Mapping[Path, Attempt]) -> Artefact | None:
    """Return a finished model whose weights are those of a step among some checkpoints, if there is one."""
    for folder, attempt in checkpoints.items():
        model = attempt.artefact
        is_finished_there = step_of(folder) == step and model is not None and model.status == "done"
        if is_finished_there and attempt.facts.get("kept_step", attempt.facts["steps"]) == step:
            return model
    return None


def latest_training(store: StoreContents, stage: str) -> Attempt | None:
    """Return the project's own last attempt at a model, of those that have a checkpoint.

    That is the one in results/, unless the project has begun another since. Experiments in temporary copies share the
    store, and do not count.
    """
    published = artefact_if_any(store.project.folder(stage))

    def counts(attempt: Attempt) -> bool:
        if published and attempt.artefact:
            return attempt.artefact.manifest == published.manifest
        return not attempt.record.get("experiment")

    trained = [attempt for attempt in store.attempts(stage) if attempt.saved and counts(attempt)]
    return max(trained, key=lambda attempt: attempt.last_used, default=None)


def restart_notice(earlier: Attempt | None, ahead: Forecast, why: str) -> str | None:
    """Return the warning for a model that will not go on from all the steps it has trained, or else None."""
    if earlier is None or ahead.steps_left == 0 or ahead.start >= earlier.last_step:
        return None
    work = "" if ahead.steps_left is None else f", with {ahead.steps_left:,} steps to train"
    caveat = f", {ahead.caveat}" if ahead.caveat else ""
    return (
        f"{earlier.stage} had reached step {earlier.last_step:,}, but {why}. So it starts from step {ahead.start:,}"
        f"{work}{caveat}."
    )


def restart_at_hand(store: StoreContents, spec: Spec, needs: dict[str, Artefact], code: Code) -> str | None:
    """Return `restart_notice` for a stage that is starting, when nothing that it needs is in doubt any more."""
    earlier = latest_training(store, spec.id)
    if earlier is None:
        return None
    change = change_since(store, earlier.essence, earlier.inputs, spec, needs)
    why = change or (NO_FULL_CHECKPOINT if code.accepts(earlier.code) else "the code changed")
    return restart_notice(earlier, Forecaster(store, needs).given(spec, spec.inputs(needs), code), why)
