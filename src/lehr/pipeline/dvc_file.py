"""dvc.yaml, which `lehr init` and `lehr init --update` write from the table of kinds.

DVC reads the file before lehr's first stage runs, so lehr cannot add to it as it can to the Snakemake rules. A file
from another release, or with the owner's edits, runs for as long as it has the stages that params.yaml needs.
"""

import io
import re
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, CommentedMap

from lehr.disk import digest, write_text
from lehr.migrations.workflow_files import DVC_CHECKSUMS, name_defaults_file
from lehr.params.load import read_yaml
from lehr.params.root import Params
from lehr.pipeline.kinds import LOOPED_SECTIONS, LOOPS, RESULT_FOLDERS, RULES, Loop
from lehr.pipeline.project import MANIFEST, REPORT_FOLDERS, VERSIONED_BY_GIT, WITH_NEEDS, Project

DVC_FILE = "dvc.yaml"
DEFAULTS_FILE = "workflow/delete-the-empty-section-from-params.yaml"
UPDATE_ADVICE = "Run `lehr init --update`, with --force if you have changed or removed lehr's lines there."

_FRAME = f"""\
# lehr's pipeline, for DVC. Edit params.yaml, then run `dvc repro`, or try a change with `dvc exp run -S key=value`.
# The Snakefile is the same pipeline for Snakemake, and either engine reuses what the other built.
#
# `plan` writes one spec file a stage, and each stage depends on its own. So a change to params.yaml reruns only
# the stages whose specs it changes.
#
# `lehr init --update` renews lehr's stages here, unless you have changed one of them. You can add your own.
vars:
  # Any section may be missing from params.yaml. This file gives each a default, and says why it has such a name.
  - {DEFAULTS_FILE}
  # `src` comes first so that an experiment in a temporary copy of lehr's checkout runs that copy's code.
  - env: PYTHONPATH=src:$PYTHONPATH

stages:

metrics: [results/metrics.json]

plots:
  - Training loss:
      template: workflow/plots/lines.json
      x: tokens
      y: {{results/curves.csv: loss}}
  - Bits per byte by compute:
      template: workflow/plots/scatter.json
      x: flops
      y: {{results/scaling.csv: bpb}}
"""
_DEFAULTS_HEADER = """\
# dvc.yaml loops over these sections, and any of them may be missing from params.yaml.
# A section with nothing after its colon makes DVC stop before lehr can explain. DVC's message quotes this file's name,
# so the name gives the cure.
"""
_COMMENTED_KEY = re.compile(r"^(?P<comment>(?: *#.*\n+)+)(?P<key>(?:  )?[\w-]+:)", re.MULTILINE)
Stages = dict[str, Any]


def stages_from_table() -> Stages:
    """Return lehr's entries under `stages`, by name."""
    plan = {
        "cmd": "${env} python -m lehr.stage plan",
        "always_changed": True,
        "params": [{"params.yaml": None}],
        "outs": [".plan/specs"],
    }
    report = {
        "cmd": "${env} python -m lehr.stage report",
        "deps": [".plan/specs/report.json", *(f"results/{folder}" for folder in RESULT_FOLDERS)],
        "outs": [
            *(f"results/{name}" for name in (MANIFEST, "dashboard.html", *REPORT_FOLDERS)),
            *({f"results/{name}": {"cache": False}} for name in VERSIONED_BY_GIT),
        ],
    }
    stages: Stages = {"plan": plan, **{name: _stage(loop) for name, loop in LOOPS.items()}, "report": report}
    plan["meta"] = {"checksum": digest(str(stages))}  # By this, a later release can tell whether they were edited.
    return stages


def _stage(loop: Loop) -> dict[str, Any]:
    uses_torchrun = RULES[loop.rule].takes == "torchrun"
    option = f"{WITH_NEEDS} " if loop.builds_its_model else ""
    launcher = f"-m lehr.launch {option}torchrun $(cat .plan/launch/{loop.id}.args) " if uses_torchrun else ""
    body: dict[str, Any] = {
        "cmd": f"${{env}} python {launcher}-m lehr.stage {loop.id}",
        "deps": [f".plan/specs/{loop.id}.json", *(f"results/{need}" for need in loop.needs)],
        "outs": [f"results/{loop.id}"],
    }
    if loop.builds_its_model:
        body["always_changed"] = True
    if isinstance(loop.over, dict):
        return {"matrix": {variable: f"${{{section}}}" for variable, section in loop.over.items()}, **body}
    return {"foreach": f"${{{loop.over}}}" if isinstance(loop.over, str) else loop.over, "do": body}


