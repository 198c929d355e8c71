"""The batch, the path and the bits do not depend on how a run is laid out or cut up."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from train.harness import on_ranks
from train.tiny import MUON, assert_same, curve, make_job, run, run_on, saved, saved_steps, terminate

from lehr.model.language_model import Batch
from lehr.model.loss import IGNORE
from lehr.params.optimizer import Decay
from lehr.train.checkpoint.on_disk import Checkpoint
from lehr.train.loaders.feed import Prefetcher
from lehr.train.ranks import Ranks

OPTIMIZERS = {
    "adamw": {"name": "adamw", "lr": 0.01, "weight_decay": 0.1, "clip": 1},
    "muon": MUON,
    "plain muon": MUON | {"nesterov": False, "normalize_rows": False, "orthogonal_steps": 3, "weight_decay": 0.1},
}


def test_the_loop_is_a_textbook_loop(tmp_path):
    job = make_job(optimizer=OPTIMIZERS["adamw"])
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in job.model.parameters()]
    optimizer, losses = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    for step, multiple in enumerate([0.5, 1, 1, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]):
        (batch,) = job.feed.batches(range(5 * step, 5 * step + 5), 5)
        loss = F.cross_entropy(job.model.logits(batch.inputs).flatten(0, 1), batch.targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(job.model.parameters(), 1)
        for group in groups:
            group["lr"] = 0.01 * multiple
        optimizer.step()
        losses.append(loss.item())
    result = run(tmp_path, make_job(optimizer=OPTIMIZERS["adamw"]), micro_batch=2)
    assert result.losses == pytest.approx(losses, abs=1e-5)
    assert_same(result.weights, {name: value.numpy() for name, value in job.model.state_dict().items()}, 1e-4)


@pytest.mark.parametrize("micro_batch", [1, 3, 64])
def test_any_micro_batch_gives_the_same_run(tmp_path, micro_batch):
    whole, cut = run(tmp_path / "a", micro_batch=5), run(tmp_path / "b", micro_batch=micro_batch)
    assert cut.read == whole.read == list(range(60))
    assert cut.losses == pytest.approx(whole.losses, abs=1e-5)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_one_then_three_then_two_ranks_see_the_batches_of_one(tmp_path, optimizer):
    job = {"optimizer": OPTIMIZERS[optimizer], "marks": {"evals": [(3, None)]}}
    alone = run_on(Ranks(), tmp_path / "alone", job)
    first = run(tmp_path / "mixed", make_job(events={3: terminate}, **job))
    second = on_ranks(3, run_on, tmp_path / "mixed", job, stop=8, micro_batch=1)
    third = on_ranks(2, run_on, tmp_path / "mixed", job, micro_batch=2)
    assert [each.steps[0] for each in (first, second[0], third[0])] == [0, 4, 8]
    assert sorted(item for each in (first, *second, *third) for item in each.read) == list(range(60))
    assert third[0].losses == pytest.approx(alone.losses, abs=1e-4)
    assert third[0].rows[-1]["evals"] == pytest.approx(alone.rows[-1]["evals"], abs=1e-4)
    assert_same(third[0].weights, third[1].weights)


def test_more_ranks_than_sequences(tmp_path):
    alone, spread = run(tmp_path / "a", make_job(sequences=2)), on_ranks(3, run_on, tmp_path / "b", {"sequences": 2})
    assert spread[0].losses == pytest.approx(alone.losses, abs=1e-4)


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_resume_at_every_step_gives_the_same_bits(tmp_path, optimizer):
    whole = run(tmp_path / "whole", make_job(optimizer=OPTIMIZERS[optimizer]))
    for step in range(12):
        cut = run(tmp_path / "cut", make_job(optimizer=OPTIMIZERS[optimizer], events={step: terminate}))
        assert cut.steps == [step]
    assert cut.losses == whole.losses
    assert [row["step"] for row in cut.rows] == list(range(1, 13))
    assert_same(cut.weights, whole.weights)
    assert_same(*(saved(tmp_path / name, 12, "optimizer.safetensors") for name in ("cut", "whole")))


def test_a_resume_on_three_ranks_gives_the_same_bits(tmp_path):
    job = {"optimizer": MUON, "steps": 8}
    whole = on_ranks(3, run_on, tmp_path / "whole", job)[0]
    assert on_ranks(3, run_on, tmp_path / "cut", job, stop=3)[0].facts is None
    assert_same(on_ranks(3, run_on, tmp_path / "cut", job)[0].weights, whole.weights)


def cooldown(trunk_folder, **more):
    job = make_job(optimizer=MUON, branch=Checkpoint(next(trunk_folder.glob("checkpoints/step-00000005-*"))), **more)
    job.curve = curve().branch(Decay(start=5, steps=3, shape="linear", floor=0))
    return job


def test_a_cooldown_has_the_bits_of_a_run_scheduled_that_way(tmp_path):
    run(tmp_path / "trunk", make_job(optimizer=MUON, marks={"branches": [5]}))
    branched = run(tmp_path / "cooldown", cooldown(tmp_path / "trunk"))
    scheduled = run(tmp_path / "scheduled", make_job(8, 3, MUON))
    assert branched.read == list(range(25, 40))
    assert branched.facts["own_tokens"] == 3 * 40
    assert_same(branched.weights, scheduled.weights)
    fresh = run(tmp_path / "fresh", cooldown(tmp_path / "trunk", keep_optimizer=False))
    assert fresh.losses[5] == branched.losses[5]
    assert fresh.losses[6] != branched.losses[6]


def test_a_longer_run_goes_on_from_where_the_shorter_began_to_decay(tmp_path):
    run(tmp_path / "short", make_job(marks={"branches": [8]}))
    longer = run(tmp_path / "long", make_job(16), shelves=[tmp_path / "short/checkpoints"])
    assert longer.steps == list(range(8, 16))
    assert [row["step"] for row in longer.rows] == list(range(1, 17))
    assert_same(longer.weights, run(tmp_path / "scratch", make_job(16)).weights)


def test_a_new_branch_point_trains_only_from_the_one_before(tmp_path):
    old = run(tmp_path / "old", make_job(marks={"branches": [3, 8]}))
    new = run(tmp_path / "new", make_job(marks={"branches": [3, 5, 8]}), shelves=[tmp_path / "old/checkpoints"])
    assert new.steps == [3, 4]
    assert saved_steps(tmp_path / "new/checkpoints") == dict.fromkeys([3, 5, 8, 12], True)
    assert new.losses == old.losses
    assert_same(new.weights, old.weights)


def test_another_path_borrows_nothing(tmp_path):
    run(tmp_path / "old", make_job(marks={"branches": [8]}))
    other = make_job(optimizer={"name": "adamw", "lr": 0.02})
    assert run(tmp_path / "new", other, shelves=[tmp_path / "old/checkpoints"]).steps == list(range(12))


def lopsided(ranks, folder, **runtime):
    """Items with 1 to 8 labelled positions."""
    job = make_job(4, 0)
    feed, plain = job.feed, job.feed.batches

    def batches(items, micro_batch):
        for start in range(0, len(items), micro_batch):
            some = items[start : start + micro_batch]
            (batch,) = plain(some, micro_batch)
            ignored = torch.arange(8) > torch.tensor([item * 7 % 8 for item in some])[:, None]
            yield Batch(batch.inputs, batch.targets.masked_fill(ignored, IGNORE))

    feed.batches, feed.weight, feed.uneven = batches, lambda items: sum(item * 7 % 8 + 1 for item in items), True
    return run(folder, job, ranks, **runtime)


def test_tokens_weigh_alike_however_unequal_items_are_grouped(tmp_path):
    batched = lopsided(None, tmp_path / "a", micro_batch=5)
    for other in (lopsided(None, tmp_path / "b", micro_batch=1), on_ranks(2, lopsided, tmp_path / "c")[0]):
        np.testing.assert_allclose(*([row["grad_norm"] for row in each.rows] for each in (other, batched)), rtol=1e-4)


def test_prefetched_batches_are_the_feeds_even_when_the_plan_changes():
    feed = make_job().feed
    prefetcher = Prefetcher(feed, torch.device("cpu"))
    for begun, wanted, reads in [(3, 3, 5), (3, 2, 10)]:
        feed.read.clear()
        prefetcher.start(range(5, 10), begun)
        got = prefetcher.batches(range(5, 10), wanted)
        assert len(feed.read) == reads
        assert [b.inputs.tolist() for b in got] == [b.inputs.tolist() for b in feed.batches(range(5, 10), wanted)]


GOLDEN = {"adamw": [3.3118, 2.7723, 2.4676, 1.9891, 1.9238], "muon": [2.9977, 1.9231, 1.5069, 0.947, 0.982]}


@pytest.mark.parametrize("name", GOLDEN)
def test_the_golden_loss_curve(tmp_path, name):
    """If this changes on purpose, bump the revision in pipeline/kinds.py: stored models are then out of date."""
    losses = run(tmp_path, make_job(25, 10, OPTIMIZERS[name])).losses
    assert losses[4::5] == pytest.approx(GOLDEN[name], abs=2e-3)


def test_a_short_context_serves_the_same_tokens_from_more_places():
    from lehr.train.loaders.feed import ShortFirstFeed

    plain = make_job().feed
    short = ShortFirstFeed(plain, plain.length // 4, steps=9)

    def rows(feed, steps, share=slice(None)):
        batches = [batch for step in steps for batch in feed.batches(feed.items(step)[share], 2)]
        return torch.cat([torch.stack([batch.inputs, batch.targets], -1) for batch in batches])

    whole = rows(plain, range(4, 8))
    assert sorted(rows(short, range(4, 8)).tolist()) == sorted(whole.view(-1, short.short, 2).tolist())
    assert torch.equal(rows(short, [4]), whole[:, : short.short])
    assert torch.equal(rows(short, [5], slice(1, None)), rows(short, [5])[4:])
    assert torch.equal(rows(short, [8]), rows(plain, [8]))
