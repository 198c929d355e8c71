"""The simulation itself: it must notice each fault that the other tests rely on it to notice."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from simulated.cards import H100, MAC, RTX, T4
from simulated.process import ONE_WORKER, on_device

pytestmark = ONE_WORKER


def gradient_gap(watch):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(4, 3), torch.randn(5, 4)
    expected = torch.autograd.grad(layer(inputs).square().sum(), layer.weight)[0]
    layer.to(watch.device)(inputs.to(watch.device)).square().sum().backward()
    return layer.weight.grad.device.type, float((layer.weight.grad.cpu() - expected).abs().max())


@pytest.mark.parametrize("card", [H100, MAC], ids=["H100", "Mac"])
def test_it_computes_the_cpus_gradients(card):
    assert on_device(card, gradient_gap) == (card.type, 0)


def evaluate(watch, expression):
    tensor = torch.arange(4.0, device=watch.device)
    watch.clear()
    eval(expression, {"torch": torch, "x": tensor})
    return sum(watch.waits.values())


@pytest.mark.parametrize(
    ("expression", "waits"),
    [
        ("(x * 2).sum().clamp(min=0)", 0),
        ("torch.ones(4).pin_memory().to(x.device, non_blocking=True)", 0),
        ("float(x.sum())", 1),
        ("1 if x[0] else 2", 1),
        ("x.tolist()", 1),
        ("x[x > 1]", 1),
        ("torch.tensor([1.0], device=x.device)", 1),
        ("x.repeat_interleave(x.long())", 1),
    ],
)
def test_it_counts_waits(expression, waits):
    assert on_device(T4, evaluate, expression) == waits


@pytest.mark.parametrize(
    ("card", "expression", "message"),
    [
        (T4, "x + torch.ones(4)", "two devices"),
        (MAC, "torch.cat([x, torch.ones(4)])", "two devices"),
        (MAC, "x.double()", "float64"),
        (MAC, "torch.ones(4).pin_memory()", "cannot pin"),
        (replace(T4, memory=1000), "x.repeat(100)", "CUDA out of memory"),
        (replace(MAC, memory=1000), "x.repeat(100)", "MPS backend out of memory"),
    ],
)
def test_it_refuses_what_the_device_would(card, expression, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        on_device(card, evaluate, expression)


def grouped_attention(watch):
    query, key = (torch.ones(1, heads, 4, 8, device=watch.device) for heads in (4, 2))
    with torch.autocast("cuda", torch.float16):
        result = F.scaled_dot_product_attention(query, key, key, is_causal=True, enable_gqa=True)
    return result.dtype, list(watch.attention)


def test_grouped_queries_take_the_math_kernel_only_where_flash_is_missing():
    assert on_device(T4, grouped_attention) == (torch.float16, ["math"])
    assert on_device(RTX, grouped_attention) == (torch.float16, ["flash"])
