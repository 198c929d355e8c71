"""What must hold for every shape."""

from functools import partial

import pytest
import torch
from model_helpers import (
    SHAPES,
    SMALL,
    VOCABULARY,
    backward,
    changed,
    copy_of,
    gradients_of,
    optimizer_of,
    scrambled,
    some_ids,
)
from pydantic import ValidationError
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from lehr.model.language_model import Batch
from lehr.model.load_model import load_model
from lehr.model.profiles import profile_of
from lehr.model.ternary.layers import Ternary
from lehr.model.transformer import Transformer
from lehr.params.model import Shape

CLOSE = {"atol": 2e-4, "rtol": 1e-4}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
mixed_shapes = pytest.mark.parametrize("shape", [SHAPES["all"], SHAPES["all-ternary"]], ids=["float", "ternary"])


@every_shape
@pytest.mark.parametrize("cut", [1, 8, 19])
def test_no_output_depends_on_a_later_token_or_another_row(shape, cut):
    model, ids = scrambled(**shape), some_ids(2, 27)
    other = (ids + 1) % VOCABULARY
    other[0, :cut] = ids[0, :cut]
    before, after = model.logits(ids)[0], model.logits(other)[0]
    assert_close(after[:cut], before[:cut], **CLOSE)
    assert not torch.allclose(after[cut:], before[cut:], atol=0.01)


@every_shape
@torch.no_grad()
def test_generation_matches_the_parallel_pass(shape):
    model, ids = scrambled(**shape), some_ids(2, 37)
    expected = model.logits(ids)
    for pieces in ([1] * 37, [11, 1, 2, 19, 1, 3]):
        cache, end = model.new_cache(), 0
        for piece in ids.split(pieces, 1):
            logits = model.decode(piece, cache)
            end += piece.shape[1]
            assert_close(logits, expected[:, end - 1], **CLOSE)


@pytest.mark.parametrize(("pattern", "constant"), [("SSSL", True), ("W", True), ("A", False)])
@torch.no_grad()
def test_the_hybrid_generates_in_constant_memory(pattern, constant):
    model, sizes = scrambled(layers=4, pattern=pattern), []
    cache = model.new_cache()
    for ids in some_ids(1, 400).split(20, 1):
        model.decode(ids, cache)
        kept = [each for state in cache.states.values() for each in state.values()]
        tensors = [tensor for each in kept for tensor in getattr(each, "buffers", [each])]
        sizes.append(sum(tensor.untyped_storage().nbytes() for tensor in tensors))
    assert (sizes[2] == sizes[-1]) == constant


@every_shape
def test_packed_examples_are_isolated_or_refused(shape):
    model, ids = scrambled(**shape), some_ids(1, 20)
    batch = Batch(ids, ids, positions=torch.cat([torch.arange(8), torch.arange(12)])[None])
    if model.isolates:
        assert_close(model.hidden(batch)[:, 8:], model.hidden(Batch(ids[:, 8:], ids[:, 8:])), **CLOSE)
    else:
        assert set(shape["pattern"]) & set("SL")
        with pytest.raises(ValueError, match="apart"):
            model.hidden(batch)


@every_shape
def test_the_parameter_count_is_that_of_the_built_model(shape):
    model = scrambled(**shape)
    sizes = {
        name: torch.Size(part.shape).numel()
        for name, part in model.trainable_parts().items()
        if isinstance(part, torch.Tensor | Ternary)
    }
    inner = sum(size for name, size in sizes.items() if not name.startswith(("embed", "head")))
    assert (model.sizes()["parameters"], model.sizes()["non_embedding_parameters"]) == (sum(sizes.values()), inner)
    assert profile_of(model.shape, VOCABULARY) == model.profile  # The plan asks a model on the meta device.


@pytest.mark.parametrize("name", ["attention", "llama", "linear", "no-mixer", "experts", "bottleneck", "ternary"])
def test_the_flop_count_is_what_torch_counts(name):
    model, ids = scrambled(**SHAPES[name]), some_ids(1, 33)
    optimizer_of(model)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        backward(model, ids)
    padding = 0.02 if name == "experts" else 0
    assert model.sizes()["flops_per_token"] == pytest.approx(counter.get_total_flops() / 32, rel=0.01 + padding)


@pytest.mark.parametrize("pattern", ["SSSL", "W"])
def test_sub_quadratic_flops_a_token_do_not_grow_with_the_context(pattern):
    short, long = map(profile_of(Shape(pattern=pattern), 256).flops_per_token, (1024, 16_384))
    assert short == long < profile_of(Shape(), 256).flops_per_token(1024)


@every_shape
def test_a_saved_model_loads_with_the_same_logits(shape, tmp_path):
    model, ids = scrambled(**shape), some_ids(2, 9)
    optimizer_of(model).step(1.0, backward(model, ids))
    model.save(tmp_path)
    assert torch.equal(load_model(tmp_path).logits(ids), model.logits(ids))


