"""Objectives and optimiser rules from a project's own file, against plain PyTorch loops."""

import pytest
import torch
import torch.nn.functional as F
from plugin_helpers import IDEAS, with_ideas
from train.harness import on_ranks
from train.tiny import assert_same, make_job, run, terminate

from lehr.errors import LehrError
from lehr.model.language_model import Batch
from lehr.params.plugin_use import PluginUse
from lehr.registry.lookup import naming
from lehr.train.job import objective_of

LION = {"name": "adamw", "lr": 0.01, "rule": {"name": "Lion", "lr": 0.003}}


def z_loss_job(**options):
    with naming([IDEAS]):
        return make_job(6, 2, objective=objective_of(PluginUse(name="z_loss", weight=0.1)), **options)


def z_loss_run(ranks, folder, sequences, **runtime):
    return run(folder, z_loss_job(sequences=sequences), ranks, **runtime)


def batch_of(job, step):
    (batch,) = job.feed.batches(job.feed.items(step), 100)
    return batch


def test_an_objective_trains_as_in_a_plain_loop(tmp_path):
    result, job = run(tmp_path, z_loss_job(), micro_batch=2), make_job(6, 2)
    optimizer = torch.optim.AdamW(job.model.parameters(), betas=(0.9, 0.95), weight_decay=0)
    for step, row in enumerate(result.rows):
        batch = batch_of(job, step)
        logits = job.model.logits(batch.inputs).flatten(0, 1)
        z = logits.logsumexp(-1).square().mean()
        loss = F.cross_entropy(logits, batch.targets.flatten()) + 0.1 * z
        assert (row["loss"], row["objective_z"]) == pytest.approx((loss.item(), z.item()), abs=1e-4)
        optimizer.param_groups[0]["lr"] = 0.01 * job.curve.multiplier(step)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.mark.parametrize(("parallelism", "sequences"), [("ddp", 1), ("ddp", 5), ("fsdp", 5)])
def test_an_objective_gives_the_same_on_two_ranks_even_if_one_is_idle(tmp_path, parallelism, sequences):
    alone = z_loss_run(None, tmp_path / "alone", sequences)
    shared = on_ranks(2, z_loss_run, tmp_path / "two", sequences, parallelism=parallelism, micro_batch=1)[0]
    for key in ("loss", "objective_z", "grad_norm"):
        assert [row[key] for row in shared.rows] == pytest.approx([row[key] for row in alone.rows], abs=2e-4)


def test_a_rule_updates_the_matrices_as_written_and_leaves_the_rest_to_adamw(tmp_path):
    with naming([IDEAS]):
        result = run(tmp_path, make_job(4, 0, LION))
    job = make_job(4, 0)
    matrices = [weight for weight in job.model.blocks.parameters() if weight.ndim == 2]
    rest = [weight for weight in job.model.parameters() if weight not in set(matrices)]
    adamw = torch.optim.AdamW(rest, betas=(0.9, 0.95), weight_decay=0)
    momenta = [torch.zeros_like(weight) for weight in matrices]
    for step in range(4):
        batch, multiplier = batch_of(job, step), job.curve.multiplier(step)
        loss = job.model(batch) / batch.targets.numel()
        assert result.losses[step] == pytest.approx(loss.item(), abs=1e-4)
        loss.backward()
        adamw.param_groups[0]["lr"] = 0.01 * multiplier
        adamw.step()
        for weight, momentum in zip(matrices, momenta, strict=True):
            weight.data -= 0.003 * multiplier * (0.9 * momentum + 0.1 * weight.grad).sign()
            momentum.mul_(0.99).add_(0.01 * weight.grad)
        job.model.zero_grad()
    assert result.rows[-1]["lr"] == 0.003


def test_a_run_with_a_rule_resumes_to_the_same_bits(tmp_path):
    with naming([IDEAS]):
        unbroken = run(tmp_path / "unbroken", make_job(optimizer=LION))
        run(tmp_path / "broken", make_job(optimizer=LION, events={4: terminate}))
        resumed = run(tmp_path / "broken", make_job(optimizer=LION))
    assert resumed.steps[0] == 5
    assert_same(resumed.weights, unbroken.weights)


def test_an_objective_reaches_runs_cooldowns_and_fine_tunes(sandbox):
    with_ideas(sandbox).set(
        runs={"small": {"objective": "z_loss", "tokens": 2560}},
        cooldowns={"cooled": {"from": "small", "at": 1280, "tokens": 256}},
        sft={"tuned": {"from": "small", "pairs": "data/pairs.jsonl", "objective": {"name": "z_loss", "weight": 0}}},
    )
    sandbox.set(sft={"plain": {"from": "small", "pairs": "data/pairs.jsonl"}}).build()
    assert all("objective_z" in sandbox.rows(name)[-1] for name in ("small", "cooled", "tuned"))
    # Without its penalty it is the cross-entropy, also of packed examples whose prompts carry no loss.
    tuned, plain = ([row["loss"] for row in sandbox.rows(name)] for name in ("tuned", "plain"))
    assert sandbox.facts("models/tuned")["packed"] and tuned == pytest.approx(plain, abs=1e-4)


def test_an_objective_that_returns_no_sum_is_refused(tmp_path):
    (tmp_path / "rows.py").write_text(
        "from lehr import plugin\n@plugin.objective\ndef rows(model, batch):\n    return model(batch, per_token=True)\n"
    )
    with naming([tmp_path / "rows.py"]), pytest.raises(LehrError, match=r"rows in rows\.py must return.*a sum"):
        objective_of(PluginUse(name="rows"))(make_job().model, Batch.idle())


@pytest.mark.parametrize("setting", [{"objective": "z_loss"}, {"model": {"mlp": "SquaredRelu"}}])
def test_a_cpu_with_bf16_units_runs_a_plugins_passes_in_fp32(sandbox, monkeypatch, setting):
    monkeypatch.setattr("lehr.model.devices.BF16_UNITS", True)
    with_ideas(sandbox).set(defaults={"model": {"width": 96}}, runs={"small": setting}).build("models/small")
    assert sandbox.facts("models/small")["runtime"]["precision"] == "fp32"
