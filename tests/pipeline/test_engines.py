"""The promises that only the real Snakemake and the real DVC can show."""

import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import pytest
from helpers import Sandbox, stories, write_jsonl

from lehr.errors import LehrError
from lehr.pipeline.project import Project

pytestmark = pytest.mark.xdist_group("engines")

STUDY = {
    "runs": {"other": {"seed": 1, "optimizer": {"lr": 0.02}}},
    "cooldowns": {"cooled": {"from": "small", "at": 1280, "tokens": 640}},
    "sft": {"tuned": {"from": "other", "pairs": "data/pairs.jsonl"}},
}
IDLE = "Nothing to be done"


def built(folder, engine):
    sandbox = Sandbox(folder).set(**STUDY)
    sandbox.output = sandbox.snakemake() if engine == "snakemake" else sandbox.dvc("repro")
    sandbox.commit()
    return sandbox


@pytest.fixture(scope="module")
def by_snakemake(tmp_path_factory):
    return built(tmp_path_factory.mktemp("snakemake") / "a project", "snakemake")


@pytest.fixture(scope="module")
def by_dvc(tmp_path_factory):
    return built(tmp_path_factory.mktemp("dvc") / "a project", "dvc")


def build_into_store(sandbox, folder, **sections):
    """Give a project's store the results of an edit. An engine then links them in, and imports torch for none."""
    other = sandbox.copy(folder).set(**sections)
    other.project = Project(other.root, sandbox.project.work)
    other.build()


def ran(dvc_output):
    return {line.split("'")[1] for line in dvc_output.splitlines() if line.startswith("Running stage")}


@pytest.mark.slow
def test_both_engines_build_the_same_models(by_snakemake, by_dvc):
    assert set(by_dvc.weights()) == {"small", "other", "cooled", "tuned"}
    assert by_snakemake.weights() == by_dvc.weights()
    for sandbox in (by_snakemake, by_dvc):
        assert "results/dashboard.html" in sandbox.output
        assert "Traceback" not in sandbox.output
        assert sandbox.run("git", "status", "--porcelain") == ""
    assert "small: trained" in by_snakemake.output and ": cached" not in by_snakemake.output


@pytest.mark.slow
def test_an_experiment_recomputes_one_run_and_can_be_reverted(by_dvc, tmp_path):
    sandbox = by_dvc.copy(tmp_path / "copy")
    build_into_store(sandbox, tmp_path / "ahead", runs={"other": {"optimizer": {"lr": 3e-3}}})
    before, original = sandbox.builds(), sandbox.weights()
    output = sandbox.dvc("exp", "run", "--name", "slower", "-S", "runs.other.optimizer.lr=3e-3")
    assert ran(output) == {"plan", "pretrain@other", "sft@tuned", "evaluate_run@other", "evaluate_sft@tuned", "report"}
    assert max(row["lr"] for row in sandbox.rows("other")) == pytest.approx(3e-3)

    table = sandbox.dvc("exp", "show", "--only-changed", "--md")
    assert "slower" in table
    assert "runs.other.optimizer.lr" in table
    changed = json.loads(sandbox.dvc("metrics", "diff", "--json"))["results/metrics.json"]
    assert {name for name in ("small", "other", "cooled", "tuned") if any(name in key for key in changed)} == {
        "other",
        "tuned",
    }
    sandbox.lehr("dashboard", "HEAD", "slower")
    assert re.search(r'"headline":"(HEAD|slower) wins', (sandbox.root / "dashboard.html").read_text())
    sandbox.dvc("plots", "show")
    assert '"model": "cooled"' in (sandbox.root / "dvc_plots/index.html").read_text()

    sandbox.run("git", "checkout", "--", ".")
    sandbox.snakemake()
    assert sandbox.weights() == original
    assert sandbox.built_since(before) == set()


@pytest.mark.slow
def test_an_experiment_adds_a_run_in_a_temporary_copy(by_dvc, tmp_path):
    sandbox = by_dvc.copy(tmp_path / "copy")
    before = sandbox.builds()
    sandbox.dvc("exp", "run", "--temp", "-S", "+runs.new={seed: 7, tokens: 2560}")
    assert {stage for stage in sandbox.built_since(before) if "gates" not in stage} == {
        "models/new",
        "evals/new",
        "report",
    }
    assert "new" in sandbox.dvc("exp", "show", "--json")


@pytest.mark.slow
def test_a_temporary_copy_reads_the_present_data_that_git_lacks(tmp_path):
    places = {"notes": "data/notes.jsonl", "outside": "../outside.jsonl"}
    sandbox = Sandbox(tmp_path / "project")
    sandbox.set(sources={name: {"path": place, "validation": 0} for name, place in places.items()})

    def write(count):
        for place in places.values():
            write_jsonl(sandbox.root / place, [{"text": text} for text in stories(count)])

    write(100)
    sandbox.build("sources/notes", "sources/outside")
    sandbox.commit()
    assert "data/" not in sandbox.run("git", "ls-files")
    write(150)
    assert "no file matches" not in sandbox.dvc("exp", "run", "--temp", "source")
    built = [json.loads(file.read_text()) for file in sandbox.root.glob(".work/*/built-*/manifest.json")]
    assert sorted(each["facts"]["train"]["documents"] for each in built) == [100, 100, 150, 150]


