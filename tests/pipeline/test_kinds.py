"""Each kind of stage has its module, its spec, its Snakemake rule and its DVC stage, and is in the smoke run."""

import importlib
import re
import shutil

import pytest
from helpers import REPOSITORY, SOURCE, Sandbox

from lehr.commands.init import init_project
from lehr.commands.smoke import write_trial
from lehr.params.root import Params
from lehr.pipeline.kinds import KINDS, RULES, STAGE_SECTIONS
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.project import Project

STORED = REPOSITORY / "tests/stored/format-1"
EVERY_KIND = {
    "sources": {"notes": {"path": "data/notes.jsonl"}, "tones": {"path": "data/tones", "kind": "audio"}},
    "tokenizers": {"bpe": {"train_on": ["notes"], "vocab_size": 280}, "unused": {"kind": "bytes"}},
    "runs": {
        "plain": {"tokenizer": "bpe", "mixture": {"notes": 1}, "model": {"layers": 1, "width": 16}, "tokens": 20480}
    },
    "cooldowns": {"cooled": {"from": "plain", "tokens": 2048}},
    "phases": {"hears": {"from": "plain", "mixture": {"tones": 1}}},
    "pretrained": {"stored": {"from": str(STORED / "results/models/plain")}},
    "sft": {"tuned": {"from": "stored", "pairs": "data/pairs.jsonl"}},
    "dpo": {"liked": {"from": "tuned", "pairs": "data/pairs.jsonl", "chosen": "{completion}", "rejected": " no"}},
    "synthetic": {"asked": {"source": "notes", "teacher": "http://127.0.0.1:1/v1"}},
    "grpo": {"solver": {"from": "tuned", "prompts": "synthetic://asked"}},
    "distill": {"pupil": {"from": "stored", "teacher": "tuned", "prompts": "data/pairs.jsonl"}},
    "exports": {"out": {"from": "tuned"}},
}
"""A project with a stage for every rule. A new kind of stage needs an entry here."""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    root = tmp_path_factory.mktemp("kinds") / "project"
    init_project(root)
    shutil.copytree(STORED / "data", root / "data")
    return Sandbox(root, EVERY_KIND, fill=False).set()


def kinds_and_rules(plan):
    return {(spec.kind, spec.rule or spec.kind) for spec in plan.specs.values()}


def test_each_kind_has_a_module_and_each_module_a_kind():
    modules = {f"lehr.pipeline.stages.{file.stem}" for file in SOURCE.glob("lehr/pipeline/stages/[a-z]*.py")}
    assert modules == {kind.module for kind in KINDS.values() if not kind.own_module}
    assert all(callable(importlib.import_module(kind.module).run) for kind in KINDS.values())


def test_each_kind_is_planned_under_its_rules_and_in_its_folder(project):
    plan = make_plan(project.project)
    assert {kind for kind, _ in kinds_and_rules(plan)} == set(KINDS)
    assert {rule for _, rule in kinds_and_rules(plan)} == {*RULES, "report"}
    for stage, spec in plan.specs.items():
        assert stage.split("/")[0] == (KINDS[spec.kind].folder or "report")


def test_each_section_of_params_belongs_to_a_kind():
    assert set(STAGE_SECTIONS) == set(Params.model_fields) - {"runtime", "defaults", "plugins"}


def stage_of(manifest):
    return manifest.removeprefix("results/").removesuffix("manifest.json").rstrip("/") or "report"


def test_snakemake_runs_each_stage_by_its_rule_and_on_exactly_its_needs(project):
    jobs = {}
    for rule, block in re.findall(r"\n(?:local)?rule (\w+):\n((?: .+\n)+)", project.snakemake("-n", "--quiet", "host")):
        fields = dict(re.findall(r"(input|output): (.+)", block))
        if "output" in fields:
            inputs = {stage_of(path) for path in fields["input"].split(", ") if path.startswith("results/")}
            jobs[stage_of(fields["output"])] = (rule, inputs)
    # The unused stages are there only because dvc.yaml has them.
    used = {stage: spec for stage, spec in make_plan(project.project).specs.items() if "unused" not in spec.settings}
    assert jobs == {
        stage: (spec.rule or spec.kind, {need.stage for need in spec.needs.values()} & used.keys())
        for stage, spec in used.items()
    }


def test_dvc_runs_each_stage_after_all_that_it_needs(project):
    import networkx
    from dvc.repo import Repo

    with Repo(str(project.root)) as repo:
        graph = repo.index.graph
    specs = make_plan(project.project).specs
    assert sorted(node.cmd.split()[-1] for node in graph) == sorted(["plan", *specs])
    nodes = {node.cmd.split()[-1]: node for node in graph}
    for stage, spec in specs.items():
        needed = {nodes["plan"], *(nodes[need.stage] for need in spec.needs.values())}
        assert needed <= networkx.descendants(graph, nodes[stage]), stage
        assert (" torchrun " in nodes[stage].cmd) == (spec.runtime is not None), stage


def test_the_smoke_run_has_each_kind(project):
    trial = write_trial(project.project)
    assert kinds_and_rules(make_plan(Project(trial, trial / ".work"))) == kinds_and_rules(make_plan(project.project))
