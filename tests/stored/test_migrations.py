"""An upgrade trains again only what is known to be wrong. Old work keeps its defaults, and new work gets today's."""

import base64
import json
import random
import shutil

import pytest
from helpers import stories, write_jsonl
from stored_projects import FIRST, LATER, copy_of
from typer.testing import CliRunner

from lehr.cli import app
from lehr.commands.cleanup import collect_garbage, discard
from lehr.commands.init import set_up_engines
from lehr.disk import digest, read_json, write_json, write_text
from lehr.errors import LehrError
from lehr.migrations.older_values import with_eval_size
from lehr.migrations.stages import StoredWork
from lehr.pipeline.changes import FIXED_FAULT
from lehr.pipeline.engines import check
from lehr.pipeline.store.locks import try_lock
from lehr.pipeline.store.sources_lock import Lock
from lehr.train.step import Stepper


@pytest.fixture
def first(tmp_path):
    return copy_of(FIRST, tmp_path)


@pytest.fixture
def later(tmp_path):
    return copy_of(LATER, tmp_path)


def to_do(sandbox):
    """The state of each stage that is not cached, but for those that only measure, export or report."""
    statuses = sandbox.statuses().items()
    built = {stage: each for stage, each in statuses if each.spec.kind not in ("evaluate", "export", "report")}
    return {stage: each.state for stage, each in built.items() if each.state != "cached"}


def settings(sandbox, stage):
    return sandbox.statuses()[stage].spec.settings


def results_but_manifests(root):
    files = (file for file in root.glob("results/**/*") if file.is_file() and file.name != "manifest.json")
    return {file.relative_to(root): file.read_bytes() for file in files}


def test_the_first_release_has_nothing_to_train(first):
    assert to_do(first) == {}
    assert {first.statuses()[f"evals/{name}"].why for name in first.weights()} == {FIXED_FAULT}
    assert results_but_manifests(first.root) == results_but_manifests(FIRST)


def test_only_the_wrong_and_the_unfinished_are_left_to_train(later):
    left = {"models/misread": "to run", "models/stopped": "resumable", "models/stopped-tune": "resumable"}
    assert to_do(later) == left
    assert later.statuses()["models/misread"].why == FIXED_FAULT
    assert results_but_manifests(later.root) == results_but_manifests(LATER)
    lock = (later.root / "sources.lock").read_text()
    assert to_do(later) == left and (later.root / "sources.lock").read_text() == lock


def test_half_trained_models_go_on_as_if_unbroken(later, monkeypatch):
    steps, step = [], Stepper.step
    monkeypatch.setattr(Stepper, "step", lambda *arguments: steps.append(1) or step(*arguments))
    later.build("models/stopped", "models/stopped-tune")
    assert len(steps) == (52 - 12) + (11 - 5)
    for name, losses in read_json(LATER / "unbroken-losses.json").items():
        assert [row["loss"] for row in later.rows(name)] == pytest.approx(losses, abs=2e-3)
    shutil.copyfile(LATER / "sources.lock", later.root / "sources.lock")  # As `git checkout` may do.
    assert to_do(later) == {"models/misread": "to run"}


def test_a_wrong_result_is_announced_built_from_its_start_and_stays_in_the_store(later, capsys):
    old = later.weights()["misread"]
    later.build("models/misread")
    printed = capsys.readouterr().err
    assert printed.index("models/misread") < printed.index("misread: trained") and "resuming" not in printed
    assert later.weights()["misread"] != old
    stored = [read_json(file) for file in later.root.glob(".work/*/built-*/manifest.json")]
    assert old in {each["files"]["model.safetensors"]["sha256"] for each in stored if each["stage"] == "models/misread"}


def as_if_misread(first):
    """Give the first release's source the same text in a file with no extension, which that release misread."""
    (first.root / "data/notes.jsonl").rename(first.root / "data/notes")
    first.set(sources={"notes": {"path": "data/notes"}})
    file = first.results / "sources/notes/manifest.json"
    manifest = read_json(file)
    manifest["spec"]["settings"]["path"] = "data/notes"
    pins = read_json(first.root / "sources.lock")
    pins["paths"]["data/notes"] = Lock(first.project).pin("path", "data/notes")
    manifest["spec"]["files"]["sources.notes.path"] = pins["paths"]["data/notes"]
    write_json(file, manifest | {"fingerprint": digest(manifest["spec"])})
    write_json(first.root / "sources.lock", pins)


