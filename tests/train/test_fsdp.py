from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from train.harness import on_ranks, outcomes
from train.tiny import MUON, assert_same, make_job, run, run_on, saved, scorer
from tuning_helpers import with_base

from lehr.commands.cleanup import discard
from lehr.methods import sft
from lehr.model.language_model import LanguageModel
from lehr.params.runtime import Runtime
from lehr.pipeline.runner import context_of
from lehr.train.ranks import Ranks
from lehr.train.sharded import copy_rows, gather_on_leader, local
from lehr.train.step import Stepper

JOB = {"steps": 6, "decay": 2, "optimizer": MUON | {"clip": 0.5}, "marks": {"evals": [(2, None)]}}
FSDP = {"parallelism": "fsdp", "micro_batch": 1}


def alone(folder, job):
    return run(folder, make_job(validate=scorer(Ranks()), **job))


def assert_alike(result, expected):
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in result.rows] == pytest.approx([row[key] for row in expected.rows], abs=1e-4)
    scores = [[row["evals"]["up"] for row in each.rows if "evals" in row] for each in (result, expected)]
    assert len(scores[0]) == 3 and scores[0] == pytest.approx(scores[1], abs=1e-4)
    assert_same(result.weights, expected.weights, 2e-3)


def test_checkpoints_move_from_fsdp_to_ddp_and_back_under_muon(tmp_path):
    """Neither the rows of the matrices, nor their number, nor the passes divide evenly between the ranks."""
    on_ranks(3, run_on, tmp_path / "moved", JOB, stop=2, **FSDP)
    on_ranks(2, run_on, tmp_path / "moved", JOB, stop=3)
    moved = on_ranks(2, run_on, tmp_path / "moved", JOB, **FSDP, activation_checkpointing=True)
    assert (moved[0].steps, moved[0].facts["runtime"]["parallelism"]) == ([3, 4, 5], "fsdp")
    assert_alike(moved[1], alone(tmp_path / "alone", JOB))
    assert_same(moved[1].weights, saved(tmp_path / "moved", 6))
    assert_same(*(saved(tmp_path / name, 6, "optimizer.safetensors") for name in ("moved", "alone")), 1e-3)
    kinds = {file.suffix for file in (tmp_path / "moved").rglob("*") if file.is_file()}
    assert kinds == {".safetensors", ".json", ".jsonl"}


def test_a_sharded_resume_gives_the_same_bits(tmp_path):
    job = JOB | {"steps": 4, "shape": {"tied_embeddings": True}}
    whole = on_ranks(2, run_on, tmp_path / "whole", job, parallelism="fsdp")[0]
    on_ranks(2, run_on, tmp_path / "cut", job, stop=3, parallelism="fsdp")
    assert_same(on_ranks(2, run_on, tmp_path / "cut", job, parallelism="fsdp")[0].weights, whole.weights)


def test_experts_under_adamw_with_a_rank_that_has_no_sequence(tmp_path):
    job = JOB | {"optimizer": None, "sequences": 1, "shape": {"experts": 4}}
    assert_alike(on_ranks(2, run_on, tmp_path / "two", job, **FSDP)[0], alone(tmp_path / "one", job))


def rows_after_a_round_trip(ranks):
    """Four rows on three ranks leave the last with none."""
    whole = torch.arange(8.0).view(4, 2)
    sharded = distribute_tensor(torch.zeros(4, 2), init_device_mesh("cpu", (ranks.size,)), [Shard(0)])
    copy_rows(whole, sharded)
    gathered = gather_on_leader({"weight": sharded})["weight"]
    return len(local(sharded)), ranks.leader and torch.equal(gathered, whole)


def test_a_rank_may_hold_no_row_of_a_checkpoints_tensor():
    assert on_ranks(3, rows_after_a_round_trip) == [(2, True), (2, False), (0, False)]


def held(ranks):
    stepper = Stepper(make_job(optimizer=MUON), Runtime(parallelism="fsdp"), ranks)
    stepper.prepare(0, 0)
    stepper.step(0, 1.0, 0)
    tensors = (stepper.weights() | stepper.state()).values()
    return sum(each.to_local().numel() if hasattr(each, "to_local") else each.numel() for each in tensors) / sum(
        map(torch.numel, tensors)
    )


def test_each_rank_holds_its_share_of_the_weights_and_the_state():
    assert on_ranks(2, held) == pytest.approx([0.5, 0.5], abs=0.01)


def test_a_ternary_model_is_refused(tmp_path):
    ends = dict(outcomes(2, run_on, tmp_path, {"shape": {"weights": "ternary", "width": 32}}, **FSDP))
    assert "ternary or frozen. Use ddp" in ends["error"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_weights_suit_every_kind_of_part(tmp_path, precision):
    parts = {"layers": 3, "pattern": "ASL", "modes": 4, "chunk": 4, "experts": 3, "codebook": 8}
    job = {"steps": 3, "decay": 0, "shape": parts, "marks": {"evals": [(3, None)]}}
    sharded = on_ranks(2, run_on, tmp_path / "two", job, parallelism="fsdp", precision=precision)[0]
    assert sharded.losses == pytest.approx(alone(tmp_path / "one", job).losses, abs=0.03)


def tune_without_moving_the_model(ranks, sandbox):
    context = context_of(sandbox.project, "models/tuned")
    context.joined = ranks
    context.out.mkdir(parents=True, exist_ok=True)
    with mock.patch.object(LanguageModel, "to", side_effect=AssertionError("the whole model went to one device")):
        return sft.run(context)["completion_loss"]


def test_a_fine_tune_is_scored_and_trained_without_ever_being_whole_on_a_device(sandbox):
    with_base(sandbox, method="full", epochs=1, limit=24, validation=0.25).build("models/tuned")
    expected = sandbox.facts("models/tuned")["completion_loss"]
    discard(sandbox.project, "tuned")
    sandbox.set(runtime={"parallelism": "fsdp"}).build("models/base")
    assert on_ranks(2, tune_without_moving_the_model, sandbox)[1] == pytest.approx(expected, rel=1e-4)
