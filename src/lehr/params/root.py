"""The whole of params.yaml, and what each model's entry inherits from the rest of it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, create_model, field_validator, model_validator

from lehr.params.base import KeyProblem, Name, Settings, merged
from lehr.params.data import Source, TokenizerSettings
from lehr.params.export import Export
from lehr.params.methods import METHODS, FineTune
from lehr.params.modalities import MODALITIES, Media
from lehr.params.results import Eval, Report
from lehr.params.runtime import Runtime
from lehr.params.training import Cooldown, Phase, Pretrained, Run, Training

ModelEntry = Run | Cooldown | Phase | Pretrained | FineTune
MODEL_SECTIONS = ("runs", "cooldowns", "phases", "pretrained", *METHODS)
_FROM_ANOTHER_MODEL = ("cooldowns", "phases", *METHODS)
_HOW_TO_TRAIN = {
    *("tokens", "batch_tokens", "optimizer", "schedule", "short_context", "sampled_softmax"),
    *("dropout", "embedding_dropout", "average_weights"),
}

Values = dict[str, Any]
_Entries = dict[tuple[str, Any], Values]
"""Each model's entry, by its section and its name."""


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
        below = merged(fallbacks, from_defaults(defaults, section, written))
        entry = type(entries[name]).model_validate(merged(below, written, replace=("mixture",)))
        return self.model_copy(update={section: entries | {name: entry}})

    def fine_tunes(self) -> dict[str, FineTune]:
        """The entries of every fine-tuning method, by name."""
        return {name: entry for section in METHODS for name, entry in getattr(self, section).items()}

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
    models = _entries_with_defaults(values)
    result = dict(values)
    for (section, name), entry in models.items():
        runtime = _block(values.get("runtime"))
        if section != "pretrained":
            runtime = merged(runtime, _passed_down(_lineage(models, section, name), values))
        whole = merged({"runtime": runtime}, entry)
        if whole["runtime"] is None and section in _FROM_ANOTHER_MODEL:  # `runtime:` with nothing after it.
            whole["runtime"] = runtime
        result[section] = result[section] | {name: whole}
    return result


def _entries_with_defaults(values: Values) -> _Entries:
    """Return every model's entry, with all of `defaults` that it takes, except for `runtime`."""
    written: _Entries = {}
    for section in MODEL_SECTIONS:
        for name, entry in _block(values.get(section)).items():
            if isinstance(entry, dict | None):
                written[section, name] = entry or {}

    downloads = [entry for (section, _), entry in written.items() if section == "pretrained"]
    defaults = _block(values.get("defaults"))
    models: _Entries = {}
    for (section, name), entry in written.items():
        taken = from_defaults(defaults, section, entry)
        # Beside runs, `defaults` says how to train a new model. Its rates would wreck a download, and suit no adapter.
        if section == "phases" and values.get("runs"):
            oldest = _lineage(written, section, name)[0]
            if (taken | entry).get("recipe", "auto") and any(oldest is download for download in downloads):
                taken = {key: value for key, value in taken.items() if key not in _HOW_TO_TRAIN}
            if entry.get("method") == "lora" or entry.get("moments", "fp32") != "fp32":
                taken.pop("optimizer", None)
        models[section, name] = merged(taken, entry, replace=("mixture",))
    return models


def from_defaults(defaults: Values, section: str, entry: Values) -> Values:
    """Return those settings of `defaults` that an entry of some section can take, but for `runtime`."""
    taken = {key: value for key, value in defaults.items() if key != "runtime"}
    if section != "phases":
        return taken if section == "runs" else {}
    taken = {key: value for key, value in taken.items() if key in Training.model_fields and key != "branch_points"}
    if taken.get("recipe") == "scaled":  # It is for new models.
        del taken["recipe"]
    if entry.get("epochs"):
        taken.pop("tokens", None)
    return taken


def _lineage(models: _Entries, section: str, name: Any) -> list[Values]:
    """List the entries of a model and of its ancestors, oldest first. The plan reports a missing one, or a circle."""
    keys = [(section, name)]
    while section in _FROM_ANOTHER_MODEL:
        entry = models[section, name]
        origin = entry.get("from", entry.get("origin"))
        parent = next((key for key in models if key[1] == origin and key not in keys), None)
        if parent is None:
            break
        keys.insert(0, parent)
        section, name = parent
    return [models[key] for key in keys]


def _passed_down(lineage: list[Values], values: Values) -> Values:
    """Return the `runtime` that reaches the last model of a lineage, without settings that it cannot run with."""
    runtime = _block(_block(values.get("defaults")).get("runtime"))
    for count, entry in enumerate(lineage, 1):
        own = _block(entry.get("runtime"))
        if count > 1:
            unusable = _unusable(merged(runtime, own), lineage[:count], _block(values.get("sources")))
            runtime = {key: value for key, value in runtime.items() if key not in unusable}
        runtime = merged(runtime, own)
    return runtime


def _unusable(runtime: Values, lineage: list[Values], sources: Values) -> set[str]:
    """Return the keys that a model does not inherit, because they would stop it. Those that it sets itself stay."""
    keys = set()
    nodes = runtime.get("nodes", 1)
    hosts = runtime.get("hosts")
    # The two disagree when a model sets one of them, and inherits the other.
    if isinstance(hosts, list) and hosts and nodes not in (1, len(hosts)):
        keys |= {"nodes", "hosts"}

    # FSDP cannot shard any of these.
    ternary = _block(lineage[0].get("model")).get("weights") == "ternary"
    has_adapters = any(_trains_on_media(entry, sources) for entry in lineage)
    eight_bit = lineage[-1].get("moments") == "8bit"
    if runtime.get("parallelism") == "fsdp" and (ternary or has_adapters or eight_bit):
        keys.add("parallelism")
    return keys


def _trains_on_media(entry: Values, sources: Values) -> bool:
    mixture = _block(entry.get("mixture"))
    if not mixture and len(sources) == 1:  # A project's only source needs no naming.
        mixture = sources
    return any(_block(sources.get(name)).get("kind") in MODALITIES for name in mixture)


def _block(value: Any) -> Values:
    return value if isinstance(value, dict) else {}
