"""Projects with copies of earlier releases' workflow files keep running, and `lehr init --update` loses no edit."""

import shutil
from pathlib import Path

import pytest
from helpers import Sandbox

import lehr
from lehr.commands.init import original, set_up_engines, update_project
from lehr.disk import files_under
from lehr.errors import LehrError
from lehr.migrations.workflow_files import RELEASED, signature
from lehr.params.load import read_yaml
from lehr.pipeline.dvc_file import stages_from_table
from lehr.pipeline.engines import plan_for_dvc

STORED = Path(__file__).parent / "format-1"
COPIES = Path(__file__).parent / "release-0.1.0" / "project"
DPO = {"liked": {"from": "plain", "pairs": "data/pairs.jsonl", "chosen": "{completion}", "rejected": " no"}}
OWN_RULE = b'\n\nrule mine:\n    output:\n        touch("mine.txt"),\n'
UP_TO_DATE = ["The workflow files are up to date."]


@pytest.fixture
def released(tmp_path):
    """The stored project of format 1, with the workflow files that `lehr init` copied in release 0.1.0."""
    root = shutil.copytree(STORED, tmp_path / "released")
    shutil.copytree(COPIES, root, dirs_exist_ok=True)
    (root / "workflow/gitignore").rename(root / ".gitignore")
    set_up_engines(root, ["Snakefile", "dvc.yaml", "params.yaml", ".gitignore"])
    return Sandbox(root, read_yaml(root / "params.yaml"), fill=False)


@pytest.fixture
def released_later(tmp_path):
    """The stored project of commit 13d81cb, which has its own workflow files."""
    root = shutil.copytree(STORED.with_name("format-1-13d81cb"), tmp_path / "released")
    (root / "gitignore").rename(root / ".gitignore")
    set_up_engines(root, ["Snakefile", "dvc.yaml", "params.yaml", ".gitignore"])
    return Sandbox(root, read_yaml(root / "params.yaml"), fill=False)


def replace(file, old, new):
    assert old.encode() in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))


def workflow_files(root):
    names = ["Snakefile", ".gitignore"]
    names += [f"{folder}/{name}" for folder in ("profiles", "workflow") for name in files_under(root / folder)]
    lines = {name: sorted((root / name).read_text().splitlines()) for name in names}
    return lines | {"dvc.yaml": read_yaml(root / "dvc.yaml")}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("project", "engines", "half_trained"),
    [("released", ("dvc", "snakemake"), set()), ("released_later", ("snakemake", "dvc"), {"stopped"})],
)
def test_the_released_copies_run_under_both_engines_and_retrain_nothing(request, project, engines, half_trained):
    released = request.getfixturevalue(project)
    # Each further model would cost the engines an import of torch. test_migrations.py has what becomes of them all.
    released.params["runs"] = {name: released.params["runs"][name] for name in ("plain", *half_trained)}
    released.set(**dict.fromkeys(("cooldowns", "phases", "pretrained", "sft", "dpo", "exports")))
    weights, copies = released.weights(), workflow_files(released.root)
    run = {"snakemake": released.snakemake, "dvc": lambda: released.dvc("repro")}
    for engine in engines:  # Each has a new model to train.
        released.set(cooldowns={f"by-{engine}": {"from": "plain", "tokens": 2048}})
        run[engine]()
        assert f"by-{engine}" in released.read("summary.json")["models"]
    to_train = {"by-snakemake", "by-dvc", *half_trained}
    assert {name for name, each in released.weights().items() if each != weights.get(name)} == to_train
    assert released.read("models/plain/manifest.json")["versions"]["lehr"] != lehr.__version__
    assert released.read("summary.json")["models"].keys() == {"plain", *to_train}
    assert workflow_files(released.root) == copies

    before = released.builds()
    update_project(released.root)
    for engine in engines:
        run[engine]()
    assert released.built_since(before) == set()


@pytest.mark.slow
def test_the_released_copies_can_run_every_setting_of_their_release(released):
    shutil.copyfile(STORED / "every-setting.yaml", released.root / "params.yaml")
    planned = released.statuses()
    jobs = released.snakemake("--dry-run", "--forceall", "--quiet", "host")
    commands = released.dvc("repro", "--dry", "--force")
    for stage in planned.keys() - {"report"}:
        assert f"output: results/{stage}/manifest.json" in jobs or planned[stage].spec.settings == {"unused": True}
        assert f"lehr.stage {stage}\n" in commands


