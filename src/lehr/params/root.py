"""The whole of params.yaml, and what each model's entry inherits from the rest of it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, create_model, field_validator, model_validator

from lehr.params.base import KeyProblem, Name, Settings, merged
from lehr.params.data import Source, TokenizerSettings
from lehr.params.export import Export
from lehr.params.methods import METHODS, FineTune
from lehr.params.modalities import Media
from lehr.params.results import Eval, Report
from lehr.params.runtime import Runtime
from lehr.params.synthetic import Synthetic
from lehr.params.training import Cooldown, Phase, Pretrained, Run, Training

ModelEntry = Run | Cooldown | Phase | Pretrained | FineTune
MODEL_SECTIONS = ("runs", "cooldowns", "phases", "pretrained", *METHODS)
_FROM_ANOTHER_MODEL = ("cooldowns", "phases", *METHODS)
_HOW_TO_TRAIN = {
    *("tokens", "batch_tokens", "optimizer", "schedule", "short_context", "sampled_softmax"),
    *("dropout", "embedding_dropout", "average_weights"),
}

Values = dict[str, Any]
_Place = tuple[str, Any]
"""A model's section and its name."""


class _Sections(Settings):
    """The sections of params.yaml, but for those of the fine-tuning methods."""

    runtime: Runtime = Runtime()
    """How to run. Changing it recomputes nothing."""
    plugins: list[str] = []
    """Python files of your own mixers, feed-forwards, optimiser rules, objectives and text filters."""
    sources: dict[Name, Source] = {}
    """The data. Each source's validation split is scored under its name."""
    media: Media = Media()
    """How images, audio and video are prepared."""
    tokenizers: dict[Name, TokenizerSettings] = {}
    """Tokenizers to train or fetch."""
    defaults: Run = Run()
    """What every run and phase starts from. Its `runtime` also reaches cooldowns and fine-tunes."""
    runs: dict[Name, Run] = {}
    """Models trained from scratch."""
    cooldowns: dict[Name, Cooldown] = {}
    """Decays that branch from a run or a phase."""
    phases: dict[Name, Phase] = {}
    """Continued pretraining of any model."""
    pretrained: dict[Name, Pretrained] = {}
    """Models from the Hub or a folder."""
    synthetic: dict[Name, Synthetic] = {}
    """Examples that a teacher writes from a source. Other sections name them as `synthetic://NAME`."""
    evals: dict[Name, Eval] = {}
    """Measurements beside the validation splits."""
    exports: dict[Name, Export] = {}
    """Models in the formats that other tools load."""
    report: Report = Report()
    """What the summary ranks by, fits and samples."""

    @model_validator(mode="before")
    @classmethod
    def _inherit(cls, values: Any) -> Any:
        return inherit(values) if isinstance(values, dict) else values

    @field_validator("plugins", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @model_validator(mode="after")
    def _one_model_a_name(self) -> Self:
        seen: dict[str, str] = {}
        for section, name, _ in self.models():
            # Folder names on macOS ignore case.
            if (other := seen.setdefault(name.lower(), f"{section}.{name}")) != f"{section}.{name}":
                raise KeyProblem(f"{section}.{name}", f"{other} has the same name, and every model needs its own.")
        return self

    def with_fallbacks(self, section: str, name: str, fallbacks: dict[str, Any]) -> Self:
        """Return these params with values under all that the user wrote for an entry, be it there or in `defaults`."""
        entries = getattr(self, section)
        written = entries[name].model_dump(by_alias=True, exclude_unset=True)
        defaults = self.defaults.model_dump(by_alias=True, exclude_unset=True)
        below = merged(fallbacks, _from_defaults(defaults, section, written, has_runs=bool(self.runs)))
        entry = type(entries[name]).model_validate(merged(below, written, replace=("mixture",)))
        return self.model_copy(update={section: entries | {name: entry}})

    def fine_tunes(self) -> dict[str, FineTune]:
        """The entries of every fine-tuning method, by name."""
        return {name: entry for section in METHODS for name, entry in getattr(self, section).items()}

    def entry(self, name: str) -> ModelEntry:
        """A model's entry, whichever section has it."""
        return next(entries[name] for section in MODEL_SECTIONS if name in (entries := getattr(self, section)))

    def models(self) -> Iterator[tuple[str, str, ModelEntry]]:
        """Every model's section, name and entry."""
        for section in MODEL_SECTIONS:
            for name, entry in getattr(self, section).items():
                yield section, name, entry


if TYPE_CHECKING:  # A type checker cannot follow `create_model`.
    Params = _Sections
else:
    Params = create_model(
        "Params",
        __base__=_Sections,
        __doc__="params.yaml, with `defaults` merged into each run and phase, and `runtime` into each model.",
        **{name: (dict[Name, row.settings], Field({}, description=row.description)) for name, row in METHODS.items()},
    )


def inherit(values: Values) -> Values:
    """Merge `defaults` into each run and phase, and put each model's whole `runtime` into its entry.

    A `runtime` starts as the top-level block. On top of that go, in order, that of `defaults`, those of the model's
    ancestors from the oldest on, and its own. A `pretrained` entry is not trained, and takes nothing from `defaults`.

    This works on the values as they were written, before any is checked. So it passes over whatever has the wrong type,
    and leaves that for the schema to report.
    """
    values = {key: value for key, value in values.items() if value is not None}
    defaults, has_runs = _block(values.get("defaults")), bool(values.get("runs"))
    written = {
        (section, name): entry or {}
        for section in MODEL_SECTIONS
        for name, entry in _block(values.get(section)).items()
        if isinstance(entry, dict | None)
    }
    for (section, name), entry in written.items():
        lineage = _lineage(written, section, name)
        taken = _from_defaults(defaults, section, entry, has_runs)
        # Beside runs, `defaults` says how to train a new model. Its rates would wreck a download.
        if has_runs and lineage[0][0] == "pretrained" and (taken | entry).get("recipe", "auto"):
            taken = {key: value for key, value in taken.items() if key not in _HOW_TO_TRAIN}
        whole = merged(taken, entry, replace=("mixture",))
        if isinstance(entry.get("runtime"), dict | None):
            start = {} if section == "pretrained" else _block(defaults.get("runtime"))
            passed_down = _passed_down(start, [_block(written[key].get("runtime")) for key in lineage])
            whole["runtime"] = merged(_block(values.get("runtime")), passed_down)
        values[section] = values[section] | {name: whole}
    return values


def _from_defaults(defaults: Values, section: str, entry: Values, has_runs: bool) -> Values:
    """Return those settings of `defaults` that an entry of some section can take, but for `runtime`."""
    if section not in ("runs", "phases"):
        return {}
    unsuited = {"runtime"}
    if section == "phases":
        unsuited |= {"branch_points", *(Run.model_fields.keys() - Training.model_fields.keys())}
        if defaults.get("recipe") == "scaled":  # It is for new models.
            unsuited.add("recipe")
        if entry.get("epochs"):
            unsuited |= {"tokens", "short_context"}
        if has_runs and entry.get("method") == "lora":  # The runs' rates and dropouts suit no adapter.
            unsuited |= {"optimizer", "dropout", "embedding_dropout"}
        if has_runs and entry.get("moments") == "8bit":  # Only AdamW has such moments.
            unsuited.add("optimizer")
    taken = {key: value for key, value in defaults.items() if key not in unsuited}
    if entry.get("lr", "auto") != "auto" and isinstance(taken.get("optimizer"), dict):
        taken["optimizer"] = taken["optimizer"] | {"lr": None}
    return taken


def _lineage(models: dict[_Place, Values], section: str, name: Any) -> list[_Place]:
    """List a model and its ancestors, oldest first. The plan reports a missing one, or a circle."""
    lineage = [(section, name)]
    while lineage[0][0] in _FROM_ANOTHER_MODEL:
        entry = models[lineage[0]]
        origin = entry.get("from", entry.get("origin"))
        parent = next((place for place in models if place[1] == origin and place not in lineage), None)
        if parent is None:
            break
        lineage.insert(0, parent)
    return lineage


def _passed_down(start: Values, runtimes: list[Values]) -> Values:
    """Merge a lineage's own `runtime` blocks onto `start`. The plan takes back an FSDP that a model cannot use."""
    runtime = merged(start, runtimes[0])
    for own in runtimes[1:]:
        nodes, hosts = (runtime | own).get("nodes", 1), (runtime | own).get("hosts")
        # The two disagree when a model sets one of them, and inherits the other.
        if isinstance(hosts, list) and hosts and nodes not in (1, len(hosts)):
            runtime = {key: value for key, value in runtime.items() if key not in ("nodes", "hosts")}
        runtime = merged(runtime, own)
    return runtime


def _block(value: Any) -> Values:
    return value if isinstance(value, dict) else {}
