"""Signals, damage, full disks, dying ranks, numbers that are not finite, and too little memory."""

import errno
import json
import os
import signal

import pytest
import torch
from safetensors.torch import load_file, save_file
from train.harness import on_ranks, outcomes
from train.tiny import assert_same, make_job, power_cut, run, saved, saved_steps, scorer

from lehr.errors import LehrError
from lehr.train.checkpoint import on_disk
from lehr.train.checkpoint.on_disk import Checkpoint
from lehr.train.checkpoint.timeline import expand
from lehr.train.ranks import Ranks

EVERY_THREE = {"checkpoints": [(3, None)]}


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return run(tmp_path_factory.mktemp("unbroken"))


def cut_short(folder, step, **runtime):
    with pytest.raises(LehrError, match="power"):
        run(folder, make_job(marks=EVERY_THREE, events={step: power_cut}), **runtime)
    return sorted(folder.glob("checkpoints/step-*"))


def test_ctrl_c_saves_the_step_in_hand_and_restores_the_handler(tmp_path):
    before = signal.getsignal(signal.SIGINT)
    assert run(tmp_path, make_job(events={6: lambda: signal.raise_signal(signal.SIGINT)})).facts is None
    assert saved_steps(tmp_path / "checkpoints") == {7: True}
    assert signal.getsignal(signal.SIGINT) is before


def test_checkpoints_by_the_clock_keep_the_latest_two(tmp_path):
    cut_short(tmp_path, 8, checkpoint_minutes=0)
    assert saved_steps(tmp_path / "checkpoints") == {7: True, 8: True}


def test_rows_past_the_checkpoint_are_neither_doubled_nor_lost(tmp_path, unbroken):
    cut_short(tmp_path, 8, log_every=1)
    resumed = run(tmp_path)
    assert resumed.steps[0] == 6
    assert [(row["step"], row["loss"]) for row in resumed.rows] == [(row["step"], row["loss"]) for row in unbroken.rows]


def test_a_token_table_changes_its_stride():
    assert expand([(2.5, 10), (10, 30), (20, None)], 0, 75) == [3, 5, 8, 10, 20, 30, 50, 70]


def test_the_best_by_validation_and_the_newest_snapshots_stay(tmp_path):
    scores = iter([5, 1, 4, 3, 2, 6])
    marks = {"snapshots": [(2, None)], "keep_snapshots": 3, "branches": [3]}
    result = run(tmp_path, make_job(marks=marks, validate=lambda model: {"held": next(scores)}))
    assert saved_steps(tmp_path / "checkpoints") == {3: True, 4: False, 8: False, 10: False, 12: True}
    assert (result.facts["best_step"], result.facts["snapshots"]) == (4, [8, 10, 12])
    assert_same(saved(tmp_path, 4), run(tmp_path / "four", make_job(4, 0)).weights)
    assert all(Checkpoint(each).damage() is None for each in tmp_path.glob("checkpoints/*"))


def test_scoring_leaves_training_alone(tmp_path, unbroken):
    result = run(tmp_path, make_job(marks={"evals": [(5, None)]}, validate=scorer(Ranks())))
    assert [row["step"] for row in result.rows if "evals" in row] == [5, 10, 12]
    assert_same(result.weights, unbroken.weights)


HARMS = {
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-9]),
    "flipped": lambda file: file.write_bytes(file.read_bytes()[:-1] + b"\x7f"),
    "missing": lambda file: file.unlink(),
}


@pytest.mark.parametrize("harm", HARMS)
@pytest.mark.parametrize("file", on_disk.FILES)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(tmp_path, unbroken, capsys, file, harm):
    HARMS[harm](cut_short(tmp_path, 10)[-1] / file)
    resumed = run(tmp_path)
    assert "is damaged" in capsys.readouterr().err
    assert resumed.steps[0] == 6
    assert_same(resumed.weights, unbroken.weights)


