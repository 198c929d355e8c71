"""The counted start and the sampled softmax, against dense and naive versions, and through the pipeline."""

import math
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Sandbox
from train.harness import on_ranks
from tuning_helpers import train_on

from lehr.data.tokens.stream import Mixture, Windows, count_bigrams, count_tokens
from lehr.errors import LehrError
from lehr.model.loss import sampled_loss
from lehr.params.optimizer import Schedule
from lehr.params.training import SampledSoftmax
from lehr.train.counted_start import BigramLogits, factorise
from lehr.train.loaders.feed import MixtureFeed, SampledFeed
from lehr.train.step import Stepper

FAST = {"counted_start": True, "sampled_softmax": {"negatives": 32, "full_for": 0.5}}


class Tokens:
    def __init__(self, ids):
        self.ids = ids

    def __len__(self):
        return len(self.ids)

    def read(self, start, stop):
        return self.ids[start:stop]


def zipf_text(vocab_size, length):
    """Each token is drawn by Zipf's law, from an order that depends on the one before."""
    ranks = np.random.default_rng(0).zipf(1.3, length) % vocab_size
    ids = [0]
    for rank in ranks[1:]:
        ids.append((rank + ids[-1] % 4) % vocab_size)
    return np.array(ids)


def stream(ids, context=16):
    return {"text": Windows("text", [Tokens(ids)], context, 0, None)}, Mixture({"text": 1}, 0)


def dense_kneser_ney(ids, vocab_size):
    following = defaultdict(Counter)
    for first, second in zip(ids, np.roll(ids, -1), strict=True):
        following[first][second] += 1
    contexts = np.array([sum(token in each for each in following.values()) + 0.5 for token in range(vocab_size)])
    table = np.tile(contexts / contexts.sum(), (vocab_size, 1))
    for first, counts in following.items():
        table[first] *= 0.75 * len(counts) / counts.total()
        for second, count in counts.items():
            table[first, second] += (count - 0.75) / counts.total()
    return torch.from_numpy(table).float()


def test_each_window_is_counted_once_however_many_tokens_are_asked_for():
    ids = zipf_text(50, 1600)
    assert count_tokens(*stream(ids), 50, 10**9).tolist() == np.bincount(ids, minlength=50).tolist()
    assert count_tokens(*stream(ids), 50, 320).sum() == 320


def test_at_full_rank_the_start_is_kneser_neys_model(monkeypatch):
    monkeypatch.setattr("lehr.train.counted_start._STRENGTH_POWER", 0)  # Or the weakest direction would be lost.
    ids = zipf_text(24, 3200)
    table = BigramLogits.of(*count_bigrams(*stream(ids), 24, 10**9), 24)
    embeddings, head = factorise(table, 32, seed=0)
    assert embeddings.square().mean(1).tolist() == pytest.approx([1] * 24, abs=1e-4)
    torch.testing.assert_close((embeddings @ head.T).softmax(1), dense_kneser_ney(ids, 24), atol=2e-3, rtol=0.02)


def test_at_low_rank_the_start_still_beats_counting_single_tokens():
    ids = zipf_text(300, 32_000)
    embeddings, head = factorise(BigramLogits.of(*count_bigrams(*stream(ids), 300, 10**9), 300), 16, seed=0)
    shares = np.bincount(ids) / len(ids)
    loss = F.cross_entropy(embeddings[ids[:-1]] @ head.T, torch.from_numpy(ids[1:]))
    assert loss < -np.log(shares[ids]).mean() - 0.1


def test_the_sampled_loss_has_the_gradient_and_the_value_of_the_naive_forms():
    hidden, head = torch.randn(9, 8, requires_grad=True), torch.randn(40, 8, requires_grad=True)
    candidates, log_chances = torch.arange(1, 40, 3), -3 * torch.rand(13)
    columns = torch.randint(13, (9,))
    loss = sampled_loss(hidden, head, candidates[columns], candidates, log_chances)
    logits = hidden @ head[candidates].T
    naive = F.cross_entropy(logits - log_chances, columns, reduction="sum")
    torch.testing.assert_close(torch.autograd.grad(loss, (hidden, head)), torch.autograd.grad(naive, (hidden, head)))
    others_corrected = logits - log_chances * (1 - F.one_hot(columns, 13))
    torch.testing.assert_close(loss, F.cross_entropy(others_corrected, columns, reduction="sum"))


