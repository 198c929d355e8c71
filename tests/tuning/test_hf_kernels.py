"""lehr's kernels in a transformers model, against transformers' and peft's own."""

import copy
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model
from torch.testing import assert_close
from tuning_helpers import ARCHITECTURES, tiny_pretrained

from lehr.model.hf_kernels import use_fast_kernels


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_logits_and_gradients_are_those_of_eager_attention_and_peft(kind):
    theirs = tiny_pretrained(kind)
    for name, parameter in theirs.named_parameters():
        if "norm" in name:  # Gains of 1 would hide a mistake.
            torch.nn.init.normal_(parameter, 1, 0.2)
    targets = r".*\.(q_proj|down_proj|c_attn|in_proj)"
    inject_adapter_in_model(LoraConfig(r=4, lora_alpha=6, target_modules=targets, init_lora_weights=False), theirs)
    ours = copy.deepcopy(theirs.requires_grad_(True).eval())
    theirs.set_attn_implementation("eager")
    use_fast_kernels(ours)
    assert any(hasattr(module, "own_forward") and hasattr(module, "lora_A") for module in ours.modules())

    ids, found = torch.randint(320, (2, 20)), []
    for model in (ours, theirs):
        output = model(ids, labels=ids, use_cache=False)
        output.loss.backward()
        found.append([output.logits, *(parameter.grad for parameter in model.parameters())])
    assert_close(*found, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(("kind", "replaced"), [("llama", True), ("gemma2", False)])
def test_only_a_plain_rms_norm_is_replaced(kind, replaced):
    use_fast_kernels(model := tiny_pretrained(kind))
    assert hasattr(model.model.norm, "own_forward") == replaced


def test_other_models_of_the_process_keep_their_own_attention():
    other, ids, mask = tiny_pretrained("llama"), torch.tensor([[0, 0, 5, 6]]), torch.tensor([[0, 0, 1, 1]])
    use_fast_kernels(tiny_pretrained("llama"))
    assert torch.allclose(other(ids, mask).logits[:, 2:], other(ids[:, 2:]).logits, atol=1e-4)


@pytest.mark.hub
def test_a_real_model_in_bf16_batches_prompts_of_any_length():
    from huggingface_hub import snapshot_download

    from lehr.model.load_model import load_model

    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"])
    assert load_model(Path(folder), torch.bfloat16).new_cache().separable
