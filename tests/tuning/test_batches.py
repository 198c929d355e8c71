"""Packing and batching change the speed, and nothing else."""

import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from tuning_helpers import tiny_model

from lehr.data.sft.examples import Example
from lehr.model.loss import IGNORE
from lehr.train.loaders.pairs_feed import PairsFeed, collate, packed_width, passes


def example(prompt, completion, seed=0):
    ids = random.Random(f"{prompt} {completion} {seed}").choices(range(320), k=prompt + completion)
    return Example.of(ids, [False] * prompt + [True] * completion)


def gradient(model):
    flat = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
    model.zero_grad()
    return flat


@pytest.mark.parametrize("kind", ["lehr", "llama", "gpt2", "gemma2", "granitemoehybrid"])
def test_completions_of_1_and_50_tokens_give_equal_gradients_however_they_are_batched(kind):
    model, examples = tiny_model(kind), [example(3, 1), example(9, 50), example(20, 4), example(2, 7)]
    for each in examples:
        ids, counts = torch.tensor(each.ids).long(), torch.tensor(each.loss[1:])
        (F.cross_entropy(model.logits(ids[None])[0, :-1][counts], ids[1:][counts], reduction="sum") / 62).backward()
    expected = gradient(model)
    for packed, micro_batch in ((0, 1), (0, 4), (packed_width(model), 4)):
        feed = PairsFeed(examples, 1, 4, 0, packed)
        batches = list(feed.batches(feed.items(0), micro_batch))
        assert any(batch.positions is not None for batch in batches) == bool(packed)
        for batch in batches:
            (model(batch) / feed.weight(feed.items(0))).backward()
        torch.testing.assert_close(gradient(model), expected, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("kind", ["lehr", "llama", "gpt2", "gemma2"])
def test_changing_a_packed_example_leaves_its_neighbours_alone(kind):
    model = tiny_model(kind)
    first, second = (model.hidden(collate([[example(2, 3), example(3, 4, s), example(4, 5)]]))[0] for s in (0, 1))
    assert torch.equal(first[:4], second[:4]) and torch.equal(first[10:], second[10:])
    assert not torch.equal(first[4:10], second[4:10])


@given(st.lists(st.integers(1, 90), min_size=1, max_size=40), st.integers(1, 8), st.sampled_from([0, 32, 128]))
def test_passes_hold_every_label_once_and_keep_to_their_limits(prompts, rows, packed):
    examples = [example(prompt, 3, seed) for seed, prompt in enumerate(prompts)]
    tokens = rows * (max(prompts) + 3)
    batches = list(passes(examples, rows, tokens, packed))
    labels = Counter(token for batch in batches for token in batch.targets[batch.targets != IGNORE].tolist())
    assert labels == Counter(token for each in examples for token in each.ids[each.loss].tolist())
    assert all(len(batch.inputs) <= rows and batch.inputs.numel() <= tokens for batch in batches)
    assert all(batch.inputs.shape[1] <= packed for batch in batches if batch.positions is not None)


def test_packing_leaves_little_padding():
    examples = [example(length, 20) for length in random.Random(0).choices(range(60, 300), k=16)]
    real = sum(len(each.ids) - 1 for each in examples)
    assert sum(batch.inputs.numel() for batch in passes(examples, 16, 8192, 1024)) < 1.06 * real


def test_the_last_short_batch_is_kept_and_epochs_may_be_fractions():
    feed = PairsFeed([example(2, 2, seed) for seed in range(10)], 1.5, 4, 0)
    steps = [feed.items(step) for step in range(feed.steps)]
    items = [item for step in steps for item in step]
    assert [len(step) for step in steps] == [4, 4, 4, 3]
    assert sorted(items[:10]) == list(range(10)) and len(set(items[10:])) == 5
    assert feed.tokens(feed.steps) == 15 * 4
