"""The `dpo` stage, against a plain loop that keeps a second model and builds all logits."""

import copy
import json
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import stories, write_jsonl
from train.harness import on_ranks
from tuning_helpers import steps_taken, train_on, with_base

import lehr
from lehr.commands.cleanup import discard
from lehr.commands.examples import describe_examples
from lehr.data.hashing import permutation
from lehr.errors import LehrError
from lehr.methods import dpo
from lehr.methods.dpo import preference_score

BATCH, LR = 6, 0.002


def preferences(count):
    """The better reply is a story's real end, and the worse one has its words in the wrong order."""
    rows = []
    for text in stories(count, seed=3, sentences=2):
        prompt, _, ending = text.rpartition(" The ")
        words = f"The {ending}".split()
        rows.append({"prompt": prompt, "chosen": f" {' '.join(words)}", "rejected": f" {' '.join(words[:1:-1])}"})
    return rows


def with_pairs(sandbox, kind="lehr", count=24, **settings):
    write_jsonl(sandbox.root / "data/preferences.jsonl", preferences(count))
    liked = {"from": "base", "pairs": "data/preferences.jsonl", "batch_examples": BATCH, "lr": LR, "replies": 0}
    return with_base(sandbox, kind).set(sft=None, dpo={"liked": liked | settings})


def losses(sandbox):
    return [row["loss"] for row in sandbox.rows("liked")]


def plain_losses(folder, rows, beta):
    speaker = lehr.load(folder)
    model, tokenizer = speaker.model, speaker.tokenizer
    reference = copy.deepcopy(model)

    def log_probability(network, prompt, completion):
        start, end = tokenizer.encode(prompt), [*tokenizer.encode(completion), tokenizer.stop]
        logits = network.logits(torch.tensor([start + end]))[0, len(start) - 1 : -1]
        return -F.cross_entropy(logits, torch.tensor(end), reduction="sum")

    def reward(row, side):
        before = log_probability(reference, row["prompt"], row[side]).detach()
        return beta * (log_probability(model, row["prompt"], row[side]) - before)

    optimizer = torch.optim.AdamW(model.parameters(), LR, betas=(0.9, 0.95), weight_decay=0)
    order, found = permutation(len(rows), 0, 0).tolist(), []
    for start in range(0, len(rows), BATCH):
        batch = [rows[index] for index in order[start : start + BATCH]]
        loss = -torch.stack([F.logsigmoid(reward(row, "chosen") - reward(row, "rejected")) for row in batch]).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found


# GPT-2 has dropout, Gemma 2 a cap on its logits, and Phi a bias in its head. Mamba cannot be packed.
@pytest.mark.parametrize("kind", ["lehr", "llama", "gpt2", "gemma2", "phi", "mamba"])
def test_the_losses_are_those_of_a_plain_loop(sandbox, kind):
    with_pairs(sandbox, kind, 22, method="full", validation=0, warmup=0, floor=1, beta=0.3).build("models/liked")
    expected = plain_losses(sandbox.root / "base", preferences(22), beta=0.3)
    assert losses(sandbox) == pytest.approx(expected, rel=5e-3)
    assert sandbox.facts("models/liked")["cooled"] is False  # Its learning rate stays at the peak.
    assert expected[0] == pytest.approx(math.log(2)) and expected[-1] < 0.6


def test_it_learns_the_preference_and_the_report_sets_it_against_its_parent(sandbox):
    with_pairs(sandbox, count=120, validation=0.25, replies=2, eval_every=5, keep="best")
    sandbox.set(sources={"notes": {"path": "data/notes.jsonl", "validation": 0.1}}, exports={"out": {"from": "liked"}})
    sandbox.build()
    model = sandbox.read("summary.json")["models"]["liked"]
    score, against = model["evals"]["preferences"], model["against_parent"]
    assert model["kind"] == "dpo" and score["items"] == model["facts"]["examples"]["validation"]
    assert 0.5 < score["low"] < score["accuracy"] <= score["high"] <= 1
    assert 0 < score["margin"]["low"] < score["margin"]["value"] < score["margin"]["high"]
    assert against["held_out"]["better"] == "second" and list(against["scores"]) == ["notes"]
    assert sandbox.read("metrics.json")["liked"]["preferences"] == round(score["accuracy"], 4)
    assert "liked against base" in sandbox.facts(".")["message"]
    assert "Preference tuning" in (sandbox.results / "exports/out/hf/README.md").read_text()

    prompts = {row["prompt"] for row in preferences(120)}
    replies = sandbox.facts("models/liked")["replies"]
    assert len(replies) == 2 and all(reply["prompt"] in prompts for reply in replies)
    for when, name in (("before", "base"), ("after", "liked")):
        reply = replies[0]
        greedy = lehr.load(sandbox.results / "models" / name).generate(reply["prompt"], max_tokens=70)
        assert greedy.startswith(reply[when].removesuffix("…").rstrip("\ufffd"))


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_resume_is_exact_and_does_not_score_the_reference_again(sandbox, monkeypatch, method):
    with_pairs(sandbox, method=method, epochs=2, validation=0).build("models/liked")
    unbroken = sandbox.weights()["liked"], losses(sandbox)
    discard(sandbox.project, "liked")
    for file in sandbox.root.glob(".work/cache/reference-*"):
        file.unlink()
    sandbox.set(dpo={"liked": {"stop_after": 3}}).build("models/liked")

    taken = steps_taken(monkeypatch)
    monkeypatch.setattr(dpo, "log_probabilities", None)
    sandbox.set(dpo={"liked": {"stop_after": None}}).build("models/liked")
    assert taken == [3, 4, 5, 6, 7]
    assert (sandbox.weights()["liked"], losses(sandbox)) == unbroken


