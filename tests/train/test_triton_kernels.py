"""The Triton kernels against torch: on a GPU if there is one, and else under Triton's interpreter."""

from importlib.util import find_spec
from unittest import mock

import pytest
import torch
from model_helpers import as_on_a_gpu, backward, optimizer_of, scrambled, some_ids
from torch.testing import assert_close

from lehr.model.loss import IGNORE
from lehr.model.ternary import trits
from lehr.model.ternary.layers import Ternary, TernaryLinear
from lehr.train.optim.ternary import count_votes

pytestmark = pytest.mark.skipif(not find_spec("triton"), reason="needs the triton extra")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")

    torch.manual_seed(0)
    from lehr.model.ternary import triton_kernels

    return triton_kernels


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, *([torch.bfloat16] if DEVICE == "cuda" else [])])
@pytest.mark.parametrize(("vocab_size", "columns"), [(5, 5), (8190, 8256), (20_001, 20_032)])
def test_the_cross_entropy(dtype, vocab_size, columns):
    from lehr.model.kernels.triton_softmax import cross_entropy

    logits = (4 * torch.randn(4, columns, device=DEVICE) - 100).to(dtype)
    logits[0, 0] = 500  # So this row's target has a probability that rounds to zero.
    logits[:, vocab_size:] = 0
    targets = torch.tensor([1, IGNORE, 0, vocab_size - 1], device=DEVICE)
    exact = logits.double().requires_grad_()
    expected = torch.nn.functional.cross_entropy(exact[:, :vocab_size], targets, reduction="sum")
    nats, gradient = cross_entropy(logits, targets, vocab_size)
    assert_close(nats, expected.float())
    assert_close(gradient, torch.autograd.grad(expected, exact)[0].to(dtype), atol=2e-5, rtol=0.01)


@pytest.mark.parametrize(("rows", "shape", "group"), [(0, (3, 3), 32), (1, (7, 13), 4), (70, (96, 67), 32)])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 2e-2)])
def test_the_product(kernels, rows, shape, group, transposed, dtype, tolerance):
    part = Ternary(*shape, group, 1.0).to(DEVICE)
    part.scales.random_(-20, 5)
    inputs = torch.randn(shape[0 if transposed else 1], rows, device=DEVICE).to(dtype).T
    got = kernels.packed_product(inputs, part.packed, part.scales, shape, group, transposed)
    assert got.dtype == dtype
    assert_close(got.float(), inputs.float() @ (part.weight if transposed else part.weight.T), atol=tolerance, rtol=0)


@pytest.mark.parametrize("count", [1, 9, 6001])
@pytest.mark.parametrize("threshold", [1, 3, 127])
def test_the_update(kernels, count, threshold):
    values = torch.randint(-1, 2, (count,), device=DEVICE)
    counters = torch.randint(1 - threshold, threshold, (count,), dtype=torch.int8, device=DEVICE)
    votes, noise = threshold * torch.randn(count, device=DEVICE), torch.rand(count, device=DEVICE)
    packed, expected = trits.pack(values), counters.clone()
    kernels.packed_update(packed, counters, votes, noise, threshold)
    assert torch.equal(packed, trits.pack(count_votes(values, expected, votes, noise, threshold, 1)))
    assert torch.equal(counters, expected)


def test_the_update_of_a_stack(kernels):
    values = torch.randint(-1, 2, (3, 41, 127), device=DEVICE)  # Each matrix ends within a byte.
    counters = torch.randint(-2, 3, values.shape, dtype=torch.int8, device=DEVICE)
    votes, noise = 3 * torch.randn(values.shape, device=DEVICE), torch.rand(values.shape, device=DEVICE)
    packed, expected = trits.pack(values, stacked=True), counters.clone()
    kernels.packed_update(packed, counters, votes, noise, 3)
    moved = count_votes(values, expected, votes, noise, 3, 1)
    assert torch.equal(packed, torch.stack([trits.pack(matrix) for matrix in moved]))
    assert torch.equal(counters, expected)


@torch.no_grad()
def test_only_a_few_rows_take_the_packed_product_and_they_need_no_copy(kernels):
    model = scrambled(layers=1, weights="ternary", experts=3)
    expected = model.logits(some_ids(1, 17))
    projections = [part for part in model.to(DEVICE).modules() if isinstance(part, TernaryLinear)]
    for part in projections:
        part.backend = "triton"
    for length, packed in ((16, True), (17, False)):
        with as_on_a_gpu(), mock.patch.object(kernels, "packed_product", wraps=kernels.packed_product) as product:
            logits = model.logits(some_ids(1, 17)[:, :length].to(DEVICE))
        assert_close(logits.cpu(), expected[:, :length], atol=1e-3, rtol=0)
        assert product.called == packed
        assert {part.unpacked is None for part in projections} == {packed}


def test_both_back_ends_train_alike():
    results = []
    for backend in ("torch", "triton"):
        model = scrambled(layers=1, weights="ternary").to(DEVICE)
        optimizer = optimizer_of(model, backend=backend, threshold=16)
        losses = []
        for step in range(2):
            losses.append(backward(model, some_ids(2, 12, step).to(DEVICE)))
            optimizer.step(1.0, losses[-1])
        results.append((losses, torch.cat([each.flatten() for each in model.state_dict().values()])))
    assert_close(results[1][0], results[0][0], atol=1e-3, rtol=0)
    assert (results[1][1] == results[0][1]).float().mean() > 0.995
