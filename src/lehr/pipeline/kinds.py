"""The kinds of stage, the Snakemake rules that run them, and their entries in dvc.yaml.

A new kind takes a row in each of the three tables, a module in `stages/` and a spec in `plan/`. A training method needs
none of these, since its rows come from `lehr.params.methods`. Users type the names of rules and of DVC stages, and
dvc.lock holds the latter, so neither can change.
"""

from typing import Literal, NamedTuple

from lehr.params.methods import METHODS


class StageKind(NamedTuple):
    """A kind of work, which one module does for any number of stages."""

    name: str
    """It is in every fingerprint, so it can never change."""
    revision: int
    """Raise this when a fault is fixed. Stored results are then built again, but for those that a migration spares."""
    folder: str | None
    """The folder under results/ that holds its stages. The report's files lie in results/ itself."""
    trains: bool = False
    """Whether it runs the training loop. Such work can resume, and `lehr gc` asks before it deletes any."""
    own_module: str = ""
    """Its `module`, where that is not the one of its name in `stages/`."""

    @property
    def module(self) -> str:
        """The module whose `run(context)` does the work."""
        return self.own_module or f"lehr.pipeline.stages.{self.name}"


class Rule(NamedTuple):
    """How a group of stages is run. A spec has the rule of its kind's name, unless it names another.

    Projects may have a copy of lehr.smk, which reads these fields.
    """

    name: str
    takes: Literal["one core", "all cores", "torchrun"]
    priority: int
    """Snakemake starts the highest first. Data has 2, since a job that needs every core would wait for as long as
    smaller ones keep starting. Long jobs that others wait for have 1, and those with 0 fill the cores that are left."""
    description: str


class Loop(NamedTuple):
    """An entry of dvc.yaml, which DVC expands into one stage for each item."""

    rule: str
    over: str | list[str] | dict[str, str]
    """A section of params.yaml, a list of items, or for a matrix, sections by the names of their variables."""
    id: str
    """The id of each stage, in DVC's variables."""
    needs: list[str]
    """The folders under results/ that hold all that such a stage may need."""
    builds_its_model: bool = False
    """Whether it may need a model that DVC cannot be told of. It then always runs, and `lehr.launch` builds that."""

    @property
    def sections(self) -> list[str]:
        """The sections of params.yaml that it loops over."""
        if isinstance(self.over, dict):
            return list(self.over.values())
        return [self.over] if isinstance(self.over, str) else []


_KINDS = (
    StageKind("source", 2, "sources"),
    StageKind("media", 1, "sources"),
    StageKind("gate", 1, "gates"),
    StageKind("tokenizer", 1, "tokenizers"),
    StageKind("audit", 1, "audits"),
    StageKind("shards", 1, "shards"),
    StageKind("captions", 1, "shards", own_module="lehr.pipeline.stages.media"),
    StageKind("codec", 1, "codecs", own_module="lehr.pipeline.stages.media"),
    StageKind("pretrain", 1, "models", trains=True),
    StageKind("pretrained", 2, "models"),
    StageKind("synthetic", 1, "synthetic"),
    *(StageKind(name, row.revision, "models", trains=True, own_module=row.module) for name, row in METHODS.items()),
    StageKind("evaluate", 3, "evals"),
    StageKind("export", 2, "exports"),
    StageKind("report", 4, None),
)
KINDS = {kind.name: kind for kind in _KINDS}

