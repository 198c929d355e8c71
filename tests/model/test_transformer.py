"""The transformer against transformers' own, and its kernels against plain torch."""

import pytest
import torch
import torch.nn.functional as F
from model_helpers import VOCABULARY, scrambled, some_ids
from torch.testing import assert_close

from lehr.model import loss
from lehr.model.kernels import matmul
from lehr.model.layers import RMSNorm
from lehr.model.mixers.attention import Positions, attend, packing_mask

NAMES = {
    "embed": "embed_tokens",
    "blocks": "layers",
    "mixer_norm": "input_layernorm",
    "feed_forward_norm": "post_attention_layernorm",
    "mixer": "self_attn",
    "feed_forward": "mlp",
    "out": "o_proj",
    "down": "down_proj",
}


def peer_of(model):
    transformers, shape = pytest.importorskip("transformers"), model.shape
    windows = {
        "use_sliding_window": True,
        "sliding_window": shape.window,
        "layer_types": ["sliding_attention" if letter == "W" else "full_attention" for letter in shape.mixers],
    }
    config = transformers.AutoConfig.for_model(
        "qwen3" if shape.qk_norm else "llama",
        vocab_size=VOCABULARY,
        hidden_size=shape.width,
        intermediate_size=shape.hidden,
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.query_heads,
        num_key_value_heads=shape.key_heads,
        head_dim=shape.head_size,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_base},
        **(windows if shape.qk_norm else {}),
    )
    peer, keys, weights = transformers.AutoModelForCausalLM.from_config(config), shape.key_heads * shape.head_size, {}
    stacked = {"qkv": {"q": shape.width, "k": keys, "v": keys}, "gate_up": {"gate": shape.hidden, "up": shape.hidden}}
    for name, weight in model.state_dict().items():
        *path, last, _ = [NAMES.get(word, word) for word in name.split(".")]
        if last in stacked:
            for part, rows in zip(stacked[last], weight.split(list(stacked[last].values())), strict=True):
                weights[".".join(["model", *path, f"{part}_proj.weight"])] = rows
        elif last != "head":
            weights[".".join(["model", *path, last, "weight"])] = weight
    peer.load_state_dict(weights | {"lm_head.weight": model.head_weight()})
    return peer.eval()


@pytest.mark.parametrize(
    "shape",
    [{}, {"kv_heads": 1, "rope_base": 500.0, "tied_embeddings": True}, {"pattern": "WA"}, {"qk_norm": False}],
    ids=str,
)
@torch.no_grad()
def test_logits_are_those_of_qwen3_and_llama(shape):
    model, ids = scrambled(**shape), some_ids(2, 30)
    assert_close(model.logits(ids), peer_of(model)(ids).logits, atol=1e-4, rtol=1e-4)


def same_with_gradients(got, expected, leaves):
    assert_close(got, expected, atol=1e-4, rtol=1e-4)
    weights = torch.randn_like(expected)
    assert_close(*(torch.autograd.grad(each, leaves, weights) for each in (got, expected)), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("rows", "vocab_size"), [(5, 11), (2100, 4099)])
def test_the_chunked_loss(rows, vocab_size):
    torch.manual_seed(0)
    hidden, head = torch.randn(rows, 8, requires_grad=True), torch.randn(vocab_size, 8, requires_grad=True)
    targets = torch.randint(vocab_size, (rows,))
    targets[::3] = loss.IGNORE
    expected = F.cross_entropy(hidden @ head.T, targets, reduction="none")
    assert_close(loss.token_losses(hidden, head, targets), expected)
    same_with_gradients(loss.summed_loss(hidden, head, targets), expected.sum(), [hidden, head])


def test_the_norm():
    torch.manual_seed(0)
    norm, inputs = RMSNorm(12), torch.randn(3, 5, 12, requires_grad=True)
    norm.weight.data.normal_()
    same_with_gradients(norm(inputs), F.rms_norm(inputs, (12,), norm.weight, 1e-6), [inputs, norm.weight])


@pytest.mark.parametrize(("inputs", "outputs"), [(3, 5), (64, 200), (200, 64)])
def test_the_product(each_library, inputs, outputs):
    torch.manual_seed(0)
    rows = torch.randn(2, 70, 2 * inputs, requires_grad=True)
    weight = torch.randn(outputs, inputs, requires_grad=True)
    same_with_gradients(matmul.linear(rows[..., ::2], weight), F.linear(rows[..., ::2], weight), [rows, weight])


def plain_rotation(heads, angles):
    turned = torch.complex(heads[..., :4], heads[..., 4:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def test_rope_is_a_product_of_complex_numbers():
    torch.manual_seed(0)
    heads, angles = torch.randn(2, 5, 3, 8, dtype=torch.float64), torch.randn(1, 5, 1, 4).double()
    places = Positions(angles.cos().repeat(1, 1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1), None)
    assert_close(places.rotate(heads), plain_rotation(heads, angles))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("length", "window", "packed"), [(9, None, False), (300, None, True), (600, 70, True)])
def test_attention_in_blocks_and_its_gradients_are_torchs(dtype, length, window, packed):
    torch.manual_seed(0)
    inputs = [torch.randn(2, heads, length, 8).to(dtype).requires_grad_() for heads in (4, 2, 2)]
    mask = packing_mask(torch.arange(length) % torch.tensor([[200], [45]])) if packed else None
    visible = torch.ones(length, length, dtype=torch.bool).tril().triu(1 - (window or length))
    wide = [each.float() for each in inputs]
    expected = F.scaled_dot_product_attention(*wide, visible & mask if packed else visible, enable_gqa=True)
    found, direction = attend(*inputs, mask, window).float(), torch.randn_like(expected)
    pairs = [(each, *torch.autograd.grad(each, inputs, direction)) for each in (found, expected)]
    for ours, theirs in zip(*pairs, strict=True):
        assert (ours - theirs).norm() <= 8 * torch.finfo(dtype).eps * theirs.norm()


def test_in_bf16_a_nearly_certain_target_keeps_its_gradient():
    logits = torch.tensor([[8.0, 0.0, 0.0]])
    _, gradient = loss.softmax_gradient(logits.bfloat16(), torch.tensor([0]), 3)
    assert_close(gradient.float(), logits.softmax(1) - torch.tensor([1, 0, 0]), rtol=0.01, atol=0)


def test_the_loss_of_a_target_whose_chance_rounds_to_zero():
    nats, gradient = loss.softmax_gradient(torch.tensor([[500.0, 0.0, 500.0]]), torch.tensor([1]), 3)
    assert float(nats) == pytest.approx(500.693, abs=1e-3)
    assert gradient.tolist() == [[0.5, -1, 0.5]]
