"""LoRA, and the optimisers of fine-tuning."""

import sys

import pytest
import torch
from tuning_helpers import shake_adapters, tiny_model, tiny_native

from lehr.errors import LehrError
from lehr.model.four_bit import import_bitsandbytes
from lehr.model.language_model import Batch
from lehr.model.load_model import load_model
from lehr.model.lora import Lora, adapters, add_adapters, merge_adapters
from lehr.model.ternary import trits
from lehr.model.ternary.layers import Ternary
from lehr.params.optimizer import OptimizerSettings
from lehr.train.optim.fine_tuning import adapter_optimizer, eight_bit_optimizer, require_mamba_kernels
from lehr.train.optim.optimizers import build_optimizer

IDS = torch.randint(320, (4, 24), generator=torch.Generator().manual_seed(0))
SETTINGS = OptimizerSettings(name="adamw", lr=0.003)
OTHERS = {"hybrid": {"pattern": "SL"}, "experts": {"experts": 4}, "ternary": {"weights": "ternary"}}


def train(model, optimizer, steps):
    for _ in range(steps):
        (loss := model(Batch(IDS[:, :-1], IDS[:, 1:])) / IDS[:, 1:].numel()).backward()
        optimizer.step(1.0, loss.detach())
    return loss.item()


@pytest.mark.parametrize(
    "kind", ["lehr", "lehr-tied", "llama", "gpt2", "phi", "granitemoehybrid", "qwen2_moe", *OTHERS]
)
def test_adapters_start_idle_and_merge_to_the_same_logits(kind, tmp_path):
    model = tiny_native(**OTHERS[kind]) if kind in OTHERS else tiny_model(kind)
    if kind == "ternary":  # Its head and its blocks' last projections start at zero, which would hide every adapter.
        for layer in model.modules():
            if isinstance(layer, Ternary):
                layer.packed.copy_(trits.pack(torch.randint(-1, 2, layer.shape)))
    before = model.logits(IDS)
    add_adapters(model, Lora(4, 8, dropout=0.1, embeddings=kind != "ternary"))
    torch.testing.assert_close(model.logits(IDS), before)
    shake_adapters(model)
    adapted = model.logits(IDS)
    assert (adapted - before).abs().max() > 0.01
    merge_adapters(model)
    model.save(tmp_path)
    torch.testing.assert_close(load_model(tmp_path).logits(IDS), adapted, atol=1e-4, rtol=0)


def test_a_mamba_hybrid_gets_no_adapter_where_its_kernels_read_raw_weights():
    model = tiny_model("granitemoehybrid")
    for target in ("out_proj", "conv1d"):
        with pytest.raises(LehrError, match="raw weights"):
            add_adapters(model, Lora(4, 8, targets=(target,)))
    with pytest.raises(LehrError, match="Did you mean 'q_proj'"):
        add_adapters(model, Lora(4, 8, targets=("qproj",)))
    add_adapters(model, Lora(4, 8))
    expected = {"q_proj", "k_proj", "v_proj", "o_proj", "in_proj", "input_linear", "output_linear"}
    assert {name.rpartition(".")[2] for name in adapters(model)} == expected
    train(model, adapter_optimizer(3)(model, SETTINGS, torch.float32), 3)
    assert all(up.any() for _, up in adapters(model).values())


def test_an_adapter_that_the_model_bypasses_stops_the_run():
    model = tiny_model("lehr")
    add_adapters(model, Lora(4, 8))
    bypassed = model.blocks[1].mixer.out
    bypassed.forward = bypassed.base.forward
    with pytest.raises(LehrError, match=r"1 of 8 adapters .* blocks\.1\.mixer\.out"):
        train(model, adapter_optimizer(100)(model, SETTINGS, torch.float32), 3)


def test_missing_mamba_kernels_stop_a_run_on_a_gpu_only(monkeypatch):
    monkeypatch.setitem(sys.modules, "mamba_ssm", None)
    hybrid = tiny_model("granitemoehybrid")
    require_mamba_kernels(hybrid, torch.device("cpu"))
    require_mamba_kernels(tiny_model("llama"), torch.device("cuda"))
    with pytest.raises(LehrError, match="mamba-ssm causal-conv1d"):
        require_mamba_kernels(hybrid, torch.device("cuda"))


def test_8_bit_moments_follow_fp32_ones_in_less_memory():
    if not import_bitsandbytes():
        pytest.skip("needs the 8bit extra")
    losses, sizes = [], []
    for build in (build_optimizer, eight_bit_optimizer):
        model = tiny_native(width=128, layers=1)
        optimizer = build(model, SETTINGS.model_copy(update={"lr": 3e-4}), torch.float32)
        losses.append((train(model, optimizer, 1), train(model, optimizer, 10)))
        sizes.append(sum(tensor.nbytes for name, tensor in optimizer.state().items() if name.startswith("blocks")))
    (start, exact), (_, rounded) = losses
    assert abs(rounded - exact) < 0.02 * (start - exact)
    assert sizes[1] < 0.27 * sizes[0]
