"""The table of stage kinds. The plan, the runner, `lehr smoke` and the tests of both engines all read it.

A new kind takes a row here, a module in `stages/`, a spec in `plan/`, a rule in workflow/rules/ and a stage in
dvc.yaml. tests/pipeline/test_kinds.py fails while one of them is missing.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class StageKind:
    """A kind of work, which one module does for any number of stages."""

    name: str
    """The name of its module. It is in every fingerprint, so it can never change."""
    revision: int
    """Raise this when a fault is fixed. Stored results are then built again, but for those that a migration spares."""
    folder: str | None
    """The folder under results/ that holds its stages. The report's files lie in results/ itself."""
    sections: tuple[str, ...]
    """The sections of params.yaml that hold its settings."""
    rules: tuple[str, ...]
    """The Snakemake rules that run it. Projects hold copies of the rules, so these names can never change."""
    trains: bool = False
    """Whether it runs the training loop. Such work can resume, and `lehr gc` asks before it deletes any."""

    @property
    def module(self) -> str:
        """The module whose `run(context)` does the work."""
        return f"lehr.pipeline.stages.{self.name}"


KINDS = {
    kind.name: kind
    for kind in (
        StageKind("source", 2, "sources", sections=("sources",), rules=("source",)),
        StageKind("media", 1, "sources", sections=("sources", "media"), rules=("source",)),
        StageKind("gate", 1, "gates", sections=(), rules=("tokenizer_gate", "mixture_gate")),
        StageKind("tokenizer", 1, "tokenizers", sections=("tokenizers",), rules=("tokenizer",)),
        StageKind("audit", 1, "audits", sections=("tokenizers",), rules=("audit",)),
        StageKind("shards", 1, "shards", sections=(), rules=("shards",)),
        StageKind("captions", 1, "shards", sections=(), rules=("shards",)),
        StageKind("codec", 1, "codecs", sections=("media",), rules=("codec",)),
        StageKind(
            "pretrain",
            1,
            "models",
            sections=("runs", "cooldowns", "phases"),
            rules=("pretrain", "cooldown", "phase"),
            trains=True,
        ),
        StageKind("pretrained", 2, "models", sections=("pretrained",), rules=("pretrained",)),
        StageKind("sft", 2, "models", sections=("sft",), rules=("sft",), trains=True),
        StageKind("dpo", 2, "models", sections=("dpo",), rules=("dpo",), trains=True),
        StageKind("evaluate", 3, "evals", sections=("evals", "report"), rules=("evaluate",)),
        StageKind("export", 2, "exports", sections=("exports",), rules=("export",)),
        StageKind("report", 4, None, sections=("report",), rules=("report",)),
    )
}

RESULT_FOLDERS = sorted({kind.folder for kind in KINDS.values() if kind.folder is not None})
STAGE_SECTIONS = list(dict.fromkeys(section for kind in KINDS.values() for section in kind.sections))
