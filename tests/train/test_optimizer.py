import pytest
import torch

from lehr.params.optimizer import OptimizerSettings
from lehr.train.optim.muon import Muon, orthogonalize
from lehr.train.optim.optimizers import Optimizer
from lehr.train.optim.rules import AdamW

# The first three steps of Polar Express (Amsel et al. 2025).
STEPS = [
    (8.156554524902461, -22.48329292557795, 15.878769915207462),
    (4.042929935166739, -2.808917465908714, 0.5000178451051316),
    (3.8916678022926607, -2.772484153217685, 0.5060648178503393),
]


def matrices(shape, count=3):
    generator = torch.Generator().manual_seed(0)
    return {f"m{i}": torch.nn.Parameter(torch.randn(shape, generator=generator)) for i in range(count)}


def test_adamw_is_torchs():
    ours, theirs = matrices((5, 4)), matrices((5, 4))
    optimizer = Optimizer([AdamW(ours, 0.01, (0.8, 0.95), 0.1)], 0.01, None)
    peer = torch.optim.AdamW(theirs.values(), 0.01, (0.8, 0.95), weight_decay=0.1)
    torch.manual_seed(0)
    for _ in range(10):
        for name in ours:
            ours[name].grad = torch.randn(5, 4)
            theirs[name].grad = ours[name].grad.clone()
        optimizer.step(1.0, torch.zeros(()))
        peer.step()
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("shape", [(12, 5), (5, 12)])
@pytest.mark.parametrize(("nesterov", "rows"), [(False, False), (True, True)])
def test_muon_is_the_polynomial_on_each_matrixs_singular_values(shape, nesterov, rows):
    ours = matrices(shape)
    naive = {name: weight.detach().double() for name, weight in ours.items()}
    momentum, energy = dict.fromkeys(ours, 0.0), dict.fromkeys(ours, 0.0)
    settings = OptimizerSettings(
        momentum=0.95, nesterov=nesterov, normalize_rows=rows, orthogonal_steps=3, weight_decay=0.1
    )
    optimizer = Optimizer([Muon(ours, 0.01, settings, torch.float32)], 0.01, None)
    torch.manual_seed(0)
    for _ in range(5):
        for name, weight in ours.items():
            weight.grad = gradient = torch.randn(shape)
            momentum[name] = 0.95 * momentum[name] + 0.05 * gradient.double()
            update = 0.95 * momentum[name] + 0.05 * gradient if nesterov else momentum[name]
            left, values, right = torch.linalg.svd(update / (1.02 * update.norm()), full_matrices=False)
            for a, b, c in STEPS:
                values = a * values + b * values**3 + c * values**5
            update = left * values @ right
            if rows:
                energy[name] = 0.95 * energy[name] + 0.05 * update.square().mean(1, keepdim=True)
                even = update / energy[name].sqrt()
                update = even * update.norm() / even.norm()
            naive[name] = naive[name] * (1 - 0.005 * 0.1) - 0.005 * max(1, shape[0] / shape[1]) ** 0.5 * update
        optimizer.step(0.5, torch.zeros(()))
    torch.testing.assert_close({name: weight.double() for name, weight in ours.items()}, naive, atol=1e-5, rtol=0)


def test_five_steps_bring_every_singular_value_near_one():
    values = torch.linalg.svdvals(orthogonalize(torch.stack(list(matrices((16, 48)).values())).detach(), 5))
    assert 0.8 < values.min() < values.max() < 1.2


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_step_that_is_not_finite_changes_nothing(poison):
    first, second = matrices((6, 4)), {"v": torch.nn.Parameter(torch.ones(4))}
    rules = [
        Muon(first, 0.01, OptimizerSettings(weight_decay=0.1), torch.float32),
        AdamW(second, 0.01, (0.9, 0.9), 0.1),
    ]
    optimizer, weights = Optimizer(rules, 0.01, 1.0), first | second
    for bad in (False, True):
        for weight in weights.values():
            weight.grad = torch.randn_like(weight)
        before = {name: tensor.clone() for name, tensor in (weights | optimizer.state()).items()}
        first["m1"].grad[0, 0] = poison if bad else 1
        assert optimizer.step(1.0, torch.zeros(()))[1] == bad
    torch.testing.assert_close(weights | optimizer.state(), before, rtol=0, atol=0)
