"""A GPU's updates and reductions, which take matrices in stacks, against the CPU's. Both run on the CPU here."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from model_helpers import as_on_a_gpu, backward, changed, optimizer_of, scrambled, some_ids
from torch.testing import assert_close
from train.harness import on_ranks
from train.tiny import assert_same, run_on

from lehr.model.kernels import stacks
from lehr.model.ternary.layers import Ternary, stacks_of
from lehr.model.transformer import Transformer
from lehr.params.model import Shape
from lehr.train.optim.ternary import RoundingNoise
from lehr.train.ranks import Ranks

# Neither 5 nor the group divides the sizes of its matrices, so each has padding of its own within a stack.
SHAPE = {"weights": "ternary", "group": 7, "experts": 4, "expert_passes": 2, "expert_width": 11, "codebook": 16}


def updated(**settings):
    """All state after some steps on made-up gradients, with noise that does not depend on the order of drawing."""
    model = scrambled(**SHAPE)
    model.blocks[0].feed_forward.experts[1].down.requires_grad_(False)
    optimizer, generator = optimizer_of(model, **settings), torch.Generator().manual_seed(0)
    tallies, ternary = optimizer.rules
    for _ in range(6):
        for size, probe in enumerate(ternary.probes.values(), 1):
            probe.grad = size * torch.randn(probe.shape, generator=generator)
        for probe in tallies.probes.values():
            probe.grad = torch.randint(100, probe.shape, generator=generator).float()
        with mock.patch.object(RoundingNoise, "draw", lambda _, shape: torch.full(shape, 0.5)):
            optimizer.step(1.0, torch.zeros(()))
    return model.state_dict() | optimizer.state()


@pytest.mark.parametrize("settings", [{"threshold": 20}, {"votes": "sign"}])
@pytest.mark.parametrize("most_values", [1 << 25, 1600])
def test_stacks_update_as_single_matrices_do(monkeypatch, settings, most_values):
    expected = updated(**settings)
    monkeypatch.setattr(stacks, "MOST_VALUES", most_values)
    with as_on_a_gpu():
        assert not changed(expected, updated(**settings))
    start = scrambled(**SHAPE).state_dict()
    assert {name.rpartition(".")[2] for name in changed(start, expected)} == {"packed", "scales", "bias"}


@pytest.mark.parametrize("shape", [SHAPE, {"weights": "ternary", "experts": 4}])
def test_unpacked_copies_are_aligned_as_compiled_kernels_expect(shape):
    model = scrambled(**shape)
    with as_on_a_gpu():
        model.logits(some_ids(2, 12))
    assert {part.unpacked.data_ptr() % 16 for part in model.modules() if isinstance(part, Ternary)} == {0}


def test_the_presets_matrices_make_few_stacks_of_bounded_size():
    shape = Shape(weights="ternary", layers=12, width=768, experts=8, expert_passes=4, codebook=1024)
    with torch.device("meta"):
        parts = [part for part in Transformer(shape, 260).modules() if isinstance(part, Ternary)]
    planned = stacks_of(parts, torch.device("cuda"))
    assert sum(map(len, planned)) == len(parts) == 233
    assert len(planned) <= 15
    assert max(len(alike) * alike[0].shape[0] * alike[0].shape[1] for alike in planned) <= 1 << 25


def test_a_gpus_noise_is_uniform_over_weights_and_over_steps():
    with as_on_a_gpu():
        noise = torch.stack([RoundingNoise(torch.tensor(10**6 + step)).draw((2000,)) for step in range(200)])
    assert noise.min() >= 0 and noise.max() < 1
    for vote in (0.03, 0.5, 0.9):
        rounded = (vote + noise).floor()
        assert (rounded.mean(1) - vote).abs().max() < 0.05
        assert (rounded.mean(0) - vote).abs().max() < 0.02


def reduced(ranks):
    """The all-reduces of a step in stacks, after checking the gradients against those of the whole batch."""
    ids, whole = some_ids(4, 12), scrambled(**SHAPE)
    expected = optimizer_of(whole).rules[-1].probes
    backward(whole, ids)
    with as_on_a_gpu(), mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        model = scrambled(**SHAPE)
        tallies, ternary = optimizer_of(model).rules
        backward(model, ids.chunk(2)[ranks.rank])
        tallies.gradients()
        assert_close(ternary.gradients(), [probe.grad for probe in expected.values()], atol=1e-4, rtol=1e-3)
    assert model.blocks[1].feed_forward.balance.counts[-1] == 4 * 11
    shapes = {probe.shape for rule in (tallies, ternary) for probe in rule.probes.values()}
    return all_reduce.call_count, len(shapes)


def test_ranks_reduce_once_a_shape():
    for reductions, shapes in on_ranks(2, reduced):
        assert reductions == shapes == 9


def run_grouped(ranks, folder, job, **runtime):
    with as_on_a_gpu():
        return run_on(ranks, folder, job, **runtime)


@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_grouped_experts_train_on_two_ranks_as_the_loop_does_on_one(tmp_path, parallelism):
    job = {"steps": 4, "decay": 0, "shape": {"experts": 4, "expert_passes": 2, "codebook": 16}}
    expected = run_on(Ranks(), tmp_path / "one", job)
    got, _ = on_ranks(2, run_grouped, tmp_path / "two", job, parallelism=parallelism)
    assert got.losses == pytest.approx(expected.losses, abs=1e-3)
    assert_same(got.weights, expected.weights, 2e-3)


def test_experts_and_a_codebook_take_fsdps_half_precision(tmp_path):
    job = {"steps": 3, "decay": 0, "shape": {"experts": 4, "expert_passes": 2, "codebook": 16}}
    expected = run_on(Ranks(), tmp_path / "one", job)
    got, _ = on_ranks(2, run_grouped, tmp_path / "two", job, parallelism="fsdp", precision="bf16")
    assert got.losses == pytest.approx(expected.losses, abs=0.05)
