"""The batched sampler, against whole forward passes of one row at a time."""

import copy
import math
import random
from collections import Counter
from unittest import mock

import pytest
import torch
from model_helpers import SHAPES, rerunning, scrambled
from tuning_helpers import ARCHITECTURES, tiny_model, tiny_pretrained

from lehr import hardware
from lehr.errors import LehrError
from lehr.inference import decoding_graph
from lehr.inference import generate as generating
from lehr.inference.generate import Completion, NotFinite, Sampler, complete, generate, seeded
from lehr.model.hf import Pretrained
from lehr.model.kernels import matmul
from lehr.model.kernels.cuda_graphs import Recorder
from lehr.model.language_model import Batch
from lehr.model.loss import differentiable_losses

CPU = torch.device("cpu")


def model_of(kind):
    return scrambled(**SHAPES[kind.removeprefix("own-")]).eval() if kind.startswith("own-") else tiny_model(kind)


def some_completions(shared=9):
    """Prompts of unequal length behind one start. Two are equal, and one is the start alone."""
    draw = random.Random(0)
    start = draw.choices(range(1, 30), k=shared)
    prompts = [
        start + draw.choices(range(1, 30), k=length) for length in (3, 1, 7, 7, 2, 11, 6, 5, 4, 9, 0 if shared else 1)
    ]
    return [Completion(prompt, draw.randint(1, 8), seed) for seed, prompt in enumerate([*prompts, prompts[0]])]


@torch.no_grad()
def naive(model, completion, stop, temperature):
    ids, chances, generator = [], [], seeded(completion.seed, CPU)
    while len(ids) < completion.max_tokens:
        logits = model.logits(torch.tensor([[*completion.prompt, *ids]]))[0, -1]
        probabilities = (logits / (temperature or 1)).softmax(0)
        token = Sampler(temperature)(logits[None], [generator])[0][0] if temperature else int(logits.argmax())
        chances.append(float(probabilities[token].log()))
        if token in stop:
            break
        ids.append(token)
    return ids, chances


@pytest.mark.parametrize("kind", [*(f"own-{name}" for name in SHAPES), *ARCHITECTURES])
def test_a_row_gets_the_tokens_and_log_probabilities_that_it_would_alone(kind):
    model, stop = model_of(kind), range(0, 320, 9)
    for shared, temperature in ((9, 0.7), (0, 0)):
        completions = some_completions(shared)
        complete(model, completions, stop, Sampler(temperature))
        for completion in completions:
            ids, chances = naive(model, completion, stop, temperature)
            assert completion.ids == ids
            assert completion.log_probabilities == pytest.approx(chances, abs=2e-3)
            assert (completion.stop in stop) == (len(chances) > len(ids))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", [*(f"own-{name}" for name in SHAPES), *ARCHITECTURES])
def test_a_cuda_graph_gives_the_tokens_of_plain_steps(kind, device, monkeypatch):
    """These graphs run out, lose rows and meet the context's end. A CPU only takes their shapes."""
    model = model_of(kind).to(device)
    model.context = 32

    def written():
        completions = [Completion(each.prompt, 5 * each.max_tokens, each.seed) for each in some_completions()]
        ids = complete(model, completions, [7], Sampler(0.7))
        return ids, [chance for each in completions for chance in each.log_probabilities]

    record = mock.Mock(wraps=Recorder.record if device == "cuda" else rerunning)
    monkeypatch.setattr(generating, "can_record", lambda model: False)
    ids, chances = written()
    monkeypatch.setattr(generating, "can_record", lambda model: model.takes_branches)
    monkeypatch.setattr(generating, "_FREE_ROWS", 1)
    monkeypatch.setattr(decoding_graph, "_FEWEST_STEPS", 10)
    monkeypatch.setattr(Recorder, "record", lambda *arguments: record(*arguments))
    assert written() == (ids, pytest.approx(chances, abs=2e-3))
    if kind in ("llama", "gpt2"):
        assert record.call_count > 2


