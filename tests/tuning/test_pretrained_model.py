"""The wrapper against transformers' own forward pass, on tiny models of many architectures."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from tuning_helpers import ARCHITECTURES, tiny_model, tiny_pretrained

from lehr.inference.generate import generate
from lehr.model.hf import Pretrained
from lehr.model.language_model import Batch
from lehr.model.load_model import load_model
from lehr.model.lora import Lora, adapters, add_adapters


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_logits_loss_gradients_and_cache_are_those_of_transformers(kind, tmp_path):
    plain = tiny_pretrained(kind)
    Pretrained(tiny_pretrained(kind)).save(tmp_path)
    model, ids = load_model(tmp_path), torch.randint(320, (2, 12))
    logits = plain(ids).logits
    expected = F.cross_entropy(logits[:, 4:-1].flatten(0, 1), ids[:, 5:].flatten(), reduction="none")
    batch = Batch.padded(ids[:, :-1], F.pad(ids[:, 5:], (4, 0), value=-100))
    torch.testing.assert_close(model.logits(ids), logits, atol=1e-4, rtol=0)
    torch.testing.assert_close(model(batch, per_token=True)[:, 4:].flatten(), expected, atol=1e-4, rtol=0)
    model(batch).backward()
    expected.sum().backward()
    for (name, ours), theirs in zip(model.named_parameters(), plain.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad, atol=1e-3, rtol=1e-3, msg=name)
    cache = model.new_cache()
    for start, end in ((0, 5), (5, 6), (6, 9), (9, 10)):
        with torch.no_grad():
            last = model.decode(ids[:, start:end], cache)
        assert cache.separable or cache.states[model.inner]["own"] is not None
        torch.testing.assert_close(last, logits[:, end - 1], atol=1e-4, rtol=0)
    written = list(generate(model, ids[0].tolist(), 6))
    assert plain(torch.tensor([ids[0].tolist() + written])).logits[0, 11:-1].argmax(1).tolist() == written
    assert model.sizes()["parameters"] == plain.num_parameters()
    assert len(model.layers()) == 2
    if kind != "gpt_oss":  # Older transformers let it see across packed examples. Loading finds that out.
        assert model.isolates == (kind not in ("granitemoehybrid", "mamba"))


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_loading_runs_no_block_and_asks_for_no_kernels(tmp_path, kind):
    """A block may call a CUDA kernel, and the model is still on the CPU. transformers' kernels come from the Hub."""
    tiny_model(kind).save(tmp_path)
    called = set()
    with torch.nn.modules.module.register_module_forward_pre_hook(lambda module, inputs: called.add(module)):
        model = load_model(tmp_path)
    assert model.head in called and len(model.layers()) == 2
    assert not called & {module for block in model.layers() for module in block.modules()}
    assert not model.inner.use_kernels


@pytest.mark.parametrize(("kind", "probed"), [("llama", True), ("granitemoehybrid", False)])
def test_beside_a_gpu_only_attention_is_tried_on_the_cpu(monkeypatch, kind, probed):
    model, called = tiny_model(kind), []
    model.layers()[0].register_forward_pre_hook(lambda *_: called.append(True))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert (model.isolates, bool(called)) == (probed, probed)


def test_phis_cache_is_made_anew_where_its_rope_switches():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    settings = {"original_max_position_embeddings": 6, "rope_parameters": rope, "model_type": "phi3"}
    plain = tiny_pretrained("llama", **settings)
    model, ids = Pretrained(tiny_pretrained("llama", **settings)), torch.randint(320, (1, 10))
    cache = model.new_cache()
    for start, end in pairwise([0, *range(4, 11)]):
        with torch.no_grad():
            torch.testing.assert_close(
                model.decode(ids[:, start:end], cache), plain(ids[:, :end]).logits[:, -1], atol=1e-4, rtol=0
            )


def test_every_default_adapter_of_gemma_3n_gets_a_gradient():
    sizes = {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 8, "laurel_rank": 4, "head_dim": 8}
    layers = {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0, 0.0]}
    model = Pretrained(tiny_pretrained("llama", model_type="gemma3n_text", **sizes, **layers))
    for block in model.layers():  # In a new model this is 0, and lets no gradient through.
        block.altup.correct_output_scale.data.fill_(1)
    add_adapters(model.train(), Lora(2, 4))
    ids = torch.randint(320, (2, 8))
    model(Batch(ids, ids)).backward()
    assert len(adapters(model)) == 22
    assert [name for name, (_, up) in adapters(model).items() if up.grad is None or not up.grad.any()] == []
