"""What a stage's function is given."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lehr.console import warn
from lehr.errors import LehrError
from lehr.pipeline.project import REPORT, Project
from lehr.pipeline.spec import Artefact, Need, Spec
from lehr.pipeline.store.contents import StoreContents
from lehr.pipeline.store.entries import Code, Entry, behind_gate, stored_copy
from lehr.pipeline.store.locks import reading, store_lock

if TYPE_CHECKING:  # The smallest stages do without pydantic and torch.
    from lehr.data.pieces import Share
    from lehr.params.runtime import Runtime
    from lehr.train.ranks import Ranks


@dataclass
class Context:
    """A stage about to run. The runner makes one, and passes it to the `run` of the stage kind's module."""

    project: Project
    spec: Spec
    artefacts: dict[str, Artefact]
    """Those of its needs, by stage."""
    launch: dict[str, Any]
    """The stage's file under .plan/launch/: how to run it, which is in no fingerprint."""
    joined: "Ranks | None" = None
    share: "Share | None" = None
    """Given in a job that only works ahead of the stage. See `lehr.pipeline.shard_jobs`."""

    @cached_property
    def entry(self) -> Entry:
        """Its folder in the store."""
        return Entry(self.project, self.spec.id, self.spec.fingerprint(self.artefacts))

    @cached_property
    def out(self) -> Path:
        """The folder to fill. It is empty, unless it holds checkpoints to resume from."""
        return self.entry.partial

    @property
    def code(self) -> Code:
        """The code that runs it."""
        return Code(**self.launch["code"])

    @property
    def settings(self) -> dict[str, Any]:
        """The spec's settings."""
        return self.spec.settings

    @property
    def ranks(self) -> "Ranks":
        """The processes of a stage that runs under torchrun."""
        assert self.joined is not None
        return self.joined

    @cached_property
    def runtime(self) -> "Runtime":
        """Its runtime settings."""
        from lehr.params.runtime import Runtime

        return Runtime.model_validate(self.launch["runtime"])

    @cached_property
    def gated(self) -> dict[str, Artefact]:
        """The artefacts that its gate recorded, by role."""
        return behind_gate(self.project, self.need("gate")) if "gate" in self.spec.needs else {}

    def need(self, role: str) -> Artefact:
        """The artefact of a need."""
        return self.artefacts[self.spec.needs[role].stage]

    def digest(self, role: str) -> str:
        """The content hash of a need."""
        return self.need(role).digest(self.spec.needs[role])

    def record(self, **values: Any) -> None:
        """Note something about the unfinished work, for the plan to read."""
        self.entry.record(**values)

    def stored_checkpoints(self) -> list[Path]:
        """List every folder of checkpoints in the store that a run may borrow from."""
        attempts = self.code.accepted(StoreContents(self.project).attempts_under("models/"))
        return [attempt.checkpoints for attempt in attempts if attempt.checkpoints.is_dir()]

    @contextmanager
    def holding_inputs(self) -> Iterator[None]:
        """Point the stage at the store's copies of its inputs, which nothing deletes until the block ends."""
        self._require_matching_inputs()
        with ExitStack() as held:
            with store_lock(self.project):
                self.artefacts = {key: stored_copy(self.project, key, [each]) for key, each in self.artefacts.items()}
                inputs = [*self.artefacts.values(), *self.gated.values()]
                fingerprints = {artefact.manifest["fingerprint"] for artefact in inputs}
                held.enter_context(reading(self.project, self.spec.id, fingerprints))
            yield

    def _require_matching_inputs(self) -> None:
        """Stop if one of its needs was built on another version of one of the others."""
        for stage, artefact in self.artefacts.items():
            for role, values in artefact.manifest["spec"]["needs"].items():
                need = Need(**values)
                present = self.artefacts.get(need.stage)
                if present is None or present.digest(need) == artefact.manifest["inputs"][role]:
                    continue
                message = (
                    f"{self.spec.id}: {need.stage} has been replaced since {stage} was built on it, as happens when "
                    "two commands run at once. Run the pipeline again."
                )
                if self.spec.id != REPORT:
                    raise LehrError(message)
                warn(message)  # Each result that the report quotes is still right in itself.
                return
