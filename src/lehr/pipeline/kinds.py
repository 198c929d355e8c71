"""The table of stage kinds. The plan and the runner read it, and the Snakemake rules and dvc.yaml are made from it.

A new kind takes a row here, a module in `stages/` and a spec in `plan/`. A training method needs none of these, since
its row comes from `lehr.params.methods`. Users type the names of rules and of DVC stages, and dvc.lock holds the
latter, so neither can change.
"""

from dataclasses import dataclass
from typing import Literal

from lehr.params.methods import METHODS, Method


@dataclass(frozen=True)
class Loop:
    """An entry of dvc.yaml, which DVC expands into one stage for each item."""

    over: str | list[str] | dict[str, str]
    """A section of params.yaml, a list of items, or for a matrix, sections by the names of their variables."""
    id: str
    """The id of each stage, in DVC's variables."""
    needs: tuple[str, ...] = ()
    """The folders under results/ that hold all that such a stage may need."""
    name: str = ""
    """Its name in dvc.yaml, where that is not its rule's."""

    @property
    def sections(self) -> list[str]:
        """The sections of params.yaml that it loops over."""
        if isinstance(self.over, dict):
            return list(self.over.values())
        return [self.over] if isinstance(self.over, str) else []


@dataclass(frozen=True)
class Rule:
    """How both engines run a group of stages. A spec has the rule of its kind's name, unless it names another."""

    name: str
    description: str
    loops: list[Loop]
    takes: Literal["one core", "all cores", "a model's memory", "torchrun"]
    priority: int = 2
    """Snakemake starts the highest first. Data has 2, since a job that needs every core would wait for as long as
    smaller ones keep starting. Long jobs that others wait for have 1, and those with 0 fill the cores that are left."""


@dataclass(frozen=True)
class StageKind:
    """A kind of work, which one module does for any number of stages."""

    name: str
    """It is in every fingerprint, so it can never change."""
    revision: int
    """Raise this when a fault is fixed. Stored results are then built again, but for those that a migration spares."""
    folder: str | None
    """The folder under results/ that holds its stages. The report's files lie in results/ itself."""
    rules: tuple[Rule, ...] = ()
    """Empty for a kind that runs by another kind's rule, and for the report, which is the same in every project."""
    trains: bool = False
    """Whether it runs the training loop. Such work can resume, and `lehr gc` asks before it deletes any."""
    own_module: str = ""
    """Its `module`, where that is not the one of its name in `stages/`."""

    @property
    def module(self) -> str:
        """The module whose `run(context)` does the work."""
        return self.own_module or f"lehr.pipeline.stages.{self.name}"


_MODEL = "models/${key}"
_PARENT = "models/${item.from}"
_GATE = "gates/models/${key}"
_ALL_DATA = ("codecs", "sources", "tokenizers", "shards")

