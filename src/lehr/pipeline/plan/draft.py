"""The `Plan` that the other modules add stages to, and the errors that they raise for a wrong setting."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from lehr.errors import LehrError, nearest
from lehr.params.modalities import Modalities
from lehr.params.model import Profile, Shape
from lehr.params.root import Params
from lehr.params.training import TrainingConfig
from lehr.pipeline.spec import Need, Spec
from lehr.pipeline.store.contents import StoreContents, artefact_if_any
from lehr.pipeline.store.sources_lock import Lock


@dataclass(frozen=True)
class ModelInfo:
    """What is known of a model before it exists."""

    tokenizer: str
    """Its folder under shards/: an entry of `tokenizers`, or NAME.model for a downloaded model's own."""
    context: int
    shape: Shape | None = None
    """None for a downloaded model and its descendants."""
    profile: Profile | None = None
    """Its sizes, if they are known. They serve estimates, and may differ with what a machine has downloaded."""
    parameters: int | None = None
    """The count that settings such as `tokens: 20x` go by. It follows from params.yaml and sources.lock alone."""
    modalities: Modalities | None = None
    """The modalities that it has adapters for, or None for a model of text alone."""
    training: TrainingConfig | None = None
    """How a run, a phase or a cooldown is trained. A cooldown's is derived from its trunk's."""
    parent_context: int = 0
    """For a phase, the `max_context` of the model that it starts from."""
    four_bit: bool = False
    """Whether its blocks' projections are held in 4 bits."""

    @property
    def training_tokens(self) -> float:
        """The tokens of `training`. Without one, the plan cannot tell how long the model trains."""
        return self.training.total_tokens if self.training else math.inf

    @property
    def is_ternary(self) -> bool:
        """Whether its weights are."""
        return self.shape is not None and self.shape.weights == "ternary"

    @property
    def max_context(self) -> int:
        """The longest sequence that the model takes. A phase may train on shorter ones, and `context` is then that."""
        return max(self.context, self.parent_context)


@dataclass
class Plan:
    """The specs of a project's stages. In `specs`, each stage comes after all the stages that it needs."""

    params: Params
    lock: Lock
    store: StoreContents
    """It is listed once, and only if some stage's files are gone."""
    specs: dict[str, Spec] = field(default_factory=dict)
    models: dict[str, ModelInfo] = field(default_factory=dict)
    vocab_sizes: dict[str, int | None] = field(default_factory=dict)
    """By tokenizer. None while a remote one is not pinned."""
    warnings: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Shown by `lehr plan` alone."""
    kept: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By stage, the values that stand in for today's defaults, for the work that an earlier lehr began."""
    checked: set[tuple[Any, ...]] = field(default_factory=set)
    """The files whose first examples have been read, and how."""
    on_cluster: Callable[[], bool] = field(default=lambda: False)
    """Whether Snakemake submits the jobs to a cluster. It knows only once it has read the rules."""

    def add(self, spec: Spec) -> Need:
        """Add a stage, and return the `Need` by which another stage can depend on it."""
        if self.lock.absent.keys() & spec.files:
            spec = self._as_stored(spec)
        self.specs[spec.id] = spec
        return Need(spec.id)

    def _as_stored(self, spec: Spec) -> Spec:
        """Return the spec of an older revision's result, if there is one. Without its files, a stage cannot run."""
        published = artefact_if_any(self.lock.project.folder(spec.id))
        results = [each for each in (published, *self.store.results(spec.id)) if each]
        stored = [Spec.from_essence(each.manifest["spec"]) for each in results]
        alike = [each for each in stored if each.is_like(spec)]
        if not alike or any(each.revision == spec.revision for each in alike):
            return spec
        old = alike[0]
        if not all(need.stage in self.specs for need in old.needs.values()):
            return spec
        self.warnings.append(
            f"{spec.id}: an earlier lehr built this, with a fault that is fixed (see CHANGELOG.md). It serves as it "
            "is, since the files to build it from are gone."
        )
        return replace(spec, revision=old.revision, settings=old.settings, needs=old.needs, files=old.files)

    def gate(self, stage: str, rule: str, needs: dict[str, Need]) -> Need:
        """Add a gate: a cheap stage that records which of all the sources or shards `stage` reads.

        dvc.yaml cannot list those as dependencies. So there the gate depends on them all, and `stage` on its record.
        """
        return self.add(Spec.new(f"gates/{stage}", "gate", needs=needs, rule=rule))


def problem(key: str, message: str) -> LehrError:
    """Return the error for a wrong setting. `key` is its dotted path in params.yaml."""
    return LehrError(f"params.yaml: {key}: {message}")


def require(key: str, name: str, what: str, choices: Iterable[str]) -> None:
    """Check that the `name` given at `key` is among `choices`. `what` is the error's noun for them, such as "model"."""
    names = list(choices)
    if name not in names:
        raise problem(key, f"there is no {what} '{name}'. {nearest(name, names)}")
