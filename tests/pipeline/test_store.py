"""What is recomputed when, with the stages run in this process."""

import errno
import fcntl
import json
import shutil
from types import SimpleNamespace

import pytest
from helpers import SOURCE, stories, write_jsonl

from lehr.commands.cleanup import discard
from lehr.errors import LehrError
from lehr.pipeline import runner, stage_status
from lehr.pipeline.kinds import KINDS
from lehr.pipeline.store import hashes
from lehr.pipeline.store.locks import try_lock

PRETRAIN, SOURCE_STAGE = KINDS["pretrain"].module, KINDS["source"].module


def models(stages):
    return {stage.removeprefix("models/") for stage in stages if stage.startswith("models/")}


@pytest.fixture
def edit_code(monkeypatch):
    """Make the training code look edited, in a checkout or in an installed lehr."""

    def edit(checkout):
        real = hashes.code_hashes
        monkeypatch.setattr(stage_status, "code_hashes", lambda *arguments: real(*arguments) | {PRETRAIN: "edited"})
        monkeypatch.setattr(stage_status, "in_checkout", lambda root: checkout)

    return edit


def test_a_new_source_and_tokenizer_leave_other_runs_alone(trained):
    write_jsonl(trained.root / "data/more.jsonl", [{"text": text} for text in stories(50, seed=5)])
    trained.set(sources={"more": {"path": "data/more.jsonl"}}, tokenizers={"bytes": {"kind": "bytes"}})
    assert trained.build("models/small", "shards/bytes/more") == {"shards/bytes/more"}
    assert trained.read("shards/bytes/more/manifest.json")["files"] == {}


def test_touching_a_file_changes_nothing_and_editing_it_does(trained):
    (trained.root / "data/notes.jsonl").touch()
    assert trained.build("models/small") == set()
    write_jsonl(trained.root / "data/notes.jsonl", [{"text": text} for text in stories(200, seed=9)])
    assert trained.statuses()["sources/notes"].why == "the files of sources.notes.path changed"
    assert models(trained.build("models/small")) == {"small"}


def test_the_plan_says_which_setting_changed(trained):
    trained.set(runs={"small": {"optimizer": {"lr": 0.01}}})
    assert trained.statuses()["models/small"].why == "optimizer.lr changed"
    printed = trained.lehr("plan")
    assert "optimizer.lr changed" in printed
    assert "5,120" in printed


def test_a_deleted_result_comes_back_from_the_store_and_a_damaged_one_is_rebuilt(trained):
    original = trained.weights()
    shutil.rmtree(trained.results)
    assert trained.build("models/small") == set()
    with (trained.results / "models/small/model.safetensors").open("r+b") as file:  # This damages the store's too.
        file.seek(-4, 2)
        file.write(b"oops")
    assert trained.statuses()["models/small"].why == "files damaged"
    trained.build("models/small")
    assert trained.weights() == original


def test_missing_raw_files_matter_only_to_a_stage_that_must_run(sandbox):
    sandbox.build("sources/notes")
    (sandbox.root / "data/notes.jsonl").unlink()
    assert sandbox.statuses()["sources/notes"].state == "cached"
    with pytest.raises(LehrError, match=r"sources\.notes\.path: .*dvc pull"):
        sandbox.set(sources={"notes": {"validation": 0.2}}).statuses()


@pytest.mark.parametrize(
    ("checkout", "policy", "retrains"), [(True, "auto", True), (False, "auto", False), (True, "keep", False)]
)
def test_edited_code_reruns_only_where_that_is_the_policy(trained, edit_code, checkout, policy, retrains):
    edit_code(checkout)
    trained.set(runtime={"on_code_change": policy})
    assert trained.build("models/small") == ({"models/small"} if retrains else set())
    assert trained.statuses()["models/small"].other_code != retrains


def test_a_half_trained_run_never_restarts_unasked(half_trained, edit_code):
    assert half_trained.statuses()["models/small"].state == "resumable"
    edit_code(checkout=True)
    with pytest.raises(LehrError, match=r"half trained.*on_code_change: keep.*lehr discard"):
        half_trained.statuses()
    assert half_trained.set(runtime={"on_code_change": "keep"}).statuses()["models/small"].state == "resumable"
    assert half_trained.set(runtime={"on_code_change": "rerun"}).statuses()["models/small"].state == "to run"


def test_the_code_hash_follows_imports_and_ignores_comments(tmp_path, monkeypatch):
    package = shutil.copytree(SOURCE / "lehr", tmp_path / "lehr")
    monkeypatch.setattr(hashes, "PACKAGE", package)

    def code():
        return hashes.code_hashes([PRETRAIN, SOURCE_STAGE], tmp_path / "cache.json")

    before, muon = code(), package / "train/optim/muon.py"
    muon.write_text("# A remark.\n" + muon.read_text().replace('"""Muon', '"""The optimiser Muon') + "\n\n")
    assert code() == before
    muon.write_text(muon.read_text() + "LIMIT = 3\n")
    assert [code()[kind] == before[kind] for kind in (PRETRAIN, SOURCE_STAGE)] == [False, True]


def test_discard_forces_a_real_rerun_under_dvc_too(trained, capsys):
    spec_before = trained.project.spec_file("models/small").read_text()
    assert discard(trained.project, "small") == "models/small"
    capsys.readouterr()
    assert trained.build("models/small") == {"models/small"}
    assert "resuming" not in capsys.readouterr().err
    assert trained.project.spec_file("models/small").read_text() != spec_before
    with pytest.raises(LehrError, match="Did you mean 'models/small'"):
        discard(trained.project, "models/smal")


def test_a_rebuild_is_noticed_even_if_it_takes_exactly_as_long(sandbox, monkeypatch):
    monkeypatch.setattr(runner, "time", SimpleNamespace(perf_counter=lambda: 0.0))
    sandbox.build("sources/notes")
    before = sandbox.builds()
    discard(sandbox.project, "sources/notes")
    sandbox.build("sources/notes")
    assert sandbox.built_since(before) == {"sources/notes"}


def test_a_newer_manifest_format_is_refused(sandbox):
    sandbox.build("sources/notes")
    manifest = sandbox.results / "sources/notes/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    with pytest.raises(LehrError, match=r"format 99.*Upgrade lehr"):
        sandbox.statuses()


def test_a_lock_excludes_and_a_file_system_without_locks_is_named(tmp_path, monkeypatch):
    with try_lock(tmp_path / "lock"):
        assert try_lock(tmp_path / "lock") is None

    def unsupported(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with pytest.raises(LehrError, match="without flock"):
        try_lock(tmp_path / "lock")
