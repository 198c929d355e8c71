"""`grpo` and `distill`: their prompts, rewards and losses, and the faults that such training can have in silence."""

import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from chat_helpers import bytes_tokenizer, reply, user
from helpers import stories, write_jsonl
from train.harness import on_ranks
from tuning_helpers import (
    ARCHITECTURES,
    REWARDS,
    save_tokenizer,
    steps_taken,
    tiny_model,
    tiny_native,
    train_on,
    with_base,
    with_four_bits,
)

from lehr.commands.cleanup import discard
from lehr.commands.examples import describe_examples
from lehr.data.io.files import list_files
from lehr.data.sft.prompts import PromptEncoder
from lehr.data.tokens.tokenizer import train_bpe
from lehr.errors import LehrError
from lehr.inference.generate import Completion, Sampler, complete
from lehr.methods import grpo, on_policy
from lehr.methods.distill import distillation_loss
from lehr.methods.on_policy import Weighted, weighted_batch
from lehr.params.methods import Grpo
from lehr.pipeline.plan.build import make_plan
from lehr.train.loaders.pairs_feed import branched_layouts

ENTRY = {"from": "base", "prompts": "data/pairs.jsonl", "max_tokens": 5, "batch_examples": 8, "lr": 0.01}
OWN = {"grpo": {"reward": "letters", "samples": 4}, "distill": {"teacher": "large"}}


def project(sandbox, section, kind="lehr", **settings):
    with_base(sandbox, kind).set(sft=None, plugins=["rewards.py"])
    (sandbox.root / "rewards.py").write_text(REWARDS)
    if section == "distill":
        tiny_native(width=48).save(save_tokenizer(sandbox.root / "large").folder)
        sandbox.set(pretrained={"large": {"from": "large"}})
    return sandbox.set(**{section: {"tuned": ENTRY | OWN[section] | settings}})


def prompts_of(folder, rows, name="rows.jsonl", **settings):
    if name.endswith(".csv"):
        pd.DataFrame(rows).to_csv(folder / name, index=False)
    else:
        write_jsonl(folder / name, rows)
    entry, tokenizer = Grpo(origin="base", pairs=name, **settings), bytes_tokenizer(folder / "tokenizer")
    encoder = PromptEncoder(entry, tokenizer, 1000)
    return list(encoder.examples(list_files(name, folder))), encoder, entry


@pytest.mark.parametrize(
    "row",
    [
        {"question": "2+2?", "answer": "4"},
        {"question": "2+2?", "answer": 4.0},
        {"prompt": "2+2?", "completion": "4"},
        {"prompt": [user("2+2?")], "answer": ["4"]},
        {"prompt": [user("2+2?")], "completion": [reply("4")]},
        {"messages": [user("2+2?"), reply("4")]},
        {"messages": [user("2+2?")], "answer": "4"},
        {"conversations": [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "4"}]},
        {"instruction": "2+2?", "input": "", "output": "4"},
    ],
)
def test_prompts_come_in_every_shape_of_examples(tmp_path, row):
    for name in ("rows.jsonl", "rows.csv"):
        if name == "rows.csv" and not all(isinstance(value, str) for value in row.values()):
            continue
        (prompt,), encoder, _ = prompts_of(tmp_path, [row], name, chat=True)
        assert (prompt.ids, prompt.answers) == (encoder.chat.prompt([user("2+2?")]), ("4",))


def test_the_default_reward_needs_an_answer(tmp_path):
    with pytest.raises(LehrError, match=r"rows\.jsonl.*line 1.*`answer`"):
        prompts_of(tmp_path, [{"question": "2+2?"}])
    assert prompts_of(tmp_path, [{"question": "2+2?"}], reward="mine")[0][0].answers == ()


