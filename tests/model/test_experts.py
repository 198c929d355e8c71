"""Experts and the bottleneck."""

import pytest
import torch
import torch.nn.functional as F
from model_helpers import VOCABULARY, backward, optimizer_of, scrambled, some_ids
from torch.testing import assert_close

from lehr.model.language_model import Batch
from lehr.model.moe import BIAS_UNIT
from lehr.model.profiles import profile_of
from lehr.params.model import Shape


def one_token(layer, token):
    """The output and the picks of each pass, written out."""
    total, weight, state, picks, count = 0, 1.0, token, [], len(layer.experts)
    while len(picks) < layer.passes and weight >= 0.2:
        scores = layer.router(state)
        ranked = sorted(range(count), key=lambda index: -(scores[index] + layer.balance.bias[index] * BIAS_UNIT))
        picks.append(ranked[: layer.chosen])
        total = total + weight * sum(2 * scores[index].sigmoid() * layer.experts[index](state) for index in picks[-1])
        weight, state = weight * scores[-1].sigmoid(), F.rms_norm(token + total, token.shape, eps=1e-6)
    return total, picks


@pytest.mark.parametrize(("chosen", "passes"), [(1, 1), (2, 1), (4, 1), (2, 4)])
def test_experts_match_a_loop_over_tokens(chosen, passes):
    layer = scrambled(experts=4, active_experts=chosen, expert_passes=passes).blocks[0].feed_forward.double()
    layer.balance.bias += torch.tensor([0, 2000, -2000, 0])
    probe = layer.balance.listen(torch.device("cpu"))
    tokens = torch.randn(30, 24, dtype=torch.float64, requires_grad=True)
    outputs, picks = zip(*(one_token(layer, token) for token in tokens), strict=True)
    got, expected, leaves = layer(tokens), torch.stack(outputs), [tokens, *layer.parameters()]
    assert_close(got, expected)
    *gradients, counts = torch.autograd.grad(got.square().sum(), [*leaves, probe])
    assert_close(gradients, list(torch.autograd.grad(expected.square().sum(), leaves, materialize_grads=True)))
    flat = [index for token in picks for each in token for index in each]
    assert counts.tolist() == [*map(flat.count, range(4)), 30]
    assert {min(2, passes), passes} <= set(map(len, picks))


def test_active_parameters_are_those_that_one_token_uses():
    model = scrambled(experts=5)
    backward(model, some_ids(1, 2))
    idle = sum(each.numel() for name, each in model.named_parameters() if "experts" in name and not each.grad.any())
    assert model.sizes()["active_parameters"] == model.sizes()["parameters"] - idle
    routers = 4 * 128 * 8
    dense, routed = (profile_of(Shape(experts=experts), VOCABULARY) for experts in (0, 8))
    assert routed.active_parameters == dense.parameters + routers


def test_the_flops_taken_are_those_of_a_shape_with_so_many_passes():
    model = scrambled(experts=4, expert_passes=4)
    two, three, four = (scrambled(experts=4, expert_passes=count).sizes()["flops_per_token"] for count in (2, 3, 4))
    assert model.flops_taken({"expert_passes": 2.5}) == (two + three) / 2
    assert model.flops_taken({"expert_passes": None}) == model.flops_taken({}) == four


@pytest.mark.parametrize(("rate", "even"), [(0.1, True), (0.0, False)])
def test_balancing_evens_out_a_skewed_load(rate, even):
    model = scrambled(layers=1, experts=4, active_experts=1)
    model.blocks[0].feed_forward.balance.bias[0] = round(2 / BIAS_UNIT)
    optimizer = optimizer_of(model, lr=1e-9, balance_rate=rate)
    for step in range(40):
        optimizer.step(1.0, backward(model, some_ids(32, 17, step)))
    figures = model.statistics()
    assert (figures["expert_load_max"] < 1.25 and figures["expert_load_min"] > 0.75) == even


def test_padding_is_not_counted_and_a_skipped_step_moves_no_bias():
    model = scrambled(layers=1, experts=4)
    optimizer, balance = optimizer_of(model), model.blocks[0].feed_forward.balance
    model(Batch.padded([[1, 2, 3, 4, 5], [6, 7]], [[2, 3, 4, 5, 6], [7, 8]])).backward()
    optimizer.step(1.0, torch.tensor(torch.nan))
    assert (balance.counts[:-1].sum(), balance.counts[-1]) == (14, 7)
    assert not balance.bias.any()


def test_the_bottleneck_lets_only_codes_through_and_logs_their_use():
    model, ids = scrambled(codebook=64, codes=1), some_ids(4, 21)
    outputs = []
    model.bottleneck.register_forward_hook(lambda _, __, output: outputs.append(output.detach().flatten(0, 1)))
    entries = model.bottleneck.up(F.normalize(model.bottleneck.codebook.weight) * 8**0.5).detach()
    loss = backward(model, ids)
    assert_close(loss, F.cross_entropy(model.logits(ids[:, :-1]).mT, ids[:, 1:]))
    optimizer = optimizer_of(model)
    optimizer.step(1.0, backward(model, ids))
    distance, picks = (outputs[-1][:, None] - entries).norm(dim=-1).min(1)
    assert distance.max() < 1e-4
    shares = picks.unique(return_counts=True)[1] / len(picks)
    expected = {"codebook_used": len(shares) / 64, "codebook_perplexity": (shares**-shares).prod().item()}
    assert {key: value.item() for key, value in model.statistics().items()} == pytest.approx(expected, rel=1e-4)


def test_entries_move_towards_the_vectors_that_pick_them():
    layer, stream = scrambled(codebook=8).bottleneck, torch.randn(1, 200, 24)
    vectors = F.normalize(layer.down(stream).view(-1, 8)).detach()

    def nearness():
        return (vectors @ F.normalize(layer.codebook.weight).T).amax(1).mean()

    before = nearness()
    layer(stream).mean().backward()
    layer.codebook.weight.data -= layer.codebook.weight.grad
    assert nearness() > before + 0.005
