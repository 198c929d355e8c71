"""`lehr gc` and `lehr discard` delete only what they say, and nothing deletes a file that the user made."""

import contextlib
import os
import pty
import shutil
import subprocess
import sys

import pytest

from lehr.commands import cleanup
from lehr.commands.cleanup import collect_garbage, discard, free_checkpoints
from lehr.disk import files_under, write_text
from lehr.errors import LehrError
from lehr.pipeline.engines import plan_for_dvc
from lehr.pipeline.runner import run_stage
from lehr.pipeline.store.locks import try_lock

pytestmark = pytest.mark.slow


def yes(models):
    return True


def stored_models(sandbox):
    return sorted(stage for stage in sandbox.builds().values() if stage.startswith("models/"))


@pytest.fixture
def with_removed_run(trained):
    trained.set(runs={"gone": {"seed": 3}}).build("models/small", "evals/gone")
    del trained.params["runs"]["gone"]
    return trained.set()


def test_gc_frees_what_params_no_longer_lead_to(with_removed_run):
    sandbox = with_removed_run
    sandbox.set(runs={"small": {"seed": 1}}).build("models/small")
    listed, would_free = collect_garbage(sandbox.project, dry_run=True, confirm=yes)
    assert (sandbox.results / "models/gone").exists()
    assert collect_garbage(sandbox.project, confirm=yes) == (listed, would_free)
    assert would_free > 2 * (sandbox.results / "models/small/model.safetensors").stat().st_size
    assert not (sandbox.results / "models/gone").exists()
    assert stored_models(sandbox) == ["models/small"]
    assert sandbox.build("models/small") == set()


def test_without_a_terminal_gc_frees_all_but_trained_models_and_says_how(with_removed_run):
    sandbox = with_removed_run
    printed = sandbox.run("sh", "-c", f"{sys.executable} -m lehr gc < /dev/null")
    assert "trained on 5.12k tokens, to step 40" in printed
    assert "lehr gc --yes" in printed
    assert stored_models(sandbox) == ["models/gone", "models/small"]
    assert (sandbox.results / "models/gone/model.safetensors").exists()
    assert not (sandbox.results / "evals/gone").exists()
    sandbox.lehr("gc", "--yes")
    assert stored_models(sandbox) == ["models/small"]


def steps_with(sandbox, model, file):
    return sorted(int(path.parent.name.split("-")[1]) for path in sandbox.results.glob(f"models/{model}/*/*/{file}"))


def test_gc_frees_the_checkpoints_that_nothing_reads_and_trains_nothing_again(sandbox):
    sandbox.set(
        runs={"small": {"branch_points": [1280]}, "other": {"seed": 1, "snapshot_every": 2560}},
        cooldowns={"cool": {"from": "small", "at": 1280, "tokens": 512}},
        phases={"more": {"from": "other", "tokens": 512}},
        exports={"out": {"from": "cool"}, "half": {"from": "other", "at": "step-20"}},
    ).build("report")
    weights = sandbox.weights()
    assert "lehr gc --checkpoints" in sandbox.lehr("gc")

    def stored_bytes():
        files = [file for folder in (".work", "results") for file in (sandbox.root / folder).rglob("*.safetensors")]
        return sum({file.stat().st_ino: file.stat().st_size for file in files}.values())

    before, foreseen = stored_bytes(), free_checkpoints(sandbox.project, dry_run=True)
    assert stored_bytes() == before
    assert free_checkpoints(sandbox.project) == foreseen
    assert before - stored_bytes() == pytest.approx(foreseen[1], rel=0.05)
    assert [steps_with(sandbox, name, "optimizer.*") for name in ("small", "other", "cool")] == [[10], [], []]
    assert [steps_with(sandbox, name, "model.*") for name in ("other", "cool")] == [[20, 40], []]
    assert {stage.partition("/")[0] for stage in sandbox.build("report")} == {"exports", "report"}
    assert sandbox.weights() == weights and free_checkpoints(sandbox.project) == ([], 0)

    with pytest.raises(LehrError, match="lehr discard models/other"):
        sandbox.set(cooldowns={"late": {"from": "other", "at": "stable", "tokens": 256}}).build("models/late")