def test_a_run_whose_only_checkpoint_is_damaged_does_not_restart_unasked(tmp_path):
    HARMS["missing"](cut_short(tmp_path, 4)[-1] / "optimizer.safetensors")
    with pytest.raises(LehrError, match=r"no earlier checkpoint.*lehr discard"):
        run(tmp_path)


def test_a_later_format_is_refused(tmp_path):
    index = cut_short(tmp_path, 4)[-1] / "checkpoint.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {"format": 99}))
    with pytest.raises(LehrError, match="Upgrade lehr"):
        run(tmp_path)


def test_a_missing_or_misshapen_tensor_is_fatal(tmp_path):
    found = Checkpoint(cut_short(tmp_path, 4)[-1])
    weights = load_file(found.folder / "model.safetensors")
    with pytest.raises(LehrError, match=r"embed.weight is \[37, 16\], and should be \[38, 16\]"):
        found.read(weights | {"embed.weight": torch.zeros(38, 16)})
    with pytest.raises(LehrError, match="lacks extra"):
        found.read(weights | {"extra": torch.zeros(1)})


def test_a_full_disk_spoils_nothing(tmp_path, unbroken, monkeypatch, capsys):
    def half(tensors, path):
        save_file(tensors, path)
        HARMS["truncated"](path)
        raise OSError(errno.ENOSPC, "No space left on device")

    events = {4: lambda: monkeypatch.setattr(on_disk, "save_file", half)}
    with pytest.raises(LehrError, match=r"No space left.*Make room"):
        run(tmp_path, make_job(marks=EVERY_THREE, events=events))
    assert capsys.readouterr().err.count("training goes on") == 2
    assert [each.name[:13] for each in (tmp_path / "checkpoints").iterdir()] == ["step-00000003"]
    monkeypatch.undo()
    assert_same(run(tmp_path).weights, unbroken.weights)


def killed(ranks, folder, victim, in_save):
    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    action = (lambda: setattr(on_disk, "flush", die)) if in_save else die
    events = {victim[1]: action} if victim and ranks.rank == victim[0] else {}
    return run(folder, make_job(marks=EVERY_THREE, events=events), ranks)


def test_nothing_hangs_or_is_lost_when_a_rank_dies(tmp_path):
    for rank, step, in_save in [(1, 4, False), (0, 7, True)]:
        ends = outcomes(2, killed, tmp_path / "cut", (rank, step), in_save)
        assert ends[rank] == ("exit", -signal.SIGKILL)
        assert ends[1 - rank][0] == "error" and "lost touch" in ends[1 - rank][1], ends
    resumed, whole = (on_ranks(2, killed, tmp_path / name, None, False)[0] for name in ("cut", "whole"))
    assert resumed.steps[0] == 6
    assert not list(tmp_path.glob("cut/checkpoints/.*"))
    assert_same(resumed.weights, whole.weights)


def poisoned(ranks, folder, steps, **job):
    """The last rank's gradient is not a number at some steps, counted from 0."""
    job = make_job(**job)
    if ranks.rank == ranks.size - 1:
        job.model.embed.weight.register_hook(lambda grad: grad * (torch.nan if job.feed.steps[-1] in steps else 1))
    return run(folder, job, ranks)


def test_all_ranks_skip_a_step_that_one_finds_not_finite(tmp_path):
    first, second = on_ranks(2, poisoned, tmp_path, [4, 5], marks={"branches": [4, 6]})
    assert [row["step"] for row in first.rows if row.get("skipped")] == [5, 6]
    assert (first.facts["status"], first.facts["skipped_steps"]) == ("done", 2)
    assert_same(first.weights, second.weights)
    for file in ("model.safetensors", "optimizer.safetensors"):
        assert_same(saved(tmp_path, 4, file), saved(tmp_path, 6, file))


