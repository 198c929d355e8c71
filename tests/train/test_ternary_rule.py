"""Votes, counters and the audit."""

import pytest
import torch
from model_helpers import SHAPES, backward, changed, copy_of, optimizer_of, scrambled, some_ids
from torch import nn

from lehr.errors import LehrError
from lehr.model.ternary.layers import Ternary
from lehr.params.optimizer import OptimizerSettings
from lehr.train.optim.ternary import TernaryRule, audit, count_votes

GO = torch.zeros(())


def lone_matrix(rows=1, columns=3, **settings):
    part = Ternary(rows, columns, group=32, std=1.0, zero=True)
    return part, TernaryRule({"part": part}, OptimizerSettings(**settings))


def vote(part, rule, gradient, multiplier=1.0):
    part.probe.grad = torch.as_tensor(gradient, dtype=torch.float32).expand(part.shape).clone()
    rule.step(multiplier, GO)
    return part.weight.sign().flatten().tolist()


def test_three_net_signs_move_a_weight_by_one():
    part, rule = lone_matrix(votes="sign")
    moves = [vote(part, rule, [-1e-9, 5.0, wavering]) for wavering in (1, 1, -1, 1, 1, 1)]
    assert moves == [[0, 0, 0]] * 2 + [[1, -1, 0]] * 2 + [[1, -1, -1]] * 2


def test_scales_grow_when_weights_can_go_no_further_and_shrink_when_opposed():
    part, rule = lone_matrix(votes="sign")
    start = part.scales.item()
    for _ in range(9):
        vote(part, rule, -1.0)
    assert part.scales.item() == start + 2
    for _ in range(3):
        vote(part, rule, 1.0)
    assert part.scales.item() == start + 1


@pytest.mark.parametrize("size", [1e-12, 1e6])
def test_scaled_votes_are_the_gradient_over_its_rms_rounded_without_bias(size):
    part, rule = lone_matrix(5000, 2)
    vote(part, rule, [size, -7 * size], multiplier=0.11)  # The RMS is five times the size, and a tenth is added.
    counters = rule.state()["part.counters"]
    assert counters.float().mean(0).tolist() == pytest.approx([-0.32, 2.24], abs=0.03)
    assert counters.unique().tolist() == [-1, 0, 2, 3]


def test_counters_and_values_never_wrap():
    values, counters = torch.tensor([127, -127, 0], dtype=torch.int8), torch.tensor([126, -126, 126], dtype=torch.int8)
    moved = count_votes(values, counters, torch.tensor([200.0, -200.0, 200.0]), torch.zeros(3), 127, 127)
    assert (moved.tolist(), counters.tolist()) == ([127, -127, 1], [126, -126, 0])


def trained(steps=6, micro_batch=None, prepare=lambda model: None, **shape):
    model = scrambled(**{"weights": "ternary"} | shape)
    prepare(model)
    before, optimizer = copy_of(model.state_dict()), optimizer_of(model)
    for step in range(steps):
        torch.rand(micro_batch or 0)  # Rounding must not depend on the global generator.
        optimizer.step(1.0, backward(model, some_ids(4, 12, step), micro_batch))
    return model, optimizer, changed(before, model.state_dict())


def test_counters_move_on_the_whole_batch():
    whole, cut = (trained(2, micro_batch)[1].state() for micro_batch in (None, 1))
    same = torch.cat([(whole[name] == cut[name]).flatten() for name in whole])
    assert same.float().mean() > 0.999


def test_a_non_finite_step_changes_nothing():
    model, optimizer, _ = trained(2)
    before = copy_of(model.state_dict() | optimizer.state())
    loss = backward(model, some_ids(4, 12))
    model.embed.probe.grad[0, 0] = torch.inf
    assert optimizer.step(1.0, loss)[1] == 1
    assert not changed(before, model.state_dict() | optimizer.state())


def test_frozen_parts_keep_their_trits_and_biases():
    def freeze(model):
        for name, part in model.trainable_parts().items():
            part.requires_grad_(not name.startswith(("blocks.0.", "embed")))

    model, optimizer, moved = trained(prepare=freeze, experts=3)
    assert not any(name.startswith(("blocks.0.", "embed")) for name in [*moved, *optimizer.state()])
    assert {"head.packed", "blocks.1.mixer.qkv.packed", "blocks.1.feed_forward.balance.bias"} <= moved
    assert not optimizer_of(model.requires_grad_(False)).rules


def test_parts_are_found_anywhere_in_the_model():
    model = scrambled(weights="ternary")
    model.extra = nn.Sequential(model.parts.embedding(3, 4), model.parts.norm(4), model.parts.projection(4, 24))
    optimizer = optimizer_of(model)
    loss = model.transform(model.extra(torch.tensor([[0, 1, 2]]))).sum()
    loss.backward()
    optimizer.step(1.0, loss.detach())
    assert optimizer.state()["extra.0.counters"].any() and optimizer.state()["extra.2.counters"].any()


def test_the_audit_measures_what_lives_between_steps(capsys):
    model, optimizer, _ = trained(2, **SHAPES["all"])
    report = audit(model, optimizer.rules[-1])
    assert report.weights == model.sizes()["parameters"]
    assert 1.85 <= report.model_bits < 2.0
    assert report.state_bits - report.model_bits == pytest.approx(8.25, abs=0.01)
    assert str(report) in capsys.readouterr().err
    assert not any(each.is_floating_point() for each in (model.state_dict() | optimizer.state()).values())


@pytest.mark.parametrize(
    ("plant", "name"),
    [
        (lambda model, _: setattr(model.norm, "gain", nn.Parameter(torch.zeros(()))), "norm.gain"),
        (lambda model, _: setattr(model.head, "cached", model.head.weight.detach()), "head.cached"),
        (lambda _, rule: setattr(rule, "moments", {"head": torch.zeros(4)}), "moments.head"),
        (lambda model, _: backward(model, some_ids(1, 3)), "embed.probe.grad"),
    ],
)
def test_the_audit_finds_a_planted_float(plant, name):
    model, optimizer, _ = trained(0)
    plant(model, optimizer.rules[-1])
    with pytest.raises(LehrError, match=f"audit failed: {name} holds"):
        audit(model, optimizer.rules[-1])


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_triton_is_refused_where_it_cannot_run(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    with pytest.raises(LehrError, match=r"optimizer\.backend.* needs"):
        lone_matrix(backend="triton")
