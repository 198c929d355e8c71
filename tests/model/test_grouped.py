"""A GPU's grouped expert products against the CPU's loop. Both run on the CPU here."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import min_cut_rematerialization_partition, nop
from model_helpers import as_on_a_gpu, scrambled
from torch._dynamo.backends.common import aot_autograd
from torch.testing import assert_close

from lehr.model.kernels.grouped import BlockGroups, JaggedGroups
from lehr.model.lora import Lora, add_adapters
from lehr.model.moe import Experts
from lehr.model.probe import Probed
from lehr.model.ternary.layers import refresh_copies

CPU = torch.device("cpu")
SHAPE = {"layers": 1, "experts": 4, "expert_passes": 4, "expert_width": 16}


class Unwritten(torch.autograd.Function):
    """Puts NaN where a GPU's `grouped_mm` writes nothing, in its result or in the gradient of its rows."""

    @staticmethod
    def forward(ctx, rows, end):
        ctx.past = torch.arange(len(rows))[:, None] >= end
        return rows.masked_fill(ctx.past, torch.nan)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.masked_fill(ctx.past, torch.nan), None


@pytest.fixture
def strict_grouped_mm(monkeypatch):
    """`grouped_mm` in fp32, so that it can be compared closely, but with the demands of a GPU's."""
    real = F.grouped_mm

    def grouped_mm(rows, weights, offs):
        lengths = offs.diff(prepend=offs.new_zeros(1))
        assert offs.dtype == torch.int32 and offs[-1] < len(rows) and lengths.min() > 0
        assert not any(size % 8 for size in [*lengths, *weights.shape[1:]])
        return Unwritten.apply(real(Unwritten.apply(rows, offs[-1]), weights, offs=offs), offs[-1])

    monkeypatch.setattr(F, "grouped_mm", grouped_mm)
    monkeypatch.setattr(Experts, "_takes_grouped_mm", lambda self, dtype: self.has_grouped_mm)


def adapt(*targets):
    def change(model):
        add_adapters(model, Lora(rank=3, alpha=5, targets=targets))
        for name, parameter in model.named_parameters():
            if "lora_b" in name:
                parameter.data.normal_(std=0.1)

    return change


def absorb(model):
    for rank, expert in enumerate(model.blocks[0].feed_forward.experts[1:], 7):
        expert.down.absorb(0.1 * torch.randn(24, rank), 0.1 * torch.randn(rank, 16))


def freeze_one(model):
    for name, part in model.trainable_parts().items():
        part.requires_grad_("experts.2" not in name)


def skew(model):
    model.blocks[0].feed_forward.balance.bias[:2] = 1 << 20


CHANGES = {
    "plain": lambda model: None,
    "two experts idle": skew,
    "one frozen": freeze_one,
    "adapted": adapt(),
    "partly adapted": adapt("experts.1.down", "router"),
    "absorbed": absorb,
}


def layer_of(change="plain", **shape):
    model = scrambled(**SHAPE | shape)
    CHANGES[change](model)
    layer = model.blocks[0].feed_forward
    probes = [part.listen(CPU) for part in layer.modules() if isinstance(part, Probed) and not part.frozen]
    return layer, probes + [parameter for parameter in layer.parameters() if parameter.requires_grad]


def values_and_gradients(layer, leaves, rows=150):
    tokens = torch.randn(rows, 24, generator=torch.Generator().manual_seed(0), requires_grad=True)
    outputs = layer(tokens)
    return [outputs, *torch.autograd.grad(outputs.square().sum(), [tokens, *leaves])]


@pytest.mark.parametrize("grouped_mm", [False, True])
@pytest.mark.parametrize("weights", ["float", "ternary"])
@pytest.mark.parametrize("change", CHANGES)
def test_values_gradients_and_counts_are_the_loops(strict_grouped_mm, change, weights, grouped_mm):
    layer, leaves = layer_of(change, weights=weights)
    expected = values_and_gradients(layer, leaves)
    layer.has_grouped_mm = grouped_mm
    with as_on_a_gpu(), mock.patch.object(Experts, "_each_expert", None):
        assert_close(values_and_gradients(layer, leaves), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("tokens", "chosen", "experts"), [(1, 1, 2), (16, 1, 2), (37, 3, 5), (4096, 2, 8)])
@pytest.mark.parametrize("spread", ["even", "first", "last"])
def test_any_routing_fits(strict_grouped_mm, tokens, chosen, experts, spread):
    torch.manual_seed(0)
    picks = torch.randint(experts, (tokens, chosen))
    if spread != "even":
        picks.fill_(0 if spread == "first" else experts - 1)
    inputs, weights = torch.randn(tokens, 8), torch.randn(experts, 16, 8)
    expected = torch.einsum("ti,tcoi->tco", inputs, weights[picks])
    for groups in (BlockGroups(picks, experts), JaggedGroups(picks, experts, None)):
        assert_close(groups.collect(groups.multiply(groups.spread(inputs), weights)), expected)


def test_the_presets_blocks_are_a_fifth_padding():
    groups = BlockGroups(torch.zeros(16384, 2, dtype=torch.long), 8)
    assert groups.rows == 16384 * 2 * 5 // 4


@pytest.mark.parametrize(("weights", "grouped_mm"), [("float", False), ("ternary", False), ("ternary", True)])
def test_a_layer_compiles_whole_and_keeps_no_copied_matrices(weights, grouped_mm):
    layer, leaves = layer_of(weights=weights, expert_passes=2)
    layer.has_grouped_mm = grouped_mm
    backend = aot_autograd(fw_compiler=nop, partition_fn=min_cut_rematerialization_partition)
    saved = []

    def remember(tensor):
        saved.append(tensor.shape)
        return tensor

    torch.compiler.reset()
    with as_on_a_gpu(), torch.autocast("cpu", torch.bfloat16, enabled=grouped_mm):
        refresh_copies(layer, torch.zeros(1, 24))
        expected = values_and_gradients(layer, leaves)
        layer.compile(backend=backend, fullgraph=True, dynamic=False)
        with torch.autograd.graph.saved_tensors_hooks(remember, lambda tensor: tensor):
            got = values_and_gradients(layer, leaves)
    assert_close(got[0], expected[0])
    if not grouped_mm:  # In bf16, the order of a sum shows.
        assert_close(got, expected, rtol=1e-3, atol=1e-3)
    stacked = [shape[0] for shape in saved if len(shape) == 3 and sorted(shape[1:]) in ([24, 32], [16, 24])]
    assert saved and set(stacked) <= {SHAPE["experts"]}
