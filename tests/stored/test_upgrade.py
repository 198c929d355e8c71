"""A project keeps the workflow files that its release gave it. They keep running, and can be brought up to date."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import SOURCE, Sandbox

import lehr
from lehr.commands import init
from lehr.commands.init import STAMP, set_up_engines, template_files
from lehr.commands.update import update_project
from lehr.disk import files_under
from lehr.errors import LehrError
from lehr.params.load import read_yaml

STORED = Path(__file__).parent / "format-1"
COPIES = Path(__file__).parent / "release-0.1.0" / "project"
TUNING = {"sft": {"tuned": {"from": "small", "pairs": "data/pairs.jsonl"}}}


@pytest.fixture
def released(tmp_path):
    """The stored project of format 1, with the workflow files that `lehr init` copied in release 0.1.0."""
    root = shutil.copytree(STORED, tmp_path / "project")
    shutil.copytree(COPIES, root, dirs_exist_ok=True)
    (root / "workflow/gitignore").rename(root / ".gitignore")
    set_up_engines(root, ["Snakefile", "dvc.yaml", "params.yaml", ".gitignore"])
    return Sandbox(root, read_yaml(root / "params.yaml"), fill=False)


@pytest.fixture
def released_later(tmp_path):
    """The stored project of commit 13d81cb, which has its own workflow files."""
    root = shutil.copytree(STORED.with_name("format-1-13d81cb"), tmp_path / "project")
    (root / "gitignore").rename(root / ".gitignore")
    set_up_engines(root, ["Snakefile", "dvc.yaml", "params.yaml", ".gitignore"])
    return Sandbox(root, read_yaml(root / "params.yaml"), fill=False)


@pytest.fixture
def later_release(tmp_path, monkeypatch):
    """A copy of today's originals. What a test changes in it is the next release."""
    template = tmp_path / "template"
    template.mkdir()
    for name in ("Snakefile", "dvc.yaml", "params.yaml", "profiles", "workflow"):
        copy = shutil.copytree if (init.TEMPLATE / name).is_dir() else shutil.copyfile
        copy(init.TEMPLATE / name, template / name)
    monkeypatch.setattr(init, "TEMPLATE", template)
    return template


def replace(file, old, new):
    assert old.encode() in file.read_bytes()
    file.write_bytes(file.read_bytes().replace(old.encode(), new.encode()))


@pytest.mark.parametrize(
    ("project", "engine"),
    [
        ("ccac724", "snakemake"),
        pytest.param("ccac724", "dvc", marks=pytest.mark.slow),
        pytest.param("13d81cb", "snakemake", marks=pytest.mark.slow),
        pytest.param("13d81cb", "dvc", marks=pytest.mark.slow),
    ],
)
def test_the_released_copies_run_and_train_again_only_what_is_wrong(request, project, engine):
    released = request.getfixturevalue("released" if project == "ccac724" else "released_later")
    to_train = {"again"} if project == "ccac724" else {"again", "misread", "stopped", "stopped-tune"}
    weights = released.weights()

    def run():
        released.snakemake() if engine == "snakemake" else released.dvc("repro")

    released.set(cooldowns={"again": {"from": "plain", "tokens": 2048}})
    run()
    assert {name for name, each in released.weights().items() if each != weights.get(name)} == to_train
    built_by = {name: released.read(f"models/{name}/manifest.json")["versions"]["lehr"] for name in released.weights()}
    assert {name for name, version in built_by.items() if version == lehr.__version__} == to_train
    assert released.read("summary.json")["models"].keys() == built_by.keys()

    before = released.builds()
    update_project(released.root)
    run()
    assert released.built_since(before) == set()


@pytest.mark.slow
def test_the_released_copies_can_run_every_setting_of_their_release(released):
    shutil.copyfile(STORED / "every-setting.yaml", released.root / "params.yaml")
    planned = released.standings()
    jobs = released.snakemake("--dry-run", "--forceall", "--quiet", "host")
    commands = released.dvc("repro", "--dry", "--force")
    for stage in planned.keys() - {"report"}:
        assert f"output: results/{stage}/manifest.json" in jobs or planned[stage].spec.settings == {"unused": True}
        assert f"lehr.stage {stage}\n" in commands


def test_the_first_stamp_holds_the_released_copies():
    files = json.loads((SOURCE / "lehr/migrations/first_stamp.json").read_text())["files"]
    files["workflow/gitignore"] = files.pop(".gitignore")
    assert {name: "".join(lines) for name, lines in files.items()} == {
        name: (COPIES / name).read_text() for name in files_under(COPIES)
    }


def test_an_unedited_project_gets_todays_files_and_a_stamp(released):
    assert "workflow/rules/tuning.smk: updated" in released.lehr("init", "--update")
    assert {name: (released.root / name).read_text() for name in template_files()} == template_files()
    assert (released.root / STAMP).exists()
    assert update_project(released.root) == ["The workflow files are up to date."]


