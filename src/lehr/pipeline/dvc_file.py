"""dvc.yaml, which is written from the table of kinds.

DVC reads the file before lehr's first stage runs, so that stage cannot add to the pipeline that it is part of. If
another release wrote the file, the stage writes it anew and stops. A file in which the owner has changed one of lehr's
stages stays as it is, and runs for as long as it has the stages that params.yaml needs. A checksum tells the two apart.
"""

import io
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, CommentedMap

from lehr.disk import digest, write_text
from lehr.errors import LehrError
from lehr.migrations.workflow_files import DVC_CHECKSUMS, name_defaults_file
from lehr.params.load import read_yaml
from lehr.params.root import Params
from lehr.pipeline.kinds import LOOPED_SECTIONS, RESULT_FOLDERS, RULES, Loop, Rule
from lehr.pipeline.project import MANIFEST, REPORT_FOLDERS, VERSIONED_BY_GIT, Project
from lehr.pipeline.store.publishing import back_up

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
# lehr keeps its stages here up to date, until you change one of them. You can add your own.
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
    loops = {loop.name or rule.name: _stage(rule, loop) for rule in RULES.values() for loop in rule.loops}
    stages: Stages = {"plan": plan, **loops, "report": report}
    plan["meta"] = {"checksum": _checksum(stages)}
    return stages


def _stage(rule: Rule, loop: Loop) -> dict[str, Any]:
    launcher = f"-m lehr.launch torchrun $(cat .plan/launch/{loop.id}.args) " if rule.takes == "torchrun" else ""
    body = {
        "cmd": f"${{env}} python {launcher}-m lehr.stage {loop.id}",
        "deps": [f".plan/specs/{loop.id}.json", *(f"results/{need}" for need in loop.needs)],
        "outs": [f"results/{loop.id}"],
    }
    if isinstance(loop.over, dict):
        return {"matrix": {variable: f"${{{section}}}" for variable, section in loop.over.items()}, **body}
    return {"foreach": f"${{{loop.over}}}" if isinstance(loop.over, str) else loop.over, "do": body}


def _checksum(stages: Stages) -> str:
    """Hash stages by their content, which `dvc stage add` leaves alone. `meta` is where the hash itself goes."""
    return digest(str({name: {**(stage or {}), "meta": None} for name, stage in stages.items()}))


def write_dvc_file(root: Path) -> None:
    """Write dvc.yaml with today's stages. What else it has stays, and the earlier file is saved."""
    yaml = YAML()
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.width = 1000  # A command stays on one line.
    stages = CommentedMap(stages_from_table())
    if (root / DVC_FILE).exists():
        lehrs = _lehrs_stages(root)
        document = yaml.load(root / DVC_FILE) or yaml.load(_FRAME)
        back_up(root, DVC_FILE)
        stages.update({name: stage for name, stage in (document.get("stages") or {}).items() if name not in lehrs})
        name_defaults_file(document.setdefault("vars", yaml.load(_FRAME)["vars"]), DEFAULTS_FILE)
    else:
        document = yaml.load(_FRAME)
    for name in list(stages)[1:]:
        stages.yaml_set_comment_before_after_key(name, before="\n")
    document["stages"] = stages
    text = io.StringIO()
    yaml.dump(document, text)
    _add_defaults(root / DEFAULTS_FILE)
    write_text(root / DVC_FILE, text.getvalue())


def _add_defaults(file: Path) -> None:
    if not file.exists():
        write_text(file, _DEFAULTS_HEADER)
    present = read_yaml(file)
    lacking = [f"{section}: {{}}" for section in LOOPED_SECTIONS if section not in present]
    write_text(file, "\n".join([*file.read_text(encoding="utf-8").splitlines(), *lacking, ""]))


def _written_stages(root: Path) -> Stages:
    return read_yaml(root / DVC_FILE, anchors=True).get("stages") or {}


def _lehrs_stages(root: Path) -> Stages:
    """Return the stages of a project's dvc.yaml that are not the owner's own, even if they are renamed."""
    names = stages_from_table().keys()
    stages = _written_stages(root)
    return {name: stage for name, stage in stages.items() if name in names or "-m lehr.stage " in str(stage)}


def state_of(root: Path) -> str:
    """Say whether lehr's stages in dvc.yaml are `current`, `outdated`, `unmarked` (a release's copy) or `edited`."""
    stages = _lehrs_stages(root)
    checksum = _checksum(stages)
    if checksum == _checksum(stages_from_table()):
        return "current"
    if (stages.get("plan") or {}).get("meta") == {"checksum": checksum}:
        return "outdated"
    return "unmarked" if checksum in DVC_CHECKSUMS else "edited"


def require_fit(project: Project, params: Params) -> None:
    """Stop DVC if the dvc.yaml that it has read is outdated, or lacks a stage. An outdated one is written anew."""
    if not (project.root / DVC_FILE).is_file():
        return
    state = state_of(project.root)
    if state == "outdated" and project.root != project.home:
        raise LehrError("another release of lehr wrote dvc.yaml. Run `lehr init --update` in the project.")
    if state == "outdated":
        write_dvc_file(project.root)
        raise LehrError("dvc.yaml was from another release of lehr, and has been updated. Run the same command again.")
    problems = [] if state == "current" else _lacking_stages(project.root, params)
    if problems:
        raise LehrError("\n".join(problems))


def dvc_problems(project: Project, params: Params) -> list[str]:
    """Say what would stop DVC, though Snakemake may run."""
    if not (project.root / DVC_FILE).is_file():
        return []
    written = read_yaml(project.root / "params.yaml")
    empty_sections = [
        f"params.yaml: {section}: is empty, which DVC refuses. Delete the line, or write `{section}: {{}}`."
        for section in LOOPED_SECTIONS
        if written.get(section, {}) is None
    ]
    return _lacking_stages(project.root, params) + empty_sections


def _lacking_stages(root: Path, params: Params) -> list[str]:
    """A message for each of lehr's stages that params.yaml needs and dvc.yaml lacks. DVC would fail only at the end."""
    written = _written_stages(root)
    problems = []
    for rule in RULES.values():
        for loop in rule.loops:
            name = loop.name or rule.name
            if name in written or _stage(rule, loop) in written.values():  # It may have been renamed.
                continue
            entries = [list(getattr(params, section)) for section in loop.sections]
            if all(entries):
                stage = loop.id.replace("${key}", entries[0][0]) if entries else loop.id
                problems.append(f"params.yaml needs the stage {stage}, and dvc.yaml has no `{name}`. {UPDATE_ADVICE}")
    return problems