def test_later_stages_follow_a_rebuilt_source_only_if_its_text_differs(first, monkeypatch):
    as_if_misread(first)
    assert first.statuses()["sources/notes"].why == FIXED_FAULT
    monkeypatch.setattr(Stepper, "step", lambda *arguments: pytest.fail("a step was trained again"))
    weights = first.weights()
    assert "sources/notes" in first.build("models/tuned")
    assert first.weights() == weights


@pytest.mark.parametrize(
    ("name", "content", "is_wrong"),
    [
        ("a.txt", stories(1)[0], False),
        ("a.html", "<p>10<sup>8</sup>", True),
        ("a.ipynb", '{"cells": []}', True),
        ("a.eml", "Subject: Lunch\n\nAt noon?", True),
        ("a.txt.dvc", "outs:\n- md5: 0\n  path: a.txt\n", True),
        ("a.txt", base64.encodebytes(random.Random(0).randbytes(6000)).decode(), True),
    ],
    ids=lambda value: str(value)[:8],
)
def test_a_released_source_is_read_again_if_it_has_documents_or_what_is_no_prose(later, name, content, is_wrong):
    folder = later.results / "sources/notes"
    settings = later.statuses()["sources/notes"].spec.settings | {"path": "more"}
    write_text(later.root / "more" / name, content)
    assert StoredWork("source", settings, folder, True, False, later.root).is_wrong() == is_wrong


def test_a_wrong_result_serves_and_says_so_where_its_files_are_gone(later):
    later.statuses()
    shutil.rmtree(later.root / "data")
    del later.params["sft"]["stopped-tune"], later.params["runs"]["stopped"]  # These need the files.
    weights = later.set().weights()
    plan, statuses = check(later.project)
    served = {message.partition(":")[0] for message in plan.warnings if "are gone" in message}
    assert "models/misread" in served and statuses["models/misread"].state == "cached"
    assert "models/tuned" not in served
    later.build()
    assert later.weights() == weights and later.read("summary.json")["models"].keys() == weights.keys()


def test_a_new_entry_gets_todays_defaults_beside_an_old_one_that_reads_the_same(later):
    later.set(runs={"twin": later.params["runs"]["plain"]})
    assert settings(later, "models/plain")["recipe"] is None
    assert settings(later, "models/twin")["recipe"]["name"] == "auto"


def test_an_old_run_keeps_its_defaults_when_it_is_lengthened_or_renamed(later):
    later.set(runs={"stopped": {"tokens": "200k", "eval_every": "50k"}})
    assert later.statuses()["models/stopped"].forecast.start == 12
    later.params["runs"]["renamed"] = later.params["runs"].pop("idea")
    assert later.set().statuses()["models/renamed"].forecast.steps_left == 0


def test_an_old_phase_on_a_download_keeps_what_it_took_from_defaults(later):
    del later.params["phases"]["onward"]["tokens"]
    later.params["runs"] = {"scaled": later.params["runs"]["scaled"]}
    later.set(defaults={"tokens": "8k"}, cooldowns=None, sft=None, dpo=None, exports=None)
    assert later.statuses()["models/onward"].forecast is None


@pytest.mark.parametrize("edit", ["seed", "text", "tokenizer", "discard"])
def test_an_old_run_that_starts_afresh_is_new_work(later, edit):
    later.statuses()
    if edit == "seed":
        later.set(runs={"plain": {"seed": 1}})
    elif edit == "text":
        write_jsonl(later.root / "data/notes.jsonl", [{"text": text} for text in stories(300)])
    elif edit == "tokenizer":
        later.set(tokenizers={"bpe": {"vocab_size": 290}})
    else:
        discard(later.project, "plain")
    assert settings(later, "models/plain")["recipe"]["name"] == "auto"


def test_undoing_an_edit_brings_the_old_result_back(later):
    weights = later.weights()
    later.set(runs={"idea": {"seed": 1}}).build("models/idea")
    assert later.weights() != weights
    assert later.set(runs={"idea": {"seed": 0}}).build("models/idea") == set()
    assert later.weights() == weights


def test_old_results_and_an_old_lock_that_come_back_are_upgraded_again(later):
    left = to_do(later)
    shutil.rmtree(later.results)
    shutil.copytree(LATER / "results", later.results)
    shutil.copyfile(LATER / "sources.lock", later.root / "sources.lock")
    assert to_do(later) == left


