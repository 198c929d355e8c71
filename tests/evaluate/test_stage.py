"""Evaluation and the report, on models that were really trained."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import tokenizers
import torch
import torch.nn.functional as F
from helpers import EVALS, Sandbox, stories, write_jsonl
from ruamel.yaml import YAML

from lehr.commands.cleanup import discard
from lehr.data.sft.examples import Example
from lehr.errors import LehrError
from lehr.evaluate.scorer import Scorer
from lehr.model.load_model import load_model
from lehr.params.base import parse_count
from lehr.train.loaders.pairs_feed import example_losses
from lehr.train.ranks import Ranks


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    sandbox, lines = Sandbox(tmp_path_factory.mktemp("scored") / "project"), stories(12, seed=5, sentences=1)
    (sandbox.root / "data/more.txt").write_text("\n".join(lines))
    (sandbox.root / "data/upper.txt").write_text("\n".join(lines).upper())
    rows = [{"q": f"{line[:-1].rsplit(' ', 3)[0]} by the", "a": "fox", "b": "river", "answer": 1} for line in lines]
    write_jsonl(sandbox.root / "data/quiz.jsonl", rows)
    sandbox.set(
        runs={"small": {"eval_every": 2560}, "wild": {"guards": {"max_loss": 0.01}}},
        cooldowns={"short": {"from": "small", "at": 1280, "tokens": 640}},
        phases={"later": {"from": "short", "tokens": 1280}},
        sft={
            "tuned": {"from": "small", "pairs": "data/pairs.jsonl"},
            "lost": {"from": "wild", "pairs": "data/pairs.jsonl"},
        },
        evals=EVALS,
        report={"sample_tokens": 4},
    ).build()
    return sandbox


@pytest.fixture
def copied(built, tmp_path):
    shutil.copytree(built.root, tmp_path / "copy")
    return Sandbox(tmp_path / "copy", built.params, fill=False)


def test_a_trained_model_beats_chance_on_each_task(built):
    models = built.read("summary.json")["models"]
    evals = models["small"]["evals"]
    assert list(evals) == ["notes", "more", "news.en", "news.up", "last", "quiz", "ends"]
    assert all({"stderr", "chance"} <= set(score) for score in evals.values())
    assert evals["notes"]["bpb"] < evals["notes"]["unigram_bpb"] < evals["notes"]["chance"]
    assert (evals["more"]["documents"], evals["news.en"]["documents"]) == (1, 12)
    assert evals["news.en"]["bits_per_document"] < evals["news.up"]["bits_per_document"]
    assert evals["quiz"]["accuracy"] > 0.9
    assert evals["last"]["perplexity"] < 30
    assert "ends" not in models["short"]["evals"]


def test_the_summary_counts_ancestors_and_shows_failures(built):
    summary = built.read("summary.json")
    models, per_token = summary["models"], built.facts("models/small")["flops_per_token"]
    assert [models[name]["tokens"] for name in ("small", "short", "later")] == [5120, 1920, 3200]
    assert models["later"]["flops"] == 3200 * per_token
    assert models["tuned"]["tokens"] == 5120 + built.facts("models/tuned")["own_tokens"]
    assert summary["compute"]["saved_by_branching"] == 1280 * per_token
    assert [models[name]["status"] for name in ("wild", "lost")] == ["diverged", "skipped"]
    assert [tokens for tokens, _ in models["small"]["curve"]["validation"]["notes"]] == [2560, 5120]
    assert models["later"]["curve"]["tokens"][-1] == 3200
    assert built.read("metrics.json")["wild"] == {"status": "diverged"}
    assert re.search(r"FAILED: wild diverged(.|\n)*Dashboard: results/dashboard.html$", built.facts(".")["message"])


def test_a_fine_tune_has_the_paired_interval_of_its_held_out_examples(built):
    facts = built.facts("models/tuned")
    loss, change = facts["completion_loss"], facts["completion_change"]
    assert change["low"] < change["value"] == pytest.approx(loss["after"] - loss["before"])
    assert min(facts["completion_stderr"].values()) > 0
    assert f"{change['low']:+.4f} to {change['high']:+.4f}" in built.facts(".")["message"]


@pytest.mark.parametrize("packed", [0, 64])
def test_each_held_out_example_has_the_loss_that_it_has_alone(built, packed):
    model, random = load_model(built.results / "models/small"), np.random.default_rng(0)
    examples, alone = [], []
    for length in (3, 4, 4, 9, 12, 20):
        ids, loss = random.integers(0, 256, length), np.arange(length) >= length // 2
        examples.append(Example(ids=ids, loss=loss, key=0, where=""))
        logits = model.logits(torch.tensor(ids[None, :-1]))[0].detach()
        nats = F.cross_entropy(logits, torch.tensor(ids[1:]), reduction="none").numpy()
        alone.append(nats[loss[1:]].sum())
    assert example_losses(model, examples, Ranks(), packed) == pytest.approx(dict(enumerate(alone)), rel=1e-4)


def test_a_card_counts_a_trunk_only_up_to_where_its_cooldown_branches(copied):
    copied.set(
        cooldowns={"late": {"from": "small", "tokens": 640}}, exports={"a": {"from": "later"}, "b": {"from": "late"}}
    )
    copied.build("exports/a", "exports/b")
    for export, tokens in (("a", 1280 + 640 + 1280), ("b", 3840 + 640)):
        card = (copied.results / f"exports/{export}/hf/README.md").read_text()
        counts = [parse_count(count) for count in re.findall(r"\): (\S+) tokens of", card)]
        assert sum(counts) == pytest.approx(tokens, abs=10)


def test_the_report_writes_what_dvc_lists_even_without_models(built, sandbox):
    outs = YAML(typ="safe").load(built.root / "dvc.yaml")["stages"]["report"]["outs"]
    listed = {(next(iter(out)) if isinstance(out, dict) else out).removeprefix("results/") for out in outs}
    sandbox.set(runs=None).build()
    for each in (built, sandbox):
        assert {name.split("/")[0] for name in each.read("manifest.json")["files"]} | {"manifest.json"} == listed
        assert {"flops", "bpb"} <= set(pd.read_csv(each.results / "scaling.csv"))
        assert list(pd.read_csv(each.results / "curves.csv")) == ["model", "tokens", "loss"]
    assert list(pd.read_csv(built.results / "scaling.csv")[["flops", "bpb"]].dtypes) == [float, float]


def test_a_new_eval_leaves_the_other_scores_alone_until_they_are_discarded(copied, monkeypatch):
    labels, run = [], Scorer._on_all_ranks
    monkeypatch.setattr(Scorer, "_on_all_ranks", lambda self, *work: labels.append(self.label) or run(self, *work))
    before = copied.read("evals/short/scores.json")["evals"]
    copied.set(evals={"upper": {"path": "data/upper.txt"}}).build("evals/short")
    assert labels == ["short on upper"]
    assert copied.read("evals/short/scores.json")["evals"].items() > before.items()
    (copied.root / "data/quiz.jsonl").write_text('{"q": "The", "a": "fox", "b": "river", "answer": 0}\n')
    copied.build("evals/short")
    assert labels[1:] == ["short on quiz"]
    discard(copied.project, "evals/short")
    copied.build("evals/short")
    assert "short on notes" in labels


def test_report_settings_rescore_nothing_and_a_cap_is_reported(copied):
    assert copied.set(report={"metric": "news.en", "may_vary": ["optimizer.lr"]}).build() == {"report"}
    model = copied.read("summary.json")["models"]["small"]
    assert model["bpb"] == model["evals"]["news.en"]["bpb"]
    copied.set(report={"validation_bytes": 500}).build("evals/short")
    score = copied.read("evals/short/scores.json")["evals"]["notes"]
    assert (score["bytes"], score["sampled"]) == (500, True)


def test_bad_evals_stop_the_plan(copied):
    cases = [
        ({"evals": {"notes": {"path": "data/more.txt"}}}, "evals.notes: the source notes is scored under this name"),
        ({"evals": {"quiz": {"prompt": "{question}"}}}, "line 1 has no field 'question'"),
        ({"evals": {"more": {"prompt": "{q}"}}}, "evals.more.prompt: has no effect on task text"),
        ({"evals": {"new": {"task": "choice", "path": "data/quiz.jsonl"}}}, "evals.new.prompt: is required"),
        ({"evals": {"ends": {"pattern": "("}}}, "evals.ends.pattern: is not a regular expression"),
        ({"evals": {"ends": {"models": ["smal"]}}}, "evals.ends.models: there is no model 'smal'"),
        ({"report": {"metric": "quiz"}}, "report.metric: there is no text score 'quiz'"),
        ({"report": {"may_vary": ["optimiser.lr"]}}, "Did you mean 'optimizer.lr'?"),
    ]
    good = copied.params
    for change, message in cases:
        copied.params = good
        with pytest.raises(LehrError, match=re.escape(message)):
            copied.set(**change).statuses()


@pytest.mark.slow
def test_a_downloaded_model_and_its_descendants_are_scored_and_never_fitted(copied):
    from tuning_helpers import save_tokenizer, tiny_pretrained

    save_tokenizer(copied.root / "base")
    tiny_pretrained("llama").save_pretrained(copied.root / "base")
    phases = {"more": {"from": "base", "context": 32, "tokens": 2048}}
    copied.set(pretrained={"base": {"from": "base"}}, phases=phases, evals={"ends": {"models": ["base"]}}).build()
    summary = copied.read("summary.json")
    base, more = summary["models"]["base"], summary["models"]["more"]
    assert (base["tokens"], base["law"], more["tokens"], more["percent_optimal"]) == (None, None, 2048, None)
    assert {"notes", "quiz", "last", "ends"} <= set(base["evals"])
    (phase,) = [
        each for each in summary["comparisons"] if ["base"] in (each["first"]["models"], each["second"]["models"])
    ]
    assert phase["differences"]["notes"]["value"] == pytest.approx(more["bpb"] - base["bpb"])


@pytest.mark.slow
def test_a_token_beyond_the_embeddings_stops_only_what_uses_it(sandbox):
    from tuning_helpers import save_tokenizer, tiny_pretrained

    base, model = sandbox.root / "base", tiny_pretrained("llama")
    save_tokenizer(base)
    model.save_pretrained(base)
    backend = tokenizers.Tokenizer.from_file(str(base / "tokenizer.json"))
    backend.add_tokens([f"<spare{number}>" for number in range(backend.get_vocab_size(), model.config.vocab_size + 1)])
    backend.save(str(base / "tokenizer.json"))
    spare = backend.id_to_token(model.config.vocab_size)
    phases = {"more": {"from": "base", "context": 32, "tokens": 256}}
    sandbox.set(pretrained={"base": {"from": "base"}}, phases=phases).build("evals/more")
    assert sandbox.read("evals/more/scores.json")["evals"]["notes"]["bpb"] > 0
    write_jsonl(sandbox.root / "data/notes.jsonl", [{"text": text + spare} for text in stories(200)])
    for stage in ("evals/base", "models/more"):
        with pytest.raises(LehrError, match=f"holds the token '{spare}'"):
            sandbox.build(stage)


@pytest.mark.slow
def test_two_ranks_give_the_scores_of_one(copied):
    alone = copied.read("evals/small/scores.json")
    discard(copied.project, "evals/small")
    copied.build("models/small")
    copied.run("torchrun", "--standalone", "--nproc-per-node", "2", "-m", "lehr.stage", "evals/small")
    assert copied.read("evals/small/scores.json") == alone