@pytest.mark.parametrize("kind", ["llama", "gpt2", "phi", "mixtral"])
def test_a_download_of_attention_layers_takes_unequal_rows(kind):
    assert tiny_model(kind).train().new_cache().separable


def test_a_download_keeps_to_its_sliding_window():
    model, completions = Pretrained(tiny_pretrained("mixtral", sliding_window=5)), some_completions()
    assert complete(model, completions) == [naive(model, each, (), 0)[0] for each in completions]
    assert model.new_cache().separable


@pytest.mark.parametrize("kind", ["lehr", "llama"])
def test_no_token_is_read_twice_and_none_after_its_row_has_ended(kind, monkeypatch):
    model, completions, shapes = tiny_model(kind), some_completions(), []
    model.new_cache()
    decode = model.decode
    monkeypatch.setattr(model, "decode", lambda ids, *rest: shapes.append(ids.shape) or decode(ids, *rest))
    complete(model, completions)
    # The start, less a token that the shortest prompt keeps. That prompt would be mostly padding, so it goes alone.
    assert shapes[:3] == [(1, 8), (10, 12), (1, 1)]
    assert shapes[3:] == [(sum(each.max_tokens > step for each in completions), 1) for step in range(1, 8)]


def test_the_cache_is_copied_only_as_it_outgrows_its_room():
    model = tiny_model("lehr")
    cache, places = model.new_cache(), []
    with torch.no_grad():
        for _ in range(120):
            model.decode(torch.tensor([[1]]), cache)
            places.append(cache.states[0]["cached"].buffers[0])
    assert len({id(buffer) for buffer in places}) == 3


def test_rows_that_do_not_fit_one_cache_come_in_later_batches(monkeypatch):
    model = tiny_model("lehr")
    expected = complete(model, some_completions(), sampler=Sampler(1))
    monkeypatch.setitem(generating.CACHED_VALUES, "cpu", 60 * model.cached_values())
    assert complete(model, some_completions(), sampler=Sampler(1)) == expected


@pytest.mark.parametrize("kind", ["lehr", "gpt2", "mamba"])
def test_past_the_context_the_older_half_is_forgotten(kind):
    model = tiny_model(kind)
    model.context = 16
    completions = [Completion(list(range(length)), 20) for length in (40, 16, 11, 2)]
    complete(model, completions)
    for completion in completions:
        window = completion.prompt[-16:]
        assert len(completion.ids) == 20
        for token in completion.ids:
            assert token == model.logits(torch.tensor([window]))[0, -1].argmax()
            window = [*window, token] if len(window) < 16 else [*window, token][-8:]


def test_top_p_keeps_the_fewest_tokens_that_reach_it():
    logits = torch.tensor([[0.15, 0.5, 0.05, 0.3]]).log()
    tokens, chances = Sampler(1.0, 0.7)(logits.expand(2000, -1), [seeded(0, CPU)] * 2000)
    assert set(tokens) == {1, 3} and Counter(tokens)[1] / 2000 == pytest.approx(0.5 / 0.8, abs=0.03)
    assert torch.tensor(chances).exp().tolist() == pytest.approx([0.625 if token == 1 else 0.375 for token in tokens])
    for sampler in (Sampler(1.0, 1e-9), Sampler(1e-300)):
        assert sampler(logits, [seeded(0, CPU)]) == ([1], [0.0])


@pytest.mark.parametrize("top_p", [0.05, 0.5, 0.99])
def test_a_nucleus_of_any_size_is_that_of_a_full_sort(top_p):
    logits = torch.randn(3, 9000, generator=seeded(0, CPU))
    ordered = logits.softmax(1).sort(descending=True).values
    expected = (ordered.cumsum(1) - ordered < top_p).sum(1)
    assert Sampler(1.0, top_p).log_probabilities(logits).isfinite().sum(1).tolist() == expected.tolist()