def test_gc_spares_the_checkpoints_that_a_longer_run_will_take(trained):
    trained.set(runs={"longer": trained.params["runs"]["small"] | {"tokens": 10_240}})
    assert free_checkpoints(trained.project) == ([], 0)


def test_in_a_terminal_gc_asks(with_removed_run):
    for answer, left in ((b"\n", ["models/gone", "models/small"]), (b"y\n", ["models/small"])):
        keyboard, terminal = pty.openpty()
        os.write(keyboard, answer)
        command = [sys.executable, "-m", "lehr", "gc"]
        asked = subprocess.run(command, cwd=with_removed_run.root, stdin=terminal, capture_output=True, check=True)
        os.close(keyboard)
        os.close(terminal)
        assert b"Delete them?" in asked.stdout
        assert stored_models(with_removed_run) == left


def test_gc_keeps_what_a_renamed_run_can_reuse(trained):
    trained.params["runs"] = {"little": trained.params["runs"]["small"]}
    collect_garbage(trained.set().project, unfinished=True, confirm=yes)
    assert trained.statuses()["models/little"].forecast.steps_left == 0


def test_gc_keeps_an_abandoned_half_trained_run_unless_told(half_trained):
    half_trained.set(runs={"small": {"seed": 1}}).build("models/small")
    assert not any("models/" in gone for gone in collect_garbage(half_trained.project, confirm=yes)[0])
    assert collect_garbage(half_trained.project, unfinished=True)[0][0].startswith("models/small")


def test_a_refused_discard_has_deleted_nothing(sandbox):
    for seed in range(3):
        sandbox.set(runs={"small": {"seed": seed}}).build("models/small")
    versions = sorted(manifest.parent.parent for manifest in sandbox.root.glob(".work/*/built-*/model.safetensors"))
    with try_lock(versions[-1] / "lock"), pytest.raises(LehrError, match="is running"):
        discard(sandbox.project, "small")
    assert stored_models(sandbox) == ["models/small"] * 3
    assert "small" in sandbox.weights()


def test_empty_records_block_nothing(half_trained):
    for record in half_trained.root.glob(".work/*/stage.json"):
        record.write_text("")
    assert collect_garbage(half_trained.project, confirm=yes)[0] == []
    assert half_trained.statuses()["models/small"].state == "resumable"
    discard(half_trained.project, "small")
    discard(half_trained.project, "tokenizers/bpe")
    assert half_trained.build("models/small") == {"tokenizers/bpe", "models/small"}


def test_a_file_beside_a_result_outlives_rebuilds_and_cleaning(trained):
    trained.set(exports={"out": {"from": "small"}}).build("exports/out")
    note = trained.results / "exports/out/hf/NOTES.txt"
    note.write_text("mine")
    (trained.results / "exports/out/manifest.json").unlink()  # As Snakemake does before it runs a stage.
    trained.set(exports={"out": {"formats": ["gguf"]}}).build("exports/out")
    assert [path.name for path in note.parent.iterdir()] == ["NOTES.txt"]
    discard(trained.project, "exports/out")
    trained.build("exports/out")
    collect_garbage(trained.set(exports=None).project, confirm=yes)
    assert [path.name for path in (trained.results / "exports/out").rglob("*")] == ["hf", "NOTES.txt"]


def test_files_that_cannot_stay_are_saved_and_named(trained, capsys):
    trained.set(exports={"out": {"from": "small"}}).build("exports/out")
    folder = trained.results / "exports/out"
    (folder / "hf/tokenizer_config.json").write_text('{"edited": true}')
    (folder / "README.md").write_text("mine")
    trained.set(exports={"out": {"formats": ["hf", "gguf"]}}).build("exports/out")
    assert (trained.root / "kept/exports/out/hf/tokenizer_config.json").read_text() == '{"edited": true}'
    assert (trained.root / "kept/exports/out/README.md").read_text() == "mine"
    assert "results/exports/out/README.md is saved as kept/exports/out/README.md" in capsys.readouterr().err
    assert trained.statuses()["models/small"].state == "cached"