# The report's rule and DVC stage are the same in every project, and are written out in lehr.smk and `dvc_file`.
_RULES = (
    Rule("source", "all cores", 2, "Read a source, and split it."),
    Rule("tokenizer_gate", "one core", 2, "Record the sources that a tokenizer trains on."),
    Rule("tokenizer", "all cores", 2, "Train or fetch a tokenizer."),
    Rule("audit", "one core", 2, "Report how well a tokenizer suits each source and language."),
    Rule("shards", "all cores", 2, "Tokenise a source."),
    Rule("codec", "one core", 2, "Fit the audio quantiser or the video encoder."),
    Rule("mixture_gate", "all cores", 2, "Record the shards of a model's mixture, and keep held-out text out of it."),
    Rule("pretrain", "torchrun", 1, "Train a model from scratch."),
    Rule("cooldown", "torchrun", 0, "Decay the learning rate from a trunk's branch point."),
    Rule("phase", "torchrun", 1, "Train a model on, with another mixture."),
    Rule("pretrained", "one core", 2, "Bring in a model from the Hub or a folder."),
    Rule("synthetic", "torchrun", 1, "Have a teacher write examples from a source."),
    *(Rule(name, "torchrun", 1, method.description) for name, method in METHODS.items()),
    Rule("evaluate", "torchrun", 0, "Score a model."),
    Rule("export", "one core", 2, "Write a model in the formats that other tools load."),
)
RULES = {rule.name: rule for rule in _RULES}

_MODEL = "models/${key}"
_PARENT = "models/${item.from}"
_GATE = "gates/models/${key}"
_ALL_DATA = ["codecs", "sources", "tokenizers", "shards"]
_SCORED = [_MODEL, "sources", "shards", "synthetic"]
LOOPS = {
    "source": Loop("source", "sources", "sources/${key}", []),
    "tokenizer_gate": Loop("tokenizer_gate", "tokenizers", "gates/tokenizers/${key}", ["sources"]),
    "tokenizer": Loop("tokenizer", "tokenizers", "tokenizers/${key}", ["gates/tokenizers/${key}"]),
    "audit": Loop("audit", "tokenizers", "audits/tokenizers/${key}", ["tokenizers/${key}", "sources"]),
    "shards": Loop(
        "shards",
        {"tokenizer": "tokenizers", "source": "sources"},
        "shards/${item.tokenizer}/${item.source}",
        ["tokenizers/${item.tokenizer}", "sources/${item.source}"],
    ),
    "pretrained_shards": Loop(
        "shards",
        {"model": "pretrained", "source": "sources"},
        "shards/${item.model}.model/${item.source}",
        ["models/${item.model}", "sources/${item.source}"],
    ),
    "codec": Loop("codec", ["audio", "video"], "codecs/${item}", ["sources"]),
    "mixture_gate": Loop("mixture_gate", "runs", _GATE, _ALL_DATA),
    "phase_gate": Loop("mixture_gate", "phases", _GATE, _ALL_DATA),
    "pretrain": Loop("pretrain", "runs", _MODEL, [_GATE]),
    "cooldown": Loop("cooldown", "cooldowns", _MODEL, [_PARENT, "gates/models/${item.from}"]),
    "phase": Loop("phase", "phases", _MODEL, [_PARENT, _GATE]),
    "pretrained": Loop("pretrained", "pretrained", _MODEL, []),
    # `teacher` may be a URL, which is no path under results/.
    "synthetic": Loop("synthetic", "synthetic", "synthetic/${key}", ["sources/${item.source}"], builds_its_model=True),
    **{
        name: Loop(
            name, name, _MODEL, [_PARENT, "synthetic", *(f"models/${{item.{key}}}" for key in method.other_models)]
        )
        for name, method in METHODS.items()
    },
    **{
        f"evaluate_{section.removesuffix('s')}": Loop("evaluate", section, "evals/${key}", _SCORED)
        for section in ("runs", "cooldowns", "phases", "pretrained", *METHODS)
    },
    "export": Loop("export", "exports", "exports/${key}", [_PARENT, "evals/${item.from}"]),
}
"""By their names in dvc.yaml."""

RESULT_FOLDERS = sorted({kind.folder for kind in _KINDS if kind.folder is not None})
LOOPED_SECTIONS = list(dict.fromkeys(section for loop in LOOPS.values() for section in loop.sections))
"""The sections of params.yaml whose entries are stages."""
STAGE_SECTIONS = [*LOOPED_SECTIONS, "media", "evals", "report"]
"""Those, and the other sections that hold stages' settings."""