@pytest.mark.slow
def test_snakemakes_results_reach_a_clone_through_dvc_and_nothing_is_trained_again(by_snakemake, tmp_path):
    origin = by_snakemake.copy(tmp_path / "copy")
    assert IDLE in origin.snakemake()
    assert "`dvc repro`" in by_snakemake.output and "`dvc repro`" in origin.lehr("plan")
    origin.dvc("remote", "add", "--default", "shelf", str(tmp_path / "remote"))
    origin.commit()
    origin.run("git", "clone", "--quiet", ".", str(tmp_path / "clone"))
    clone = Sandbox(tmp_path / "clone", origin.params, fill=False)
    assert not (clone.root / "data").exists()
    with pytest.raises(LehrError, match="`dvc repro`"):
        clone.statuses()

    before = origin.builds()
    origin.dvc("repro")
    assert origin.built_since(before) == set() and "`dvc repro`" not in origin.lehr("plan")
    origin.dvc("push")
    origin.commit()
    clone.run("git", "checkout", "--quiet", ".")
    clone.run("git", "pull", "--quiet")
    with pytest.raises(LehrError) as error:
        clone.statuses()
    assert "`dvc pull`" in str(error.value) and "`dvc repro`" not in str(error.value)
    clone.dvc("pull")
    assert IDLE in clone.snakemake()
    assert ran(clone.dvc("repro")) == {"plan"}
    assert clone.weights() == by_snakemake.weights()

    # A pulled trunk is as good as one trained here.
    clone.set(cooldowns={"later": {"from": "small", "at": "stable", "tokens": 256}})
    assert clone.build("models/later") == {"models/later"}


@pytest.mark.slow
def test_after_dvc_runtime_changes_nothing_and_a_changed_file_changes_its_users(by_dvc, tmp_path):
    sandbox = by_dvc.copy(tmp_path / "copy").set(runtime={"micro_batch": 1, "devices": 2, "checkpoint_minutes": 1})
    assert IDLE in sandbox.snakemake()
    assert ran(sandbox.dvc("repro")) == {"plan"}

    sandbox.set(runtime={"devices": 1})
    with (sandbox.root / "data/pairs.jsonl").open("a") as pairs:
        pairs.writelines(json.dumps({"prompt": f"The toad {n}", "completion": " hops."}) + "\n" for n in range(4))
    jobs = sandbox.snakemake("--dry-run", "--quiet", "host")
    outputs = re.findall(r"output: results/(.*)manifest.json", jobs)
    assert sorted(outputs) == ["", "evals/tuned/", "models/tuned/"]


def kill_while_training(sandbox, command):
    """Kill an engine and all that it started, once stall/sitecustomize.py has halted the training."""
    python_path = os.pathsep.join([str(Path(__file__).with_name("stall")), os.environ["PYTHONPATH"]])
    environment = sandbox.environment(PYTHONPATH=python_path)
    job = subprocess.Popen(
        command, cwd=sandbox.root, env=environment, stderr=subprocess.DEVNULL, start_new_session=True
    )
    stalled = sandbox.root / "stalled"
    while not stalled.exists():
        assert job.poll() is None, "the job ended before it stalled"
        time.sleep(0.05)
    os.killpg(job.pid, signal.SIGKILL)
    job.wait()
    stalled.unlink()
    # The rank has a session of its own. It notices a moment later that its launcher is gone, and frees the lock.
    with sandbox.statuses()["models/small"].entry.locked():
        pass


@pytest.mark.slow
def test_a_run_that_is_killed_under_each_engine_resumes_to_the_same_bits(sandbox, trained):
    sandbox.set(runtime={"checkpoint_minutes": 0}).build("gates/models/small")
    snakemake, dvc = ("snakemake", "--cores", "all"), ("dvc", "repro", "pretrain")
    for command in (dvc, snakemake, snakemake):
        kill_while_training(sandbox, command)
        assert sandbox.statuses()["models/small"].state == "resumable"
    assert "resuming from step 36 of 40" in sandbox.run(*dvc)  # Each killed attempt finished 12 saves, one a step.
    assert sandbox.weights() == trained.weights()
    assert [(row["step"], row["loss"]) for row in sandbox.rows("small")] == [
        (row["step"], row["loss"]) for row in trained.rows("small")
    ]


@pytest.mark.slow
def test_a_diverged_run_is_reported_and_the_others_finish(by_dvc, tmp_path):
    sandbox = by_dvc.copy(tmp_path / "copy").set(runs={"other": {"optimizer": {"lr": 1000}}})
    # The first engine trains it, and the second finds it in the store.
    for command, warning in (("snakemake --cores all", "other DIVERGED"), ("dvc repro", "models/other diverged")):
        assert warning in sandbox.run(*command.split())
        statuses = {name: model["status"] for name, model in sandbox.read("summary.json")["models"].items()}
        assert statuses == {"small": "done", "cooled": "done", "other": "diverged", "tuned": "skipped"}
        (sandbox.results / "summary.json").unlink()


@pytest.mark.parametrize("command", [("snakemake", "--cores", "all"), ("dvc", "repro"), ("lehr", "plan")], ids=str)
def test_a_bad_setting_stops_before_any_work(sandbox, command):
    output = sandbox.set(runs={"small": {"model": {"widht": 64}}}).run(*command, ok=False)
    assert "runs.small.model.widht: unknown setting. Did you mean 'width'?" in output
    assert "Traceback" not in output
    assert not sandbox.builds()


def test_snakemakes_config_flag_overrides_params_with_numbers(sandbox):
    sandbox.snakemake("--dry-run", "--config", "runs={small: {optimizer: {lr: 3e-4}}}")
    spec = json.loads(sandbox.project.spec_file("models/small").read_text())
    assert spec["settings"]["optimizer"]["lr"] == 3e-4
