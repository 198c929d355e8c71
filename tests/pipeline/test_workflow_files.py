"""A project includes the packaged rules, and its dvc.yaml follows the table of kinds."""

import pytest
from helpers import REPOSITORY

from lehr.commands.init import init_project, update_project
from lehr.errors import LehrError
from lehr.params.load import read_yaml
from lehr.pipeline import dvc_file
from lehr.pipeline.dvc_file import dvc_problems, lehrs_stages, stages_from_table, write_dvc_file
from lehr.pipeline.engines import check, plan_for_dvc

SFT = {"tuned": {"from": "small", "pairs": "data/pairs.jsonl"}}
OWN_RULES = """
use rule pretrain as my_pretrain with:
    message:
        "Training in my own way"


ruleorder: my_pretrain > pretrain
"""


@pytest.fixture
def outdated(sandbox, monkeypatch):
    """A project whose dvc.yaml is from a release without `sft`, and has a stage of the owner's."""
    (sandbox.root / "dvc.yaml").unlink()
    with monkeypatch.context() as patch:
        patch.setattr(dvc_file, "LOOPS", {name: loop for name, loop in dvc_file.LOOPS.items() if name != "sft"})
        write_dvc_file(sandbox.root)
    text = (sandbox.root / "dvc.yaml").read_text()
    (sandbox.root / "dvc.yaml").write_text(text.replace("\nmetrics:", "  mine:\n    cmd: touch mine.txt\n\nmetrics:"))
    return sandbox.set(sft=SFT)


def test_the_checkouts_dvc_file_is_current():
    assert lehrs_stages(REPOSITORY) == stages_from_table(), "run `lehr init --update`"


def test_an_outdated_dvc_file_stops_dvc_before_any_work_until_it_is_updated(outdated):
    (problem,) = dvc_problems(outdated.project, check(outdated.project)[0].params)
    assert "models/tuned" in problem
    with pytest.raises(LehrError, match=r"models/tuned.*`lehr init --update`"):
        plan_for_dvc(outdated.project)
    assert not outdated.project.spec_file("report").exists()
    update_project(outdated.root)
    assert read_yaml(outdated.root / "dvc.yaml")["stages"] == stages_from_table() | {"mine": {"cmd": "touch mine.txt"}}
    plan_for_dvc(outdated.project)


def test_a_note_on_one_of_lehrs_stages_is_an_edit(outdated):
    file = outdated.root / "dvc.yaml"
    file.write_text(file.read_text().replace("  report:\n", "  report:\n    meta: {owner: me}\n"))
    update_project(outdated.root)
    assert lehrs_stages(outdated.root)["report"]["meta"] == {"owner": "me"}


def test_a_line_that_the_owner_has_deleted_does_not_come_back(sandbox):
    file = sandbox.root / ".gitignore"
    file.write_text(file.read_text().replace("/*.html\n", ""))
    update_project(sandbox.root)
    assert "/*.html" not in file.read_text()


def test_an_edited_dvc_file_is_left_alone_and_runs_what_it_can(outdated):
    file = outdated.root / "dvc.yaml"
    file.write_text(file.read_text().replace("python -m lehr.stage sources/", "nice python -m lehr.stage sources/"))
    edited = file.read_text()
    with pytest.raises(LehrError, match=r"models/tuned.*--force"):
        plan_for_dvc(outdated.project)
    plan_for_dvc(outdated.set(sft=None).project)
    update_project(outdated.root)
    assert file.read_text() == edited


def test_a_project_has_rules_of_its_own_only_if_asked(sandbox, tmp_path):
    rules = "workflow/rules/lehr.smk"
    init_project(tmp_path / "other", copy_rules=True)
    assert (tmp_path / "other" / rules).exists() and not (sandbox.root / "workflow/rules").exists()

    with (sandbox.root / "Snakefile").open("a") as snakefile:
        snakefile.write(OWN_RULES)
    update_project(sandbox.root, copy_rules=True)
    copy = sandbox.root / rules
    copy.write_text(copy.read_text().replace("logs/report.log", "logs/mine.log"))
    update_project(sandbox.root, force=True)
    update_project(sandbox.root, copy_rules=True)
    jobs = sandbox.snakemake("--dry-run", "--quiet", "host")
    assert "logs/mine.log" in jobs and "Training in my own way" in jobs
