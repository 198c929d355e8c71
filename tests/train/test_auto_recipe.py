"""`recipe: auto`: what it chooses, what it leaves to the user, and the guarantees that hold under it."""

import random
import shutil
import signal

import pytest
from helpers import Sandbox, stories, write_jsonl
from tuning_helpers import save_tokenizer, tiny_pretrained

from lehr.analysis.scores import Scores
from lehr.commands.sweep import sweep
from lehr.model.profiles import non_embedding_parameters
from lehr.params.training import TrainingConfig
from lehr.pipeline.plan import data_specs
from lehr.pipeline.plan.build import make_plan
from lehr.train.loop import Interrupted
from lehr.train.step import Stepper

BARE = {
    "runtime": {"threads": 1},
    "sources": {"notes": {"path": "data/notes.jsonl", "validation": 0.1}},
    "tokenizers": {"bpe": {"train_on": ["notes"], "vocab_size": 320}},
    "runs": {"a": {}},
}


@pytest.fixture
def bare(tmp_path):
    return Sandbox(tmp_path / "project", BARE)


def planned(sandbox, name="a", **sections):
    plan = make_plan(sandbox.project, sections)
    return TrainingConfig.model_validate(plan.specs[f"models/{name}"].settings)


def tokens_of(config):
    return config.curve.steps * config.batch_tokens


def pretend_text_has(monkeypatch, tokens):
    monkeypatch.setattr(data_specs, "estimated_tokens", lambda *_: tokens)


def test_more_text_gives_a_larger_run_of_fewer_epochs_up_to_a_cap(bare, monkeypatch):
    sizes, epochs, lengths = [], [], []
    for text in (500, 5000, 140_000, 10**6, 10**8, 10**12):
        pretend_text_has(monkeypatch, text)
        config = planned(bare)
        sizes.append(non_embedding_parameters(config.model))
        epochs.append(round(tokens_of(config) / text))
        lengths.append(tokens_of(config))
        assert config.curve.warmup <= config.curve.steps / 2
    assert sizes == sorted(sizes) and epochs == sorted(epochs, reverse=True)
    assert epochs[:3] == [16, 16, 15] and lengths[-2] == lengths[-1] == pytest.approx(10**7, rel=0.01)


def test_a_large_model_on_much_text_gets_its_tokens_and_no_shortcuts(bare, monkeypatch):
    pretend_text_has(monkeypatch, 10**10)
    config = planned(bare, runs={"a": {"model": {"layers": 12, "width": 768}}})
    assert tokens_of(config) == pytest.approx(20 * non_embedding_parameters(config.model), rel=0.05)
    assert config.batch_tokens >= 2**18 and (config.counted_start, config.optimizer.momentum) == (False, 0.95)


def test_what_the_user_writes_stays_even_where_it_is_the_plain_default(bare):
    written = {"batch_tokens": 2048, "dropout": 0.0, "counted_start": False, "keep": "last", "average_weights": None}
    optimizer = {"lr": 0.03, "weight_decay": 0.0, "momentum": 0.95}
    config = planned(bare, runs={"a": written | {"optimizer": optimizer, "model": {"layers": 4, "context": 256}}})
    last = config.settled(10_000, {"notes": 1000}, config.curve.steps)
    assert {key: getattr(last, key) for key in written} == written
    assert {key: getattr(last.optimizer, key) for key in optimizer} == optimizer
    assert (last.model.layers, last.context) == (4, 256) and last.embedding_dropout > 0


@pytest.mark.parametrize(
    "run",
    [
        {"optimizer": {"name": "adamw"}},
        {"model": {"tied_embeddings": True}},
        {"model": {"weights": "ternary"}},
        {"model": {"codebook": 16}},
        {"model": {"heads": 8, "kv_heads": 2, "pattern": "SSSL"}},
        {"model": {"kv_heads": 2, "experts": 4}},
        {"batch_tokens": 32, "eval_every": None},
    ],
    ids=str,
)
def test_each_technique_gives_way_without_a_word(bare, capsys, run):
    bare.set(sources={"notes": {"max_bytes": 10_000}}, runs={"a": run | {"tokens": 512, "eval_tokens": 128}})
    bare.build("models/a")
    assert "a" in bare.weights() and "warning" not in capsys.readouterr().err