@pytest.mark.parametrize("wrong", [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 0}])
def test_a_wrong_setting_is_refused(wrong):
    with pytest.raises(LehrError, match=next(iter(wrong))):
        Sampler(**wrong)


def test_a_negative_seed_and_logits_that_are_not_finite_are_refused():
    with pytest.raises(LehrError, match="seed"):
        list(generate(tiny_model("lehr"), [1], 1, seed=-1))
    with pytest.raises(NotFinite):
        Sampler(1.0, 0.9)(torch.tensor([[0.0, torch.nan]]), [seeded(0, CPU)])


@pytest.mark.parametrize("units", [False, True])
@pytest.mark.parametrize("kind", ["lehr", *ARCHITECTURES])
def test_decoding_in_bf16_stays_close_and_leaves_scores_in_fp32(kind, units, monkeypatch):
    if units and not matmul.BF16_UNITS:
        pytest.skip("needs a CPU with bf16 units")
    monkeypatch.setattr(matmul, "BF16_UNITS", units)
    monkeypatch.setattr(hardware, "_NARROWEST_COPIED", 0)
    model, ids = tiny_model(kind), torch.tensor([[1, 2, 3]])
    with torch.no_grad():
        exact = model.logits(ids)
        model.decode_in_bf16()
        for completions in (some_completions(), [Completion([5, 6], 4)]):
            complete(model, completions, sampler=Sampler(1.0))
            gaps = []
            for each in completions:
                expected = model.logits(torch.tensor([[*each.prompt, *each.ids[:-1]]]))[0, len(each.prompt) - 1 :]
                expected = expected.log_softmax(1)[range(len(each.ids)), each.ids]
                gaps += (torch.tensor(each.log_probabilities) - expected).abs().tolist()
            assert 1e-5 < sum(gaps) / len(gaps) < 0.1
        assert torch.equal(model.logits(ids), exact)


def test_a_changed_weight_is_copied_again(monkeypatch):
    monkeypatch.setattr(hardware, "_NARROWEST_COPIED", 0)
    model = tiny_model("llama")
    model.decode_in_bf16()
    list(generate(model, [1], 1))
    with torch.no_grad():
        model.head_weight().zero_()
    complete(model, [uniform := Completion([1], 1)])
    assert uniform.log_probabilities == pytest.approx([-math.log(320)])


def test_logits_far_from_zero_survive_bf16(monkeypatch):
    """GPT-2's lie near -100."""
    monkeypatch.setattr(hardware, "_NARROWEST_COPIED", 0)
    model, ids = tiny_model("lehr"), torch.randint(320, (1, 64))
    with torch.no_grad():
        model.head.weight += 100 * torch.randn(32)
        exact = model(Batch(ids, ids), per_token=True)[0]
    with torch.autocast("cpu", torch.bfloat16):
        assert model(Batch(ids, ids)).item() == pytest.approx(exact.sum().item(), rel=0.003)
        each = differentiable_losses(model.hidden(Batch(ids, ids))[0], model.head.weight, ids[0], None, 64)
    assert (each - exact).abs().mean() < 0.05
    with torch.inference_mode():  # A user's own, in which weights have no version.
        model = copy.deepcopy(model)
        model.decode_in_bf16()
        complete(model, [completion := Completion([5, 6], 20)], sampler=Sampler(1.0))
        expected = model.logits(torch.tensor([[5, 6, *completion.ids[:-1]]]))[0, 1:].log_softmax(1)
    assert (torch.tensor(completion.log_probabilities) - expected[range(20), completion.ids]).abs().mean() < 0.05


def test_a_long_prompt_changes_no_other_rows_rotary_frequencies():
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "original_max_position_embeddings": 16}
    model = Pretrained(
        tiny_pretrained("llama", rope_parameters=rope | {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4})
    )
    short, long = Completion([1, 2, 3], 6), Completion(list(range(1, 40)), 6)
    complete(model, [short, long])
    assert short.ids == naive(model, short, (), 0)[0]