@pytest.mark.slow
def test_a_lacking_stage_stops_both_engines_before_any_work_and_the_update_adds_it(tmp_path, later_release):
    # This project comes from a release that had no fine-tuning.
    rules, dvc = (later_release / "workflow/rules/tuning.smk"), later_release / "dvc.yaml"
    whole = {file: file.read_text() for file in (rules, dvc)}
    rules.write_text(whole[rules][whole[rules].index("# Bring in") :])
    dvc.write_text(whole[dvc][: whole[dvc].index("  sft:\n")] + whole[dvc][whole[dvc].index("  evaluate_run:") :])
    replace(dvc, "foreach: ${sft}", "foreach: []")
    sandbox = Sandbox(tmp_path / "project")
    sandbox.snakemake("--dry-run")

    sandbox.set(**TUNING)
    for output in (sandbox.snakemake(ok=False), sandbox.run("python", "-m", "lehr.stage", "plan", ok=False)):
        assert "needs the stage models/tuned" in output and "`lehr init --update`" in output
        assert "Traceback" not in output
    assert "`lehr init --update`" in sandbox.lehr("plan")
    assert not sandbox.builds()

    for file, text in whole.items():
        file.write_text(text)
    update_project(sandbox.root)
    assert "results/models/tuned" in sandbox.snakemake("--dry-run", "--quiet", "host")
    sandbox.run("python", "-m", "lehr.stage", "plan")


def test_renamed_rules_and_stages_are_not_lacking(sandbox):
    replace(sandbox.root / "workflow/rules/tuning.smk", "as sft with", "as tune with")
    replace(sandbox.root / "dvc.yaml", "  sft:\n", "  tune: &mine\n")
    assert "--update" not in sandbox.set(**TUNING).lehr("plan")


def test_the_users_edits_are_kept(sandbox, later_release):
    root = sandbox.root
    replace(root / "profiles/slurm/config.yaml", "# slurm_account: my-account", "slurm_account: café")
    profile = root / "profiles/slurm/config.yaml"
    profile.write_bytes(profile.read_text().replace("\n", "\r\n").encode("cp1252"))  # As saved on Windows.
    (root / "workflow/rules/mine.smk").write_text("# Mine.\n")
    (root / "workflow/plots/lines.json").unlink()
    replace(root / ".gitignore", "/results/manifest.json\n", "/results/manifest.json\n/mine/\n")

    replace(later_release / "profiles/slurm/config.yaml", "jobs: 32", "jobs: 64")
    replace(later_release / "workflow/plots/lines.json", "{", "{ ")
    replace(later_release / "workflow/gitignore", "/results/manifest.json\n", "/results/manifest.json\n/new/\n")
    (later_release / "workflow/rules/new.smk").write_text("# New.\n")
    report = update_project(root)

    assert "profiles/slurm/config.yaml: updated, with your edits kept" in report
    assert b"jobs: 64\r\n" in profile.read_bytes() and b"slurm_account: caf\xe9\r\n" in profile.read_bytes()
    assert "/mine/\n/new/\n" in (root / ".gitignore").read_text()
    assert {"mine.smk", "new.smk"} < set(files_under(root / "workflow/rules"))
    assert not (root / "workflow/plots/lines.json").exists()


def test_a_conflict_leaves_the_users_file_and_shows_both_sides(sandbox, later_release):
    profile = sandbox.root / "profiles/slurm/config.yaml"
    replace(profile, "jobs: 32", "jobs: 4")
    replace(later_release / "profiles/slurm/config.yaml", "jobs: 32", "jobs: 64")
    replace(later_release / "Snakefile", "9.10", "9.11")
    mine, merge = profile.read_text(), profile.with_name("config.yaml.merge")
    for _ in range(2):  # It says so until the user has chosen.
        with pytest.raises(LehrError, match=r"config\.yaml\.merge shows your lines and lehr's"):
            update_project(sandbox.root)
    assert profile.read_text() == mine and "9.11" in (sandbox.root / "Snakefile").read_text()
    assert "jobs: 4\n" in merge.read_text() and "jobs: 64\n" in merge.read_text()
    merge.unlink()
    assert update_project(sandbox.root) == ["The workflow files are up to date."]


def test_it_refuses_a_folder_that_is_no_project_and_one_of_a_later_release(sandbox, tmp_path):
    with pytest.raises(LehrError, match="no lehr project"):
        update_project(tmp_path)
    replace(sandbox.root / STAMP, '"lehr": "0.', '"lehr": "99.')
    with pytest.raises(LehrError, match="Upgrade lehr"):
        update_project(sandbox.root)