def write_dvc_file(root: Path) -> None:
    """Write dvc.yaml with today's stages. What else it has stays, and so do its line ends."""
    file = root / DVC_FILE
    earlier = file.read_text(encoding="utf-8-sig") if file.exists() else ""
    line_end = "\r\n" if earlier and b"\r\n" in file.read_bytes() else "\n"
    yaml = YAML()
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.width = 1000  # A command stays on one line.
    yaml.preserve_quotes = True
    document = yaml.load(earlier) or yaml.load(_FRAME)
    name_defaults_file(document.setdefault("vars", yaml.load(_FRAME)["vars"]), DEFAULTS_FILE)

    stages = CommentedMap(stages_from_table())
    for name in list(stages)[1:]:
        stages.yaml_set_comment_before_after_key(name, before="\n")
    stages.update({name: stage for name, stage in (document.get("stages") or {}).items() if not _is_lehrs(name, stage)})
    document["stages"] = stages
    stream = io.StringIO()
    yaml.dump(document, stream)
    text = stream.getvalue()
    # ruamel.yaml ties a comment to the line before it, and so drops those that follow one of lehr's stages.
    for comment, key in _COMMENTED_KEY.findall(earlier):
        if comment.strip() not in text:
            text = text.replace(f"\n{key}", f"\n\n{comment}{key}", 1)
    _add_defaults(root / DEFAULTS_FILE)
    write_text(file, text.replace("\n", line_end))


def _add_defaults(file: Path) -> None:
    if not file.exists():
        write_text(file, _DEFAULTS_HEADER)
    present = read_yaml(file)
    lacking = [f"{section}: {{}}" for section in LOOPED_SECTIONS if section not in present]
    if lacking:
        write_text(file, "\n".join([*file.read_text(encoding="utf-8").splitlines(), *lacking, ""]))


def lehrs_stages(root: Path) -> Stages:
    """Return the stages of a project's dvc.yaml that are not the owner's own."""
    stages = read_yaml(root / DVC_FILE, anchors=True).get("stages") or {}
    return {name: stage for name, stage in stages.items() if _is_lehrs(name, stage)}


def _is_lehrs(name: str, stage: Any) -> bool:
    """Whether a stage has the name of one of lehr's or, as it may have been renamed, the command."""
    return name in ("plan", *LOOPS, "report") or "-m lehr.stage " in str(stage)


def are_edited(stages: Stages) -> bool:
    """Whether the owner has changed lehr's stages. Their layout does not count, since `dvc stage add` changes that."""
    plan = dict(stages.get("plan") or {})
    recorded = plan.pop("meta", None)
    checksum = digest(str(stages | {"plan": plan}))
    return recorded != {"checksum": checksum} and checksum not in DVC_CHECKSUMS


def dvc_problems(project: Project, params: Params) -> list[str]:
    """Say what stops DVC, though Snakemake may run. For a stage that dvc.yaml lacks, DVC would fail only at the end."""
    if not (project.root / DVC_FILE).is_file():
        return []
    stages = lehrs_stages(project.root)
    written = read_yaml(project.root / "params.yaml")
    problems = [
        f"params.yaml: {section}: is empty, which DVC refuses. Delete the line, or write `{section}: {{}}`."
        for section in LOOPED_SECTIONS
        if written.get(section, {}) is None and f"${{{section}}}" in str(stages)
    ]
    for name, loop in LOOPS.items():
        entries = [list(getattr(params, section)) for section in loop.sections]
        if all(entries) and name not in stages and not any(_runs(stage, loop) for stage in stages.values()):
            stage = loop.id.replace("${key}", entries[0][0]) if entries else loop.id
            problems.append(f"params.yaml needs the stage {stage}, and dvc.yaml has no `{name}`. {UPDATE_ADVICE}")
    return problems


def _runs(stage: Any, loop: Loop) -> bool:
    """Whether a stage does a loop's work, under any name and with any edits."""
    parts = [f"-m lehr.stage {loop.id}", *(f"${{{section}}}" for section in loop.sections)]
    return all(part in str(stage) for part in parts)