@pytest.mark.parametrize(
    ("settings", "text", "is_right", "has_answer"),
    [
        ({"chat": True}, "2+3 is 5.", True, True),
        ({"chat": True}, "It is 4, 5, 6 or 7.", False, False),  # Listing them all earns nothing.
        ({"chat": True}, "It is 15.", False, False),
        ({}, " 5", True, True),
        ({}, "2 or 3", False, False),
        ({}, "2+3 is 5, and 3+4 is 7", False, True),
        ({"pattern": r"(?:#### |^)(\d+)$"}, "So #### 5", True, True),
        ({"pattern": r"(?:#### |^)(\d+)$"}, "It is 5.", False, True),
    ],
)
def test_a_right_format_is_told_from_a_right_answer(tmp_path, settings, text, is_right, has_answer):
    rows = [{"question": f"2+{number}?", "answer": str(2 + number)} for number in (3, 0, 1, 2, 4, 5)]
    prompts, encoder, entry = prompts_of(tmp_path, rows, **settings)
    judge = grpo.Judge(SimpleNamespace(encoder=encoder, training=prompts, held_out=[]), entry)
    assert (judge.reward(prompts[0], text), judge.has_answer(prompts[0], text)) == (is_right, has_answer)


@pytest.mark.parametrize(
    ("question", "text", "given"),
    [
        *(
            (f"Which is smaller, {first} or {second}?", text, given)
            for first, second in [(28, 42), (42, 28)]
            for text, given in {
                "28 is smaller than 42.": 28,
                "42 is smaller than 28.": 42,
                "28 < 42": 28,
                "The smaller of 42 and 28 is 28.": 28,
                "Of 28 and 42, 28 is smaller.": 28,
                "42 is larger, so 28.": 28,
                "28. 28 is smaller than 42.": 28,
                "28 or 42": None,
                "28, 42": None,
                "To find the smaller of 42 and 28, we": None,
            }.items()
        ),
        ("What is 12 + 16?", "28 is the sum of 12 and 16.", 28),
        ("What is 56 - 28?", "56 - 28 = 28", 28),
        ("What is 12 + 16?", "28, or perhaps 29", None),
    ],
)
def test_a_reply_earns_the_reward_for_one_answer_at_most(tmp_path, question, text, given):
    for answer in (28, 42):  # The other is no answer of the task.
        (prompt,), encoder, entry = prompts_of(tmp_path, [{"question": question, "answer": answer}], chat=True)
        judge = grpo.Judge(SimpleNamespace(encoder=encoder, training=[prompt], held_out=[]), entry)
        assert judge.reward(prompt, text) == (answer == given)


def test_the_article_is_not_the_choice_a(tmp_path):
    prompts, encoder, entry = prompts_of(
        tmp_path, [{"question": f"Q{each}?", "answer": each} for each in "ABCD"], chat=True
    )
    judge = grpo.Judge(SimpleNamespace(encoder=encoder, training=prompts, held_out=[]), entry)
    assert [judge.reward(prompt, "Not A or C: B is a mammal.") for prompt in prompts] == [0, 1, 0, 0]


def gradient(model, loss):
    return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])