def test_a_lacking_stage_stops_both_engines_before_any_work_and_the_update_adds_it(released):
    released.set(dpo=DPO)  # The first release had none.
    released.statuses()
    before = released.builds()
    output = released.snakemake(ok=False)
    assert "models/liked" in output and "`lehr init --update`" in output and "Traceback" not in output
    with pytest.raises(LehrError, match=r"models/liked.*dvc\.yaml.*`lehr init --update`"):
        plan_for_dvc(released.project)
    assert not released.built_since(before)

    with (released.root / "Snakefile").open("ab") as snakefile:
        snakefile.write(OWN_RULE)
    update_project(released.root)
    jobs = released.snakemake("--dry-run", "all", "mine", "--quiet", "host")
    assert "results/models/liked/manifest.json" in jobs and "mine.txt" in jobs
    plan_for_dvc(released.project)


def test_renamed_rules_and_stages_are_not_lacking(released_later):
    replace(released_later.root / "workflow/rules/tuning.smk", "as sft with", "as tune with")
    replace(released_later.root / "dvc.yaml", "  sft:\n", "  tune: &mine\n")
    replace(released_later.root / "dvc.yaml", "${env} python -m lehr.launch", "${env} nice python -m lehr.launch")
    assert "rule tune:" in released_later.snakemake("--dry-run", "--quiet", "host")
    plan_for_dvc(released_later.project)


def test_todays_files_are_listed_for_later_updates():
    for name, versions in RELEASED.items():
        assert versions[0] == signature(original(name).read_bytes().splitlines()), name


@pytest.mark.parametrize("project", ["released", "released_later"])
def test_an_unedited_project_gets_the_files_of_a_new_one(request, project, sandbox):
    root = request.getfixturevalue(project).root
    update_project(root)
    assert workflow_files(root) == workflow_files(sandbox.root)
    assert update_project(root) == UP_TO_DATE


def test_the_owners_additions_settings_and_deletions_are_kept(released):
    root = released.root
    profile = root / "profiles/slurm/config.yaml"
    replace(profile, "# slurm_account: my-account", "slurm_account: mine")
    own_profile = profile.read_bytes()
    gitignore = "/first/\n" + (root / ".gitignore").read_text() + "/café/\n"
    (root / ".gitignore").write_bytes(gitignore.replace("\n", "\r\n").encode("cp1252"))  # As saved on Windows.
    (root / "workflow/rules/mine.smk").write_text("# Mine.\n")
    (root / "workflow/plots/lines.json").unlink()
    own_lines = ["  # What.", "  mine:", "    cmd: echo ${mine}  # Why.", "", "# Mine too.", "metrics:"]
    replace(root / "dvc.yaml", "\nstages:\n", "  - mine: 1\n\nstages:\n")
    replace(root / "dvc.yaml", "metrics:", "\n".join(own_lines))
    replace(root / "dvc.yaml", "\n", "\r\n")

    report = update_project(root)
    assert profile.read_bytes() == own_profile and any("profiles/slurm/config.yaml" in line for line in report)
    ignored = (root / ".gitignore").read_bytes()
    assert ignored.startswith(b"/first/\r\n") and ignored.endswith(b"/caf\xe9/\r\n") and b"/data/**\r\n" in ignored
    assert files_under(root / "workflow/rules") == ["mine.smk"]
    assert not (root / "workflow/plots/lines.json").exists()
    written = read_yaml(root / "dvc.yaml")
    assert written["stages"] == stages_from_table() | {"mine": {"cmd": "echo ${mine}"}}
    assert {"mine": 1} in written["vars"]
    content = (root / "dvc.yaml").read_bytes()
    assert "\r\n".join(own_lines).encode() in content and content.count(b"\n") == content.count(b"\r\n")


def test_edited_rules_and_stages_stay_until_the_update_is_forced_and_are_then_saved(released_later, sandbox):
    root = released_later.root
    replace(root / "workflow/rules/data.smk", "threads: all_cores", "threads: 1")
    replace(root / "dvc.yaml", "python -m lehr.stage sources/", "nice python -m lehr.stage sources/")
    edited = {name: (root / name).read_text() for name in ("workflow/rules/data.smk", "dvc.yaml")}
    copies = workflow_files(root)

    report = released_later.lehr("init", "--update")
    assert all(name in report for name in edited) and "--force" in report
    assert {name for name in copies if workflow_files(root).get(name) != copies[name]} <= {
        ".gitignore",
        "profiles/slurm/config.yaml",
        "workflow/params.schema.json",
        "workflow/stamp.json",
    }
    update_project(root, force=True)
    assert workflow_files(root) == workflow_files(sandbox.root)
    assert {name: (root / "kept/before-update" / name).read_text() for name in edited} == edited


def test_it_refuses_a_folder_that_is_no_project(tmp_path):
    with pytest.raises(LehrError, match=r"params\.yaml"):
        update_project(tmp_path)
