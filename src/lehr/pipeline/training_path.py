"""Which checkpoints belong to a training stage. The stage and the plan's forecast both ask here, so they agree."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from lehr.disk import digest
from lehr.params.methods import METHODS, FineTune
from lehr.params.training import BOOKKEEPING, TrainingConfig, without_bookkeeping
from lehr.pipeline.spec import Spec
from lehr.pipeline.store.contents import Attempt
from lehr.train.checkpoint.timeline import Timeline, run_key

# A checkpoint's name covers the learning rates up to its step, so that a longer or a shorter run can share it.
# `keep` only picks among the checkpoints.
_LENGTH = ("curve", "length", "branch", "stop_after", "keep")
# This bookkeeping is in the names all the same, as are the marks for scores and snapshots. So a run never skips the
# scores that it asks for by borrowing from another run. It finds its own earlier checkpoints through `aliases`.
_SCORING = ("eval_tokens", "eval_every", "eval_examples", "snapshot_every")
ANY_WORK = "any"
"""The `work_key` of work whose spec is not known. The first plan replaces it with that of the spec that it makes."""


def _learning_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of a model that decide its weights at each step, however long it trains."""
    return {key: value for key, value in without_bookkeeping(settings).items() if key not in _LENGTH}


def work_key(spec: Spec) -> str:
    """Return a hash that stays the same as long as a stage can go on from its stored work, if its inputs do."""
    essence = spec.essence()
    pins = list(essence["files"].values())  # Without their keys, which have the entry's name in them.
    if spec.kind in ("source", "media"):  # Other settings may well give the same text.
        return digest(pins[0]["digest"])
    return digest([_learning_settings(essence["settings"]), pins])


@dataclass(frozen=True)
class TrainingPath:
    """A run, a cooldown, a phase or a fine-tune, with the content hash of each of its needs."""

    spec: Spec
    inputs: Mapping[str, str]

    @classmethod
    def of(cls, attempt: Attempt) -> "TrainingPath":
        """Return the path that an attempt in the store took."""
        assert attempt.essence is not None
        return cls(Spec.from_essence(attempt.essence), attempt.inputs)

    @staticmethod
    def roles(spec: Spec) -> list[str]:
        """List the needs whose content decides the path. A cooldown's trunk is on the same path, and is not one."""
        return list(spec.needs) if spec.kind in METHODS else [role for role in ("gate", "base") if role in spec.needs]

    @property
    def key(self) -> str:
        """A hash of all that decides the weights, apart from the learning rates."""
        return digest(self._identity({}, moments=None))

    def identity(self, moments: str | None = None) -> object:
        """Return what its checkpoints are named by. A fine-tune gives the precision of AdamW's moments."""
        scoring = {key: value for key, value in self._named_by.items() if key in _SCORING}
        return self._identity(scoring, moments)

    def aliases(self, earlier: Iterable[Attempt]) -> list[str]:
        """List the `run_key`s under which the same training was saved by the stage's earlier attempts."""
        learning = without_bookkeeping(self.spec.settings)
        versions = [self]
        migrated = []
        for attempt in earlier:
            if attempt.essence is None or attempt.essence["kind"] != self.spec.kind:
                continue
            bookkeeping = {key: value for key, value in attempt.essence["settings"].items() if key in BOOKKEEPING}
            versions.append(replace(self, spec=replace(self.spec, settings=learning | bookkeeping)))
            if attempt.checkpoint_keys and self.key == TrainingPath.of(attempt).key:
                migrated += attempt.checkpoint_keys
        keys = [
            run_key(each.identity(moments), each.settings.marks) for each in versions for moments in self._moments()
        ]
        return list(dict.fromkeys(keys + migrated))

    def timeline(self, earlier: Sequence[Attempt], planned_steps: int = 0) -> Timeline:
        """Return a timeline that covers the same checkpoints as the loop's will."""
        if "length" in self.spec.settings:
            planned_steps = self._steps_of_epochs(earlier)
        first = self.spec.settings.get("branch", 0)
        curve, marks = self.settings.schedule(planned_steps)
        return Timeline(curve, marks, self.identity(self._moments()[0]), first, self.aliases(earlier))

    def _steps_of_epochs(self, earlier: Sequence[Attempt]) -> int:
        """Return the steps that a phase's `epochs` come to, going by the longest attempt that counted, or else 0."""
        counted = []
        for attempt in earlier:
            if attempt.essence and "length" in attempt.essence["settings"] and self.of(attempt).key == self.key:
                counted.append((attempt.planned_steps, attempt.essence["settings"]["length"]["epochs"]))
        steps, epochs = max(counted, default=(0, 1))
        return round(steps * self.spec.settings["length"]["epochs"] / epochs)

    @cached_property
    def settings(self) -> FineTune | TrainingConfig:
        """The settings of its spec."""
        if self.spec.kind in METHODS:
            return METHODS[self.spec.kind].settings.model_validate(self.spec.settings)
        return TrainingConfig.model_validate(self.spec.settings)

    @cached_property
    def _named_by(self) -> dict[str, Any]:
        """The settings in checkpoints' names.

        `TrainingConfig`'s defaults are no user's defaults: they switch each technique off. Leaving them out lets a
        later release add a technique, and still find a run's checkpoints on a mirror, which no migration can reach.
        """
        return self.spec.essence()["settings"] if self.spec.kind in METHODS else self.settings.chosen()

    def _moments(self) -> list[str | None]:
        """List the precisions that its moments may have had. What `auto` gives depends on the machine."""
        if self.spec.kind not in METHODS:
            return [None]
        return ["fp32", "8bit"] if self.settings.moments == "auto" else [self.settings.moments]

    def _identity(self, scoring: dict[str, Any], moments: str | None) -> object:
        """The form of this value is frozen, since stored checkpoints are named by its hash."""
        spec = self.spec
        settings = _learning_settings(self._named_by) | scoring
        if spec.kind in METHODS:
            others = [self.inputs[role] for role in sorted(spec.needs) if role != "model"]
            return [spec.revision, settings, list(spec.files.values()), self.inputs["model"], moments, *others]
        inputs = {role: self.inputs[role] for role in self.roles(spec)}
        optimizer_reset_step = None if spec.settings["keep_optimizer"] else spec.settings["branch"]
        return [spec.revision, settings, inputs, optimizer_reset_step]