@mixed_shapes
def test_gradients_and_counts_do_not_depend_on_how_the_batch_is_run(shape):
    results = []
    for micro_batch, recompute in [(6, False), (1, False), (4, True)]:
        model = scrambled(**shape)
        optimizer_of(model)
        before = copy_of(model.state_dict())
        if recompute:
            for layer in model.layers():
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        backward(model, some_ids(6, 14), micro_batch)
        (model(Batch.idle()) * 0.0).backward()
        assert not changed(before, model.state_dict())
        results.append(gradients_of(model))
    assert_close(results[1], results[0], **CLOSE)
    assert_close(results[2], results[0], **CLOSE)


@every_shape
def test_an_idle_batch_reaches_every_weight(shape):
    model = scrambled(**shape)
    optimizer_of(model)
    model(Batch.idle()).backward()
    assert not any(gradient.any() for gradient in gradients_of(model).values())


@mixed_shapes
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_gives_nearly_the_same_loss(shape, dtype):
    model, ids = scrambled(**shape | {"codebook": 0}), some_ids(4, 30)
    optimizer_of(model)
    batch = Batch(ids[:, :-1], ids[:, 1:])
    with torch.autocast("cpu", dtype):
        loss = model(batch)
    loss.backward()
    assert loss.item() == pytest.approx(model(batch).item(), rel=0.02)
    assert all(gradient.isfinite().all() for gradient in gradients_of(model).values())


@every_shape
def test_every_shape_learns(shape):
    torch.manual_seed(0)
    model = Transformer(Shape(**SMALL | shape), VOCABULARY)
    optimizer, ids = optimizer_of(model), (some_ids(8, 1) + 3 * torch.arange(13)) % VOCABULARY
    losses, keys = [], set()
    for _ in range(30):
        losses.append(backward(model, ids))
        optimizer.step(1.0, losses[-1])
        keys.add(tuple(model.statistics()))
    assert losses[-1] < 0.85 * losses[0]
    assert len(keys) == 1


@pytest.mark.slow
@pytest.mark.parametrize("weights", ["float", "ternary"])
def test_compiled_blocks_give_the_same_gradients(weights):
    model = scrambled(pattern="SL", experts=3, weights=weights)
    optimizer = optimizer_of(model)
    backward(model, some_ids(2, 14))
    expected = gradients_of(model)
    for layer in model.layers():
        layer.compile(backend="aot_eager")
    backward(model, some_ids(2, 14, seed=1))
    optimizer.zero_grad()
    with torch.compiler.set_stance("fail_on_recompile"):  # Other tokens take other experts.
        backward(model, some_ids(2, 14))
    assert_close(gradients_of(model), expected, **CLOSE)


@pytest.mark.parametrize(
    ("shape", "refused"),
    [
        ({}, []),
        ({"pattern": "AS", "layers": 1}, []),
        ({"weights": "ternary"}, []),
        ({"pattern": "AW"}, ["gguf"]),
        *(
            (shape, ["hf", "gguf", "adapter"])
            for shape in [{"pattern": "W", "qk_norm": False}, {"experts": 4}, {"codebook": 8}]
            + [{"pattern": f"A{letter}"} for letter in "SLN"]
        ),
    ],
)
def test_formats_that_cannot_express_a_shape(shape, refused):
    assert [name for name in ("hf", "gguf", "adapter") if Shape(**shape).export_obstacle(name)] == refused


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"pattern": "SSQ"}, "letters A"),
        ({"pattern": ""}, "letters A"),
        ({"chunk": 100}, "Try 128"),
        ({"experts": 2, "active_experts": 3}, "at most experts, 2"),
        ({"codebook": 1}, "one entry"),
    ],
)
def test_bad_shapes_are_refused(shape, message):
    with pytest.raises(ValidationError, match=message):
        Shape(**shape)


@pytest.mark.parametrize("name", SHAPES)
def test_a_cpus_pass_in_bf16_follows_fp32(name):
    model, ids = scrambled(**SHAPES[name]), torch.randint(VOCABULARY, (8, 33))
    batch = Batch(ids[:, :-1], ids[:, 1:])
    exact = model(batch)
    with torch.autocast("cpu", torch.bfloat16):
        assert model.hidden(batch).dtype == torch.bfloat16
        rounded = model(batch)
    assert rounded.item() == pytest.approx(exact.item(), rel=0.02)
    if not model.parts.ternary:
        ours, theirs = (torch.autograd.grad(loss, model.head_weight())[0] for loss in (rounded, exact))
        assert torch.cosine_similarity(ours.flatten(), theirs.flatten(), 0) > 0.9