def sampled_feed(ids, vocab_size, steps=200):
    sources, mixture = stream(ids)
    counts = count_tokens(sources, mixture, vocab_size, 10**9)
    curve = Schedule(decay=0.5).curve(steps, 64)
    return SampledFeed(MixtureFeed(sources, mixture, 4, 16), SampledSoftmax(negatives=100), counts, curve, seed=0)


def test_the_logged_loss_is_close_to_the_full_softmaxs():
    ids = zipf_text(1000, 32_000)
    feed = sampled_feed(ids, 1000)
    embeddings, head = factorise(BigramLogits.of(*count_bigrams(*stream(ids), 1000, 10**9), 1000), 16, seed=0)
    sampled = full = 0
    for step in range(100):
        (batch,) = feed.batches(feed.items(step), 4)
        assert len(batch.candidates) <= 192
        hidden, targets = embeddings[batch.inputs.flatten()], batch.targets.flatten()
        sampled += sampled_loss(hidden, head, targets, batch.candidates, batch.log_chances)
        full += F.cross_entropy(hidden @ head.T, targets, reduction="sum")
    assert sampled / full == pytest.approx(1, abs=0.01)


def test_every_share_of_a_step_has_the_same_candidates_and_the_last_steps_have_none():
    feed = sampled_feed(zipf_text(1000, 32_000), 1000)
    (whole,) = feed.batches(feed.items(7), 4)
    for part in (*feed.batches(feed.items(7)[:1], 1), *feed.batches(feed.items(7)[1:], 2)):
        assert torch.equal(part.candidates, whole.candidates)
    assert [step for step in range(200) if not feed.is_sampled(step)] == list(range(180, 200))


def test_a_run_starts_far_below_guessing_and_exports(sandbox):
    sandbox.set(runs={"small": FAST, "plain": {}}, exports={"out": {"from": "small"}}).build()
    assert sandbox.rows("plain")[0]["loss"] == pytest.approx(math.log(320), abs=0.01)
    assert sandbox.rows("small")[0]["loss"] < 1.5
    models = sandbox.read("summary.json")["models"]
    assert models["small"]["bpb"] < models["plain"]["bpb"]
    facts = sandbox.facts("models/small")
    in_steps = sum(row["seconds"] for row in sandbox.rows("small"))
    assert facts["train_seconds"] == pytest.approx(in_steps + facts["counting_seconds"], abs=0.01)
    assert sandbox.read("exports/out/hf/config.json")["architectures"] == ["Qwen3ForCausalLM"]


def test_a_resume_and_a_cooldown_give_the_bits_of_an_unbroken_run(sandbox, tmp_path, monkeypatch):
    whole = Sandbox(tmp_path / "whole").set(runs={"small": FAST | {"tokens": 2560, "schedule": {"decay": 1280}}})
    whole.build("models/small")
    real = Stepper.step
    sandbox.set(runs={"small": FAST | {"checkpoint_every": 384}})
    sandbox.set(cooldowns={"cool": {"from": "small", "at": 1280, "tokens": 1280}})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Stepper, "step", lambda self, step, *rest: real(self, step, *rest) if step < 8 else 1 / 0)
        sandbox.build("models/small")
    sandbox.build("models/cool")
    assert sandbox.weights()["cool"] == whole.weights()["small"]


@pytest.mark.slow
@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_two_ranks_follow_one(sandbox, tmp_path, parallelism):
    sandbox.set(runs={"small": FAST}).build("models/small")
    two = Sandbox(tmp_path / "two", sandbox.params).set(runtime={"devices": 2, "parallelism": parallelism})
    two.build("gates/models/small")
    losses, _ = on_ranks(2, train_on, two, "small")[0]
    assert losses == pytest.approx([row["loss"] for row in sandbox.rows("small")], abs=2e-3)


def test_a_model_that_cannot_start_from_counts_is_refused(sandbox):
    with pytest.raises(LehrError, match=r"runs\.small\.counted_start: .*a head of its own"):
        sandbox.set(runs={"small": FAST | {"model": {"tied_embeddings": True}}}).statuses()