def test_all_ranks_stop_after_too_many_skips(tmp_path):
    for each in on_ranks(2, poisoned, tmp_path, range(4, 99), marks={"branches": [4]}, guards={"max_skipped": 2}):
        assert (each.facts["status"], each.facts["steps"]) == ("diverged", 7)
    assert saved_steps(tmp_path / "checkpoints") == {4: True}


def test_divergence_keeps_the_last_good_checkpoint_and_says_what_to_try(tmp_path, capsys):
    job = make_job(30, marks=EVERY_THREE, guards={"window": 2})
    job.feed.events[13] = lambda: job.model.head_weight().data.mul_(-1000)
    facts = run(tmp_path, job).facts
    assert (facts["status"], facts["steps"], facts["cooled"]) == ("diverged", 14, False)
    assert max(saved_steps(tmp_path / "checkpoints")) == 12
    assert "step 12 is kept. Try a lower optimizer.lr" in capsys.readouterr().err


def test_the_loss_limit_waits_for_its_token_count(tmp_path):
    facts = run(tmp_path, make_job(30, guards={"max_loss": 0.001, "after": 20 * 40})).facts
    assert (facts["status"], facts["steps"]) == ("diverged", 21)


def cramped(ranks, folder, most_rows, **runtime):
    """The last rank runs out of memory in the second block, on more than some rows."""

    def check(block, inputs):
        if len(inputs[0]) > most_rows and len(job.feed.steps) > 2:
            raise torch.OutOfMemoryError("CUDA out of memory")

    job = make_job()
    if ranks.rank == ranks.size - 1:
        job.model.blocks[1].register_forward_pre_hook(check)
    return run(folder, job, ranks, **runtime)


def test_out_of_memory_shrinks_the_micro_batch_and_not_the_batch(tmp_path, unbroken):
    for result in (cramped(Ranks(), tmp_path / "one", 1), on_ranks(2, cramped, tmp_path / "two", 1)[1]):
        assert result.facts["runtime"]["micro_batch"] == 1
        assert result.losses == pytest.approx(unbroken.losses, abs=1e-5)


def test_out_of_memory_on_one_sequence_says_what_to_try(tmp_path):
    with pytest.raises(LehrError, match=r"out of memory.*activation_checkpointing"):
        cramped(Ranks(), tmp_path, 0)


def test_an_example_that_never_fits_is_skipped_for_good_and_its_step_redone(tmp_path):
    def job_without_7(failing):
        job = make_job(4, 0)
        feed, items, batches = job.feed, job.feed.items, job.feed.batches

        def check(model, inputs):
            if inputs[0].inputs.tolist().count(huge.inputs[0].tolist()) and feed.steps[-1] == 1:
                raise torch.OutOfMemoryError

        (huge,), feed.uneven = batches([7], 1), True
        if failing:
            job.model.register_forward_pre_hook(check)
        else:
            feed.items = lambda step: [item for item in items(step) if item != 7]
        return job

    failed, spared = run(tmp_path / "a", job_without_7(True)), run(tmp_path / "b", job_without_7(False))
    assert failed.facts["out_of_memory"] == [7]
    assert [row["grad_norm"] for row in failed.rows] == pytest.approx([row["grad_norm"] for row in spared.rows], 1e-4)
    assert run(tmp_path / "a", job_without_7(True)).facts["out_of_memory"] == [7]


def exchange(ranks):
    return ranks.gather({ranks.rank: ("x" * 9 * ranks.rank, {1.5}, [None])}), ranks.lead(lambda: ranks.rank + 7)


def failing(ranks):
    ranks.lead(power_cut)


def test_ranks_exchange_plain_values_and_one_reports_a_shared_error():
    assert on_ranks(2, exchange) == [([{0: ("", {1.5}, [None])}, {1: ("x" * 9, {1.5}, [None])}], 7)] * 2
    assert sorted(outcomes(2, failing)) == [("error", "the power went"), ("exit", 1)]
