"""Packed weights, and the layers made of them."""

import itertools

import pytest
import torch
from model_helpers import scrambled, some_ids
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from lehr.errors import LehrError
from lehr.model.load_model import load_model
from lehr.model.ternary import trits
from lehr.model.ternary.layers import TernaryLinear, choose_backend
from lehr.model.transformer import Transformer
from lehr.params.model import Shape


def test_every_byte_is_five_digits_in_base_three():
    values = torch.tensor([digits[::-1] for digits in itertools.product((-1, 0, 1), repeat=5)], dtype=torch.int8)
    assert trits.pack(values).tolist() == list(range(243))
    for count in (1, 4, 1212, 1215):
        assert torch.equal(trits.unpack(trits.pack(values.flatten()[:count]), count), values.flatten()[:count])


def test_a_projection_and_its_gradients_are_those_of_the_matrix_written_out():
    torch.manual_seed(0)
    layer, values = TernaryLinear(13, 7, group=4, std=1.0), torch.randint(-1, 2, (91,))
    layer.packed.copy_(trits.pack(values))
    layer.scales.random_(-20, 20)
    dense = [value * 2 ** (layer.scales[index // 4].item() / 8) for index, value in enumerate(values.tolist())]
    matrix, inputs = torch.tensor(dense).view(7, 13).requires_grad_(), torch.randn(2, 3, 13, requires_grad=True)
    probe = layer.listen(torch.device("cpu"))
    got, expected, weights = layer(inputs), inputs @ matrix.T, torch.randn(2, 3, 7)
    assert_close(got, expected)
    assert_close(
        torch.autograd.grad(got, [inputs, probe], weights), torch.autograd.grad(expected, [inputs, matrix], weights)
    )


def test_the_file_holds_integers_at_under_two_bits_a_weight(tmp_path):
    model = Transformer(Shape(layers=2, weights="ternary"), 256)
    model.save(tmp_path)
    file, sizes = tmp_path / "model.safetensors", model.sizes()
    assert {tensor.dtype for tensor in load_file(file).values()} == {torch.uint8, torch.int8}
    assert sizes["bits_per_weight"] < 8 * file.stat().st_size / sizes["parameters"] < 2
    assert sizes["bits_per_weight"] == pytest.approx(8 / 5 + 8 / 32, abs=0.001)


def test_absorbed_adapters_add_up_and_survive_saving(tmp_path):
    model, ids = scrambled(weights="ternary"), some_ids(1, 9)
    layer = model.blocks[0].mixer.qkv
    expected = layer.weight
    for rank in (2, 3):
        up, down = torch.randn(72, rank), torch.randn(rank, 24)
        layer.absorb(up, down)
        expected = expected + up @ down
    assert_close(layer(torch.eye(24)), expected.T)
    model.save(tmp_path)
    assert torch.equal(load_model(tmp_path).logits(ids), model.logits(ids))
    for lost in ("up", "down"):
        weights = {name: each for name, each in model.state_dict().items() if not name.endswith(f"adapter_{lost}")}
        save_file(weights, tmp_path / "model.safetensors")
        with pytest.raises(LehrError, match="adapter_up"):
            load_model(tmp_path)


def test_auto_is_torch_on_a_cpu():
    assert choose_backend("auto", torch.device("cpu")) == "torch"