def test_a_plan_in_which_nothing_has_changed_reads_no_manifest_for_the_migration(later, monkeypatch):
    for _ in range(2):  # The first moves the store's folders.
        later.statuses()
    monkeypatch.setattr("lehr.migrations.projects._read", None)
    (later.root / "sources.lock").unlink()
    assert settings(later, "models/plain")["recipe"] is None


def test_gc_spares_all_that_was_upgraded(later):
    left = to_do(later)
    collect_garbage(later.project, confirm=lambda models: True)
    shutil.rmtree(later.results)
    assert to_do(later) == left


def test_a_run_that_is_half_trained_on_a_mirror_alone_goes_on(later, tmp_path, capsys):
    (checkpoint,) = LATER.glob(".work/*/partial/checkpoints/step-00000012-*")
    shutil.copytree(checkpoint, tmp_path / "mirror/stopped" / checkpoint.name)
    write_json(tmp_path / "mirror/stopped/mirror.json", {"format": 1})
    for folder in (later.results, later.project.work):
        shutil.rmtree(folder)
    later.set(runs={"stopped": {"runtime": {"mirror": str(tmp_path / "mirror")}}}).build("models/stopped")
    assert "resuming from step 12 of 52" in capsys.readouterr().err


def test_nothing_is_moved_under_a_running_stage(later):
    (record, _) = sorted(later.root.glob(".work/*/stage.json"))
    with try_lock(record.with_name("lock")), pytest.raises(LehrError, match=r"models/stopped.* is running"):
        later.statuses()
    assert "format" not in read_json(record)


def test_an_unfinished_model_still_generates(later, monkeypatch):
    later.statuses()
    monkeypatch.chdir(later.root)
    result = CliRunner().invoke(app, ["generate", "stopped", "The fox", "--max-tokens", "4"], catch_exceptions=False)
    assert result.exit_code == 0 and result.output


def as_the_first_release_left_it(later, engine):
    """That release recorded of unfinished work only the stage's name. The last plan had its spec."""
    for file in later.root.glob(".work/*/stage.json"):
        record = read_json(file)
        write_json(later.project.spec_file(record["stage"]), record["spec"] | {"code": None, "discards": 0})
        write_json(file, {"stage": record["stage"], "code": record["code"]})
    if engine == "dvc":  # It deletes the last plan's spec files before it runs the plan.
        set_up_engines(later.root, ["dvc.yaml"])
        later.dvc("commit", "--force", "plan")
        later.dvc("repro", "plan")


@pytest.mark.parametrize("engine", ["snakemake", pytest.param("dvc", marks=pytest.mark.slow)])
def test_a_run_that_the_first_release_left_unfinished_goes_on_under_new_bookkeeping(later, engine):
    later.set(runs={"stopped": {"eval_every": "20k"}})
    as_the_first_release_left_it(later, engine)
    assert later.statuses()["models/stopped"].forecast.start == 12
    assert later.statuses()["models/stopped-tune"].forecast.start == 0  # Nothing tells what it was taught.
    assert len(list(later.root.glob(".work/*/partial/checkpoints/step-*"))) == 2


def test_an_unfinished_run_goes_on_even_without_its_last_plan(later):
    as_the_first_release_left_it(later, "snakemake")
    shutil.rmtree(later.root / ".plan")
    assert later.statuses()["models/stopped"].forecast.start == 12


def test_the_secrets_that_the_first_release_stored_are_masked(first):
    url = "https://example.org/a.jsonl?key=hunter2"
    file = first.results / "sources/notes/manifest.json"
    file.write_text(file.read_text().replace("data/notes.jsonl", url))
    lock = read_json(first.root / "sources.lock")
    write_json(first.root / "sources.lock", lock | {"paths": lock["paths"] | {url: {"digest": "0"}}})
    first.statuses()
    assert "hunter2" not in file.read_text() + json.dumps(read_json(first.root / "sources.lock"))


def test_only_a_scored_row_without_a_size_gets_one():
    rows = [{"step": 1}, {"step": 2, "evals": {}}, {"step": 3, "evals": {}, "eval_size": 8}]
    assert [with_eval_size(row, 64).get("eval_size") for row in rows] == [None, 64, 8]
