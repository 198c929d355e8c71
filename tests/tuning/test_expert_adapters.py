"""LoRA on the experts of transformers' models, which keep each layer's in 3-D parameters."""

import json

import pytest
import torch
from peft import PeftModel
from train.harness import on_ranks
from train.tiny import assert_same, make_job, run
from transformers import AutoModelForCausalLM
from tuning_helpers import shake_adapters, tiny_model, with_base

from lehr.errors import LehrError
from lehr.model.load_model import load_model
from lehr.model.lora import Lora, add_adapters, expert_adapters, merge_adapters
from lehr.train.optim.fine_tuning import adapter_optimizer
from lehr.train.ranks import Ranks

IDS = torch.randint(320, (2, 16), generator=torch.Generator().manual_seed(0))


def changed_weights(model, lora):
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    add_adapters(model, lora)
    shake_adapters(model)
    merge_adapters(model)
    assert before.keys() == dict(model.named_parameters()).keys()
    return {name: after - before[name] for name, after in model.named_parameters() if (after != before[name]).any()}


@pytest.mark.parametrize("kind", ["mixtral", "qwen2_moe", "gpt_oss"])
def test_each_expert_gets_an_update_of_the_given_rank(kind):
    changes = changed_weights(tiny_model(kind), Lora(3, 6))
    stacks = [change for change in changes.values() if change.ndim == 3]
    assert len(stacks) == 4  # Two matrices in each of two layers.
    assert all(torch.linalg.matrix_rank(stack, atol=1e-5).tolist() == [3] * 4 for stack in stacks)
    assert not [name for name in changes if ".gate." in name or "router" in name]


def test_targets_name_the_stacks():
    changes = changed_weights(tiny_model("mixtral"), Lora(3, 6, targets=("down_proj",)))
    assert list(changes) == [f"inner.model.layers.{layer}.mlp.experts.down_proj" for layer in range(2)]
    with pytest.raises(LehrError, match="Did you mean 'gate_up_proj'"):
        add_adapters(tiny_model("mixtral"), Lora(3, 6, targets=("gate_proj",)))


def tune(ranks, folder, steps=4, **runtime):
    model = tiny_model("qwen2_moe")
    add_adapters(model, Lora(2, 4))
    return run(folder, make_job(steps, 0, model=model, build_optimizer=adapter_optimizer(steps)), ranks, **runtime)


@pytest.mark.slow
def test_sharded_ranks_resume_and_train_as_one_does(tmp_path):
    alone = tune(Ranks(), tmp_path / "alone")
    on_ranks(2, tune, tmp_path / "two", 2)
    sharded = on_ranks(2, tune, tmp_path / "two", parallelism="fsdp", activation_checkpointing=True)[0]
    assert sharded.steps == [2, 3]
    assert sharded.losses == pytest.approx(alone.losses, abs=1e-4)
    assert_same(sharded.weights, alone.weights, 2e-3)


def test_the_exported_adapter_is_the_tuned_model(sandbox):
    with_base(sandbox, "mixtral", stop_after=3, lr=0.01, dropout=0.1)
    sandbox.set(exports={"out": {"from": "tuned", "formats": ["adapter"]}}).build("exports/out")
    adapter = sandbox.results / "exports/out/adapter"
    theirs = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(sandbox.root / "base"), adapter)
    ours = load_model(sandbox.results / "models/tuned")
    torch.testing.assert_close(theirs(input_ids=IDS).logits, ours.logits(IDS), atol=1e-4, rtol=0)
    assert "target_parameters" in json.loads((adapter / "adapter_config.json").read_text())
    assert len(expert_adapters(theirs)) == 4