_SOURCE = Rule("source", "Read a source, and split it.", [Loop("sources", "sources/${key}")], "all cores")
_TOKENIZER_GATE = Rule(
    "tokenizer_gate",
    "Record the sources that a tokenizer trains on.",
    [Loop("tokenizers", "gates/tokenizers/${key}", ("sources",))],
    "one core",
)
_TOKENIZER = Rule(
    "tokenizer",
    "Train or fetch a tokenizer.",
    [Loop("tokenizers", "tokenizers/${key}", ("gates/tokenizers/${key}",))],
    "all cores",
)
_AUDIT = Rule(
    "audit",
    "Report how well a tokenizer suits each source and language.",
    [Loop("tokenizers", "audits/tokenizers/${key}", ("tokenizers/${key}", "sources"))],
    "one core",
)
_SHARDS = Rule(
    "shards",
    "Tokenise a source.",
    [
        Loop(
            {"tokenizer": "tokenizers", "source": "sources"},
            "shards/${item.tokenizer}/${item.source}",
            ("tokenizers/${item.tokenizer}", "sources/${item.source}"),
        ),
        Loop(
            {"model": "pretrained", "source": "sources"},
            "shards/${item.model}.model/${item.source}",
            ("models/${item.model}", "sources/${item.source}"),
            name="pretrained_shards",
        ),
    ],
    "all cores",
)
_CODEC = Rule(
    "codec",
    "Fit the audio quantiser or the video encoder.",
    [Loop(["audio", "video"], "codecs/${item}", ("sources",))],
    "one core",
)
_MIXTURE_GATE = Rule(
    "mixture_gate",
    "Record the shards of a model's mixture, and keep held-out text out of it.",
    [Loop("runs", _GATE, _ALL_DATA), Loop("phases", _GATE, _ALL_DATA, name="phase_gate")],
    "all cores",
)
_PRETRAIN = Rule("pretrain", "Train a model from scratch.", [Loop("runs", _MODEL, (_GATE,))], "torchrun", priority=1)
_COOLDOWN = Rule(
    "cooldown",
    "Decay the learning rate from a trunk's branch point.",
    [Loop("cooldowns", _MODEL, (_PARENT, "gates/models/${item.from}"))],
    "torchrun",
    priority=0,
)
_PHASE = Rule(
    "phase",
    "Train a model on, with another mixture.",
    [Loop("phases", _MODEL, (_PARENT, _GATE))],
    "torchrun",
    priority=1,
)
_PRETRAINED = Rule(
    "pretrained", "Bring in a model from the Hub or a folder.", [Loop("pretrained", _MODEL)], "a model's memory"
)
_EXPORT = Rule(
    "export",
    "Write a model in the formats that other tools load.",
    [Loop("exports", "exports/${key}", (_PARENT, "evals/${item.from}"))],
    "a model's memory",
)


def _kind_of(method: Method) -> StageKind:
    other_models = [f"models/${{item.{setting}}}" for setting in method.other_models]
    loop = Loop(method.name, _MODEL, (_PARENT, *other_models))
    rule = Rule(method.name, method.description, [loop], "torchrun", priority=1)
    return StageKind(method.name, method.revision, "models", (rule,), trains=True, own_module=method.module)


_MODEL_KINDS = (
    StageKind("pretrain", 1, "models", (_PRETRAIN, _COOLDOWN, _PHASE), trains=True),
    StageKind("pretrained", 2, "models", (_PRETRAINED,)),
    *map(_kind_of, METHODS.values()),
)
_MODEL_SECTIONS = [loop.sections[0] for kind in _MODEL_KINDS for rule in kind.rules for loop in rule.loops]
_EVALUATE = Rule(
    "evaluate",
    "Score a model.",
    [
        Loop(section, "evals/${key}", (_MODEL, "sources", "shards"), name=f"evaluate_{section.removesuffix('s')}")
        for section in _MODEL_SECTIONS
    ],
    "torchrun",
    priority=0,
)

KINDS = {
    kind.name: kind
    for kind in (
        StageKind("source", 2, "sources", (_SOURCE,)),
        StageKind("media", 1, "sources"),
        StageKind("gate", 1, "gates", (_TOKENIZER_GATE, _MIXTURE_GATE)),
        StageKind("tokenizer", 1, "tokenizers", (_TOKENIZER,)),
        StageKind("audit", 1, "audits", (_AUDIT,)),
        StageKind("shards", 1, "shards", (_SHARDS,)),
        StageKind("captions", 1, "shards"),
        StageKind("codec", 1, "codecs", (_CODEC,)),
        *_MODEL_KINDS,
        StageKind("evaluate", 3, "evals", (_EVALUATE,)),
        StageKind("export", 2, "exports", (_EXPORT,)),
        StageKind("report", 4, None),
    )
}

RULES = {rule.name: rule for kind in KINDS.values() for rule in kind.rules}
RESULT_FOLDERS = sorted({kind.folder for kind in KINDS.values() if kind.folder is not None})
LOOPED_SECTIONS = list({section: None for rule in RULES.values() for loop in rule.loops for section in loop.sections})
"""The sections of params.yaml whose entries are stages."""
STAGE_SECTIONS = [*LOOPED_SECTIONS, "media", "evals", "report"]
"""Those, and the other sections that hold stages' settings."""