@pytest.mark.parametrize(
    "runtime", [{"micro_batch": 1}, pytest.param({"parallelism": "fsdp"}, marks=pytest.mark.slow)], ids=str
)
def test_ranks_and_micro_batches_change_nothing(sandbox, runtime):
    with_pairs(sandbox, method="full", validation=0.25, batch_examples=5).build("models/liked")
    alone, score = losses(sandbox), sandbox.read("models/liked/preferences.json")["figures"]
    discard(sandbox.project, "liked")
    for file in sandbox.root.glob(".work/cache/reference-*"):
        file.unlink()
    sandbox.set(runtime=runtime).build("models/base")
    shared, folder = on_ranks(2, train_on, sandbox, "liked")[0]
    shared_score = json.loads((folder / "preferences.json").read_text())["figures"]
    assert shared == pytest.approx(alone, rel=1e-3)
    assert shared_score["margin"]["value"] == pytest.approx(score["margin"]["value"], rel=1e-3)


@pytest.mark.parametrize("shape", [{"weights": "ternary"}, {"pattern": "S", "experts": 3}], ids=str)
def test_it_takes_models_that_no_other_tool_has(sandbox, shape):
    write_jsonl(sandbox.root / "data/preferences.jsonl", preferences(48))
    liked = {"from": "small", "pairs": "data/preferences.jsonl", "batch_examples": BATCH, "lr": 0.01}
    sandbox.set(runs={"small": {"model": shape | {"context": 64}, "tokens": 2560}}, dpo={"liked": liked})
    sandbox.build("models/liked")
    assert losses(sandbox)[0] == pytest.approx(math.log(2), abs=1e-4) and losses(sandbox)[-1] < 0.65


def test_a_fine_tune_of_a_few_steps_has_cooled_unless_it_was_stopped_early(sandbox):
    for stop_after, cooled in ((2, False), (None, True)):
        with_pairs(sandbox, validation=0, stop_after=stop_after).build("models/liked")
        assert sandbox.facts("models/liked")["cooled"] is cooled


def test_the_plan_names_wrong_fields_and_examples_shows_both_replies(sandbox):
    with_pairs(sandbox).build("models/base")
    chosen, rejected, totals = describe_examples(sandbox.project, "liked", 1)
    assert "line 1, chosen" in chosen and "line 1, rejected" in rejected and totals.startswith("24 examples")
    with pytest.raises(
        LehrError, match=r"dpo.liked.pairs: .*line 1: its fields are prompt, completion, and not chosen"
    ):
        sandbox.set(dpo={"liked": {"pairs": "data/pairs.jsonl"}}).statuses()


def test_the_intervals_hold_though_the_pairs_of_a_prompt_agree():
    """Each prompt has five pairs, which share most of their margin. An interval over pairs would cover 70%."""
    random = np.random.default_rng(0)
    prompts = np.repeat(np.arange(40), 5)
    true_accuracy = (1 + math.erf(0.5 / math.hypot(1, 0.3) / 2**0.5)) / 2
    covered = np.zeros(2)
    for _ in range(400):
        margins = 0.5 + random.normal(size=40)[prompts] + 0.3 * random.normal(size=200)
        score = preference_score(margins, prompts.tolist()).figures
        covered += score["low"] < true_accuracy < score["high"], score["margin"]["low"] < 0.5 < score["margin"]["high"]
    assert (covered / 400).tolist() == pytest.approx([0.95, 0.95], abs=0.035)


def test_only_the_pairs_that_are_reached_get_a_reference_and_each_only_once(sandbox, monkeypatch):
    scored, real = [], dpo.log_probabilities
    monkeypatch.setattr(dpo, "_PAIRS_AT_ONCE", 4)
    monkeypatch.setattr(dpo, "log_probabilities", lambda *given: scored.extend(given[1]) or real(*given))
    with_pairs(sandbox, method="full", epochs=1, validation=0, stop_after=1).build("models/liked")
    assert len(scored) == 8
    sandbox.set(dpo={"liked": {"stop_after": None}}).build("models/liked")
    assert len({pair.chosen.where for pair in scored}) == len(scored) == 24
    assert losses(sandbox)[0] == pytest.approx(math.log(2), abs=1e-4) and np.isfinite(losses(sandbox)).all()