def test_a_users_file_is_saved_when_a_rebuild_needs_its_name(trained):
    trained.set(exports={"out": {"from": "small"}}).build("exports/out")
    folder = trained.results / "exports/out"
    (folder / "model.gguf").write_text("converted by hand")
    trained.set(exports={"out": {"formats": ["hf", "gguf"]}})
    plan_for_dvc(trained.project)
    shutil.rmtree(trained.root / "kept")  # Snakemake's plan saves nothing, and Snakemake deletes the manifest.
    (folder / "manifest.json").unlink()
    with contextlib.chdir(trained.root):
        run_stage(trained.project, "exports/out")
    assert files_under(trained.root / "kept") == ["exports/out/model.gguf"]
    assert (trained.root / "kept/exports/out/model.gguf").read_text() == "converted by hand"
    assert (folder / "model.gguf").read_bytes().startswith(b"GGUF")


def test_of_a_damaged_result_only_the_edited_file_is_saved(trained):
    (trained.results / "models/small/config.json").write_text("{}")  # This writes through to the store.
    plan_for_dvc(trained.project)
    (trained.results / "models/small/manifest.json").unlink()
    with contextlib.chdir(trained.root):
        run_stage(trained.project, "models/small")
    assert files_under(trained.root / "kept") == ["models/small/config.json"]


@pytest.mark.parametrize("command", ["discard", "gc"])
def test_an_edited_file_is_saved_before_its_result_is_deleted(trained, command):
    trained.set(exports={"out": {"from": "small"}}).build("exports/out")
    (trained.results / "exports/out/hf/README.md").write_text("my model card")
    if command == "discard":
        discard(trained.project, "exports/out")
    else:
        collect_garbage(trained.set(exports=None).project)
    assert not (trained.results / "exports/out").exists()
    assert (trained.root / "kept/exports/out/hf/README.md").read_text() == "my model card"


def test_many_saved_files_take_few_lines(sandbox, capsys):
    sandbox.build("sources/notes")
    for number in range(30):
        (sandbox.results / f"sources/notes/{number}.txt").write_text("mine")
    plan_for_dvc(sandbox.project)
    assert len(files_under(sandbox.root / "kept")) == 30
    printed = capsys.readouterr().err
    assert printed.count("is saved as") == 5
    assert "25 more files of sources/notes" in printed


def test_gc_spares_a_result_that_a_stage_takes_up_at_the_last_moment(with_removed_run, monkeypatch):
    sandbox = with_removed_run
    entry = sandbox.root / ".work" / sandbox.read("models/gone/manifest.json")["fingerprint"]
    with contextlib.ExitStack() as stage:

        def lock_after_the_check(folders):
            stage.enter_context(try_lock(entry / "lock"))
            return 0

        monkeypatch.setattr(cleanup, "_bytes_freed_by_deleting", lock_after_the_check)
        collect_garbage(sandbox.project, confirm=yes)
    assert "models/gone" in stored_models(sandbox)


def test_a_version_that_git_checks_out_is_not_taken_for_an_edit(sandbox):
    sandbox.build("tokenizers/bpe")
    file = sandbox.results / "tokenizers/bpe/tokenizer.json"
    committed = file.read_text()
    sandbox.set(tokenizers={"bpe": {"vocab_size": 300}}).build("tokenizers/bpe")
    write_text(file, committed)
    sandbox.build("tokenizers/bpe")
    assert file.read_text() != committed
    assert not (sandbox.root / "kept").exists()


def test_another_programs_manifest_and_an_empty_count_block_nothing(sandbox):
    sandbox.build("sources/notes")
    theirs = [sandbox.results / folder / "manifest.json" for folder in ("models/web", "sources/notes/site")]
    for file in theirs:
        write_text(file, '{"name": "my page"}')
    (sandbox.root / ".work/discards.json").write_text("")
    assert collect_garbage(sandbox.project)[0] == []
    discard(sandbox.project, "sources/notes")
    assert all(file.exists() for file in theirs)
    (sandbox.root / ".work/discards.json").write_text("")
    assert sandbox.build("sources/notes") == {"sources/notes"}
