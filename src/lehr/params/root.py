"""The whole of params.yaml."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Self

from pydantic import Field, create_model, field_validator, model_validator

from lehr.params.base import KeyProblem, Name, Settings, merged
from lehr.params.data import Source, TokenizerSettings
from lehr.params.inheritance import MODEL_SECTIONS, from_defaults, inherit
from lehr.params.methods import METHODS, FineTune
from lehr.params.modalities import Media
from lehr.params.results import Eval, Report
from lehr.params.runtime import Runtime
from lehr.params.training import Cooldown, Phase, Run
from lehr.params.tuning import Export, Pretrained

ModelEntry = Run | Cooldown | Phase | Pretrained | FineTune


class _Sections(Settings):
    """The sections of params.yaml, but for those of the fine-tuning methods."""

    runtime: Runtime = Runtime()
    """How to run. Changing it recomputes nothing."""
    plugins: list[str] = []
    """Python files of your own mixers, feed-forwards, optimiser rules, objectives and text filters, to run."""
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
    """Any model, trained on with another mixture, schedule or frozen parts."""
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
