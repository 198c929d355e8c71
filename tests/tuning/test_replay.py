"""Replay, the pace that follows from the number of examples, and answers under a template that reasons."""

import json
from collections import Counter
from importlib.resources import files

import pytest
from chat_helpers import TEMPLATES, bytes_tokenizer, user
from helpers import Sandbox
from tuning_helpers import steps_taken, with_base

from lehr.commands.cleanup import discard
from lehr.data.sft.answers import contains
from lehr.data.sft.chat import Chat
from lehr.data.sft.chat_templates import CHATML, ChatTemplate, past_reasoning, with_fixed_date
from lehr.data.sft.examples import Example
from lehr.data.sft.ordinary_prompts import ordinary_prompts
from lehr.inference.generate import complete
from lehr.params.methods import Dpo, Sft
from lehr.train.loaders.pairs_feed import PairsFeed


@pytest.mark.parametrize(
    ("examples", "pairs", "expected"),
    [
        (100, "a", (12, 8, 4.64, 25)),
        (1000, "a", (3, 8, 2.15, 250)),
        (100_000, "a", (1, 32, 1, 4096)),
        (10_000, "synthetic://a", (7, 16, 3.22, 586)),
    ],
)
def test_few_examples_and_facts_get_more_passes_at_a_higher_rate(examples, pairs, expected):
    assert Sft(origin="base", pairs=pairs).pace(examples) == pytest.approx(expected, rel=0.01)
    assert Sft(origin="base", pairs=pairs, epochs=2, batch_examples=3, replay=0.5).pace(examples)[::3] == (2, examples)
    assert Sft(origin="base", pairs="a").pace(examples, reply_tokens=1200).epochs == 1
    assert Dpo(origin="base", pairs=pairs).pace(examples) == (1, 16, 1, 0)


def test_each_epoch_has_every_example_and_the_next_of_the_replay():
    examples = [Example.of([1, 2], [False, True]) for _ in range(11)]
    feed = PairsFeed(examples[:6], 3, 8, 0, replay=examples[6:], replayed=2)
    assert [sorted(feed.items(step)) for step in range(3)] == [[*range(6), *more] for more in ([6, 7], [8, 9], [6, 10])]


def test_the_check_of_ordinary_chat_is_not_replayed():
    lines = files("lehr").joinpath("evaluate/ordinary_chat.jsonl").read_text().splitlines()
    prompts = ordinary_prompts()
    assert len(set(prompts)) == len(prompts) > 400
    assert not any(contains(prompt, json.loads(line)["question"]) for prompt in prompts for line in lines)


def chatting(sandbox, monkeypatch, ends):
    """A tiny model with a chat template, whose replies end or not. Returns what it is asked to continue."""
    with_base(sandbox, "llama", epochs=1, validation=0)
    (sandbox.root / "base/chat_template.jinja").write_text(CHATML)
    asked = []

    def written(model, batch, stops, sampler):
        asked.extend(batch)
        complete(model, batch, stops, sampler)
        for completion in batch:
            completion.ids, completion.stop = completion.ids[:5], stops[-1] if ends else None

    monkeypatch.setattr("lehr.pipeline.stages.shared.replay.complete", written)
    return asked


@pytest.mark.parametrize(
    ("ends", "replay", "expected"), [(True, "auto", 20), (False, "auto", 0), (False, 0.5, 80), (True, 0, 0)]
)
def test_replay_is_on_for_a_model_that_chats(sandbox, monkeypatch, ends, replay, expected):
    chatting(sandbox, monkeypatch, ends)
    sandbox.set(sft={"tuned": {"replay": replay}}).build("models/tuned")
    facts = sandbox.facts("models/tuned")
    assert (facts["pace"]["replayed"], facts["steps"]) == (expected, -(-(80 + expected) // 8))


def test_a_run_with_replay_resumes_to_the_same_bits(tmp_path, sandbox, monkeypatch):
    asked = chatting(sandbox, monkeypatch, ends=True)
    other = Sandbox.copy(sandbox, tmp_path / "other")
    sandbox.build("models/tuned")
    other.set(sft={"tuned": {"stop_after": 5}}).build("models/tuned")
    taken, count = steps_taken(monkeypatch), len(asked)
    other.set(sft={"tuned": {"stop_after": None}}).build("models/tuned")
    assert (taken[0], len(asked), other.weights()) == (5, count, sandbox.weights())


def test_a_phase_on_a_model_that_chats_replays_and_still_reads_its_epochs(sandbox, monkeypatch):
    chatting(sandbox, monkeypatch, ends=True)
    phase = {"from": "base", "method": "lora", "epochs": 0.5}
    sandbox.set(sft=None, sources={"notes": {"path": "data/notes.jsonl"}}, phases={"read": phase}).build("models/read")
    last = sandbox.rows("read")[-1]
    assert last["mixture"]["its replay"] == pytest.approx(0.2, abs=0.08)
    assert last["epochs"]["notes"] == pytest.approx(0.5, abs=0.06)
    discard(sandbox.project, "read")
    (sandbox.root / "base/chat_template.jinja").unlink()
    sandbox.build()
    assert Counter(sandbox.rows("read")[-1]["mixture"]) == {"notes": 1}


QWEN = CHATML + "{% if add_generation_prompt and enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"


@pytest.mark.parametrize("template", [QWEN, TEMPLATES["cuts reasoning"], TEMPLATES["thinks"]])
def test_a_direct_prompt_has_its_reasoning_closed(tmp_path, template):
    chat = Chat(bytes_tokenizer(tmp_path), template)
    assert chat.write([user("Who?")], ask=True, direct=True).endswith("<think>\n\n</think>\n\n")
    assert "</think>" not in chat.write([user("Who?")], ask=True)


@pytest.mark.parametrize(
    ("prompt", "reply", "answer"),
    [
        ("", "<think>\n1986?\n</think>\n\n1987", "1987"),
        ("<think>\n", "1987, or", ""),
        ("", "<think>1987", ""),
        ("", "1987", "1987"),
    ],
)
def test_only_what_follows_the_reasoning_is_the_answer(prompt, reply, answer):
    assert past_reasoning(prompt, reply) == answer


def test_an_exported_template_has_the_date_of_training(tmp_path):
    source = """{% if strftime_now is defined %}{{ strftime_now("%d %b %Y") }}{% else %}never{% endif %}"""
    fixed, tokenizer = with_fixed_date(source), bytes_tokenizer(tmp_path)
    assert "strftime_now" not in fixed
    assert ChatTemplate(fixed, tokenizer).render([]) == ChatTemplate(source, tokenizer).render([]) == "26 Jul 2024"