@pytest.mark.parametrize("kind", ["lehr", "gemma2"])
@pytest.mark.parametrize("sampler", [Sampler(1), Sampler(0.6), Sampler(1.4, top_p=0.7)])
def test_the_gradient_is_that_of_the_distribution_that_was_sampled(monkeypatch, kind, sampler):
    monkeypatch.setattr("lehr.model.loss.rows_at_once", lambda head: 3)
    model, weights = tiny_model(kind), [1.5, -0.5, -1.0, 0.25]
    # Token 0 ends a reply, and is also the padding.
    written = [Completion([5, 6, 7][: 1 + seed % 3], 6, seed) for seed in range(len(weights))]
    complete(model, written, range(0, 320, 5), sampler)
    written[0].stop = written[0].stop if sampler.top_p < 1 else 0

    naive = 0
    for each, weight in zip(written, weights, strict=True):
        logits = model.logits(torch.tensor([[*each.prompt, *each.with_stop]]))[0, len(each.prompt) - 1 : -1]
        for place, (row, token) in enumerate(zip(logits / sampler.temperature, each.with_stop, strict=True)):
            ranked, order = row.detach().softmax(0).sort(descending=True)
            nucleus = order[ranked.cumsum(0) - ranked < sampler.top_p] if sampler.top_p < 1 else order
            log_probability = row[token] - row[nucleus].logsumexp(0)
            if place < len(each.ids):
                assert log_probability.item() == pytest.approx(each.log_probabilities[place], abs=1e-3)
            naive -= weight * log_probability
    rows = [
        [Weighted.after(each.prompt, each.with_stop, weight=weight)]
        for each, weight in zip(written, weights, strict=True)
    ]
    loss, _ = grpo.policy_loss(model, weighted_batch(rows), sampler)
    assert torch.allclose(gradient(model, loss), gradient(model, naive), atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("kind", ["lehr", *ARCHITECTURES])
def test_replies_that_share_their_prompt_in_a_row_give_the_same_gradient(kind):
    model = tiny_model(kind)
    assert model.takes_branches == (kind not in ("gemma2", "gpt_oss", "mamba", "granitemoehybrid"))
    groups = [
        [
            Weighted.after(prompt, range(first, first + length), weight=first / 10 - 1)
            for first, length in ((3, 4), (9, 1), (20, 7))
        ]
        for prompt in ([5, 6, 7, 8], [9], [1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13])
    ]

    def gradient_of(layouts):
        return gradient(model, sum(grpo.policy_loss(model, weighted_batch(rows), Sampler(1))[0] for rows in layouts))

    if model.takes_branches:
        layouts = list(branched_layouts(groups, rows=4, tokens=100, width=20))
        assert sorted(len(row) for rows in layouts for row in rows) == [1, 2, 3, 3]
        apart = gradient_of([[[each] for group in groups for each in group]])
        assert torch.allclose(gradient_of(layouts), apart, atol=1e-3, rtol=1e-3)


def test_distillation_is_the_reverse_kl_and_never_has_all_logits(monkeypatch):
    monkeypatch.setattr("lehr.model.loss.rows_at_once", lambda head: 2)
    student, teacher = tiny_native(), tiny_native(vocab_size=336, width=48).requires_grad_(False)
    ids = torch.arange(1, 9)[None]
    own, wanted = (model.logits(ids)[0, 2:-1, :320].log_softmax(1) for model in (student, teacher))
    naive = torch.nn.functional.kl_div(wanted, own, log_target=True, reduction="sum")
    rows, logits_of = [], teacher.logits_of
    monkeypatch.setattr(teacher, "logits_of", lambda states: rows.append(len(states)) or logits_of(states))
    loss, _ = distillation_loss(student, weighted_batch([[Weighted.after([1, 2, 3], [4, 5, 6, 7, 8])]]), teacher, 1)
    assert loss.item() == pytest.approx(naive.item(), rel=1e-4) and rows == [2, 2, 1]
    assert torch.allclose(gradient(student, loss), gradient(student, naive), atol=1e-4, rtol=1e-3)


def test_equal_rewards_give_exactly_no_advantage():
    assert not grpo.advantages(np.full(7, 0.1)).any()
    assert grpo.advantages(np.array([1.0, 0, 0, 0])) == pytest.approx([1.5, -0.5, -0.5, -0.5], rel=1e-3)


def test_each_step_samples_from_the_newest_weights_and_counts_cut_off_replies(sandbox, monkeypatch):
    weights, counted, sample = [], [], on_policy.RepliesFeed.sample

    def watched(feed, model, step):
        weights.append(sum(float(each.sum()) for each in model.parameters()))
        figures = sample(feed, model, step)
        counted.append((feed.weight(feed.items(step)), 32 * figures["length"]))
        assert all(sequence.loss.sum() <= 5 for group in feed.taught.values() for sequence in group)
        return figures

    monkeypatch.setattr(on_policy.RepliesFeed, "sample", watched)
    project(sandbox, "grpo", stop_after=4, warmup=0).build("models/tuned")
    assert len(set(weights)) == 4 and all(weight == pytest.approx(tokens) for weight, tokens in counted)
    row = sandbox.rows("tuned")[0]
    assert row["cut_off"] > 0.5 and row["no_signal"] == 0 and row["reward"] > 0


@pytest.mark.parametrize(
    ("method", "kind", "how"), [("grpo", "llama", "lora"), ("grpo", "lehr", "full"), ("distill", "llama", "lora")]
)
def test_it_learns_resumes_to_the_same_bits_and_is_reported(sandbox, monkeypatch, method, kind, how):
    project(sandbox, method, kind, epochs=3, validation=0.25, eval_every=10, method=how).build()
    assert sandbox.read("summary.json")["models"]["tuned"]["against_parent"]["held_out"]["verdict"] == "better"
    unbroken = sandbox.weights()["tuned"]
    discard(sandbox.project, "tuned")
    sandbox.set(**{method: {"tuned": {"stop_after": 7}}}).build("models/tuned")
    taken = steps_taken(monkeypatch)
    sandbox.set(**{method: {"tuned": {"stop_after": None}}}).build("models/tuned")
    assert taken[0] == 7 and sandbox.weights()["tuned"] == unbroken


@pytest.mark.parametrize("method", OWN)
def test_ranks_and_micro_batches_change_nothing(sandbox, method):
    project(sandbox, method, stop_after=4, batch_examples=5).build("models/tuned")
    alone = [row["loss"] for row in sandbox.rows("tuned")]
    for size, runtime in ((2, {"micro_batch": 1}), (2, {"parallelism": "fsdp", "micro_batch": 3})):
        discard(sandbox.project, "tuned")
        sandbox.set(runtime=runtime).build("models/base")
        (losses, _), _ = on_ranks(size, train_with_plugins, sandbox)
        assert losses == pytest.approx(alone, rel=1e-3, abs=1e-5)


def train_with_plugins(ranks, sandbox):
    from lehr.registry.lookup import naming

    with naming([sandbox.root / "rewards.py"]):
        return train_on(ranks, sandbox, "tuned")


def test_a_run_without_signal_stops_early_and_shows_a_reply(sandbox, monkeypatch):
    taken = steps_taken(monkeypatch)
    with pytest.raises(LehrError, match=r"grpo\.tuned: .*pairs\.jsonl.* got 0"):
        project(sandbox, "grpo", reward="answer", epochs=50).build()
    assert len(taken) == 10


def test_rewards_are_weighted_and_see_the_record(sandbox):
    write_jsonl(sandbox.root / "data/pairs.jsonl", [{"prompt": text, "bonus": 2} for text in stories(20, sentences=1)])

    def first_reward(reward):
        sandbox.set(grpo=None)
        project(sandbox, "grpo", reward=reward, stop_after=1).build()
        return sandbox.rows("tuned")[0]["reward"]

    letters, by_field = first_reward({"name": "letters", "letter": "a"}), first_reward("by_field")
    both = first_reward([{"name": "letters", "letter": "a", "weight": 3}, {"name": "by_field", "weight": -0.5}])
    assert both == pytest.approx(3 * letters - by_field / 2, rel=1e-4)
    assert sandbox.read("summary.json")["models"]["tuned"]["against_parent"]["held_out"]["measure"] == "reward"
    first_reward([{"name": "letters", "letter": "a private rubric"}, "by_field"])
    assert "rubric" not in (sandbox.results / "summary.json").read_text()
    with pytest.raises(LehrError, match=r"broken in rewards\.py .*None for .*pairs\.jsonl"):
        first_reward({"broken": 1})


def test_a_teacher_in_four_bits_teaches_nearly_the_same(sandbox):
    def first_loss(**settings):
        sandbox.set(distill={"tuned": ENTRY | {"from": "small", "teacher": "base", "stop_after": 1} | settings}).build()
        return sandbox.rows("tuned")[0]["loss"]

    tiny_native().save(save_tokenizer(sandbox.root / "small").folder)
    with_four_bits(sandbox).set(sft=None, pretrained={"small": {"from": "small"}})
    in_floats, in_four_bits = first_loss(), first_loss(quantize_teacher="nf4")
    assert in_floats != in_four_bits == pytest.approx(in_floats, rel=0.1)


def test_examples_does_not_claim_that_the_files_answers_carry_loss(sandbox):
    project(sandbox, "grpo").build("models/base")
    printed = "\n".join(describe_examples(sandbox.project, "tuned", 1))
    assert "⟦" in printed and "loss" not in printed


def test_the_plan_refuses_a_teacher_with_another_tokenizer(sandbox):
    project(sandbox, "distill")
    train_bpe([text.upper() for text in stories(50)], 320, sandbox.root / "large")
    with pytest.raises(LehrError, match=r"distill\.tuned\.teacher: .*`synthetic`"):
        make_plan(sandbox.project)


@pytest.mark.slow
@pytest.mark.parametrize("method", OWN)
def test_both_engines_give_the_same_weights(sandbox, method):
    project(sandbox, method, stop_after=3).snakemake("results/models/tuned/manifest.json")
    by_snakemake = sandbox.weights()["tuned"]
    discard(sandbox.project, "tuned")
    shutil.rmtree(sandbox.results)
    sandbox.dvc("repro", f"{method}@tuned")
    assert sandbox.weights()["tuned"] == by_snakemake