def test_without_a_validation_set_nothing_is_scored_on_the_way(bare):
    config = planned(bare, sources={"notes": {"validation": 0}})
    assert (config.keep, config.marks.evals) == ("last", ())


def test_the_tokens_change_nothing_but_the_curve(bare):
    configs = [planned(bare, runs={"a": run}).full() for run in ({}, {"tokens": "50k"}, {"tokens": "300k"})]
    for config in configs:
        assert config.pop("curve")["warmup"] == 20
        del config["marks"]["branches"]
    assert configs[0] == configs[1] == configs[2]


def test_regularisation_follows_the_epochs_of_the_real_text(bare):
    config = planned(bare)
    steps_an_epoch = 10
    available = {"notes": steps_an_epoch * config.batch_tokens}
    by_epoch = [config.settled(50_000, available, epoch * steps_an_epoch) for epoch in (1, 2, 4, 8, 16, 500)]
    assert [each.dropout for each in by_epoch] == [0, 0, 0.07, 0.14, 0.21, 0.21]
    decays = [each.optimizer.embedding_decay for each in by_epoch]
    assert decays[0] == 0 < decays[1] and decays == sorted(decays)


@pytest.mark.parametrize(("steps", "warmup"), [(1, 0), (6, 3), (40, 20), (400, 20)])
@pytest.mark.parametrize("recipe", ["auto", None])
def test_no_default_warm_up_takes_over_half_of_its_run(bare, steps, warmup, recipe):
    run = {"recipe": recipe, "tokens": 256 * steps, "batch_tokens": 256}
    assert planned(bare, runs={"a": run}).curve.warmup == warmup


def test_a_phase_on_a_download_is_short_and_gentle_whatever_the_runs_defaults(bare):
    save_tokenizer(bare.root / "download")
    tiny_pretrained("llama").save_pretrained(bare.root / "download")
    for_runs = {"optimizer": {"name": "muon", "lr": 0.03}, "tokens": "100k", "dropout": 0.1, "seed": 3}
    bare.set(defaults=for_runs, pretrained={"base": {"from": "./download"}}, phases={"read": {"from": "base"}})
    bare.set(sources={"notes": {"max_bytes": 4000}}, phases={"read": {"eval_tokens": 128}}).build("models/read")
    config = planned(bare, "read")
    assert (config.optimizer.name, config.optimizer.weight_decay, config.dropout, config.seed) == ("adamw", 0, 0, 3)
    assert max(row["lr"] for row in bare.rows("read")) <= 1e-3 and tokens_of(config) < 5 * 4000


def test_a_phase_goes_on_with_its_parent_s_optimiser_at_a_lower_rate(bare):
    bare.set(runs={"b": {"optimizer": {"name": "adamw"}}}, phases={"of-a": {"from": "a"}, "of-b": {"from": "b"}})
    parent, phase = planned(bare), planned(bare, "of-a")
    assert phase.optimizer.name == "muon" and phase.optimizer.lr < parent.optimizer.lr / 2
    assert tokens_of(phase) < tokens_of(parent) / 3 and phase.context == parent.context
    assert planned(bare, "of-b").optimizer.name == "adamw"


def test_a_sweep_over_tokenizers_trains_one_shape_for_one_length(bare):
    bare.set(tokenizers={"large": {"train_on": ["notes"], "vocab_size": 2048}}, runs={"a": {"tokenizer": "bpe"}})
    sweep(bare.project, ["tokenizer=bpe,large"], origin=None, prefix="", budgets="", dry_run=False)
    first, second = (planned(bare, name) for name in list(make_plan(bare.project).params.runs)[1:])
    assert first.model == second.model and tokens_of(first) == pytest.approx(tokens_of(second), rel=0.01)


@pytest.fixture(scope="module", params=["alike", "reversed"])
def trained(request, tmp_path_factory):
    """A run of several epochs. It only gets worse at reversed text, so its best step on that comes before its decay."""
    sandbox = Sandbox(tmp_path_factory.mktemp("auto") / "project", BARE)
    direction = 1 if request.param == "alike" else -1
    write_jsonl(sandbox.root / "data/notes.jsonl", [{"text": text} for text in stories(24)])
    write_jsonl(sandbox.root / "data/valid.jsonl", [{"text": text[::direction]} for text in stories(3, seed=9)])
    sandbox.set(sources={"notes": {"validation": "data/valid.jsonl"}})
    sandbox.set(runs={"a": {"batch_tokens": 128, "tokens": 128 * 100, "eval_tokens": 128}}).build("models/a")
    facts = sandbox.facts("models/a")
    assert facts["recipe"]["dropout"] > 0
    assert (facts.get("kept_step", 100) < 40) == (request.param == "reversed")
    return sandbox


def afresh(sandbox, folder, run):
    fresh = Sandbox(folder, sandbox.params).set(runs={"a": run})
    shutil.copytree(sandbox.root / "data", folder / "data", dirs_exist_ok=True)
    return fresh


def test_a_cooldown_equals_a_run_that_decays_there(trained, tmp_path):
    branched = trained.copy(tmp_path / "branched").set(cooldowns={"cool": {"from": "a", "tokens": 128 * 10}})
    branched.build("models/cool")
    direct = afresh(trained, tmp_path / "direct", {"tokens": 128 * 50, "schedule": {"decay": 128 * 10}})
    direct.build("models/a")
    assert branched.weights()["cool"] == direct.weights()["a"]


def test_a_longer_run_goes_on_from_the_decay_and_resumes_to_the_same_bits(trained, tmp_path, monkeypatch):
    unbroken = afresh(trained, tmp_path / "unbroken", {"tokens": 128 * 120})
    unbroken.build("models/a")
    steps, real_step = [], Stepper.step

    def step_until_signalled(stepper, step, *rest):
        steps.append(step)
        if step == 70:
            signal.raise_signal(signal.SIGTERM)
        return real_step(stepper, step, *rest)

    monkeypatch.setattr(Stepper, "step", step_until_signalled)
    longer = trained.copy(tmp_path / "longer").set(runs={"a": {"tokens": 128 * 120}})
    with pytest.raises(Interrupted):
        longer.build("models/a")
    longer.build("models/a")
    assert steps == list(range(40, 120))
    assert longer.weights() == unbroken.weights()
    assert [row["loss"] for row in longer.rows("a")] == [row["loss"] for row in unbroken.rows("a")]


def test_dropout_draws_the_same_masks_at_any_micro_batch(tmp_path):
    run = {"batch_tokens": 256, "tokens": 256 * 8, "dropout": 0.3, "embedding_dropout": 0.3, "eval_every": None}
    run["model"] = {"layers": 2, "width": 32, "context": 32}
    losses = {}
    for rows in (3, 8):
        sandbox = Sandbox(tmp_path / str(rows), BARE).set(runs={"a": run}, runtime={"micro_batch": rows})
        sandbox.build("models/a")
        losses[rows] = [row["loss"] for row in sandbox.rows("a")]
    assert losses[3] == pytest.approx(losses[8], abs=1e-4)


def test_a_vocabulary_that_has_every_word_of_its_text_still_beats_token_counts(bare):
    draw = random.Random(0)
    syllables = [consonant + vowel for consonant in "bdfgklmnprst" for vowel in "aeiou"]
    words = ["".join(draw.choices(syllables, k=1 + rank.bit_length() // 3)) for rank in range(5000)]
    texts = [" ".join(draw.choices(words, [1 / rank for rank in range(1, 5001)], k=40)) for _ in range(25)]
    write_jsonl(bare.root / "data/notes.jsonl", [{"text": text} for text in texts])
    bare.set(tokenizers={"bpe": {"vocab_size": 4096}}).build("evals/a")
    figures = Scores.read(bare.results / "evals/a").evals["notes"].figures
    assert figures["bpb"] < figures["counts_bpb"]
