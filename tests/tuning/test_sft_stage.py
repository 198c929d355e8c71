"""Fine-tuning and downloaded models, as stages."""

import json

import pytest
import torch
from helpers import write_jsonl
from safetensors.torch import load_file
from train.harness import on_ranks
from tuning_helpers import run_on, save_tokenizer, steps_taken, tiny_pretrained, with_base

import lehr
from lehr.commands.cleanup import discard
from lehr.commands.examples import describe_examples
from lehr.errors import LehrError
from lehr.model.four_bit import import_bitsandbytes
from lehr.model.language_model import LanguageModel
from lehr.model.load_model import load_model


def losses(sandbox):
    return [(row["step"], row["loss"], row["lr"]) for row in sandbox.rows("tuned")]


@pytest.mark.parametrize(
    ("kind", "method"),
    [("lehr", "lora"), ("lehr", "full"), ("gpt2", "lora"), ("granitemoehybrid", "lora"), ("llama", "full")],
)
def test_the_defaults_lower_the_held_out_loss(sandbox, kind, method):
    with_base(sandbox, kind, method=method).build("models/tuned")
    facts = sandbox.facts("models/tuned")
    assert facts["completion_loss"]["after"] < facts["completion_loss"]["before"]
    assert facts["examples"]["train"] + facts["examples"]["validation"] == 80
    assert facts["packed"] == (kind != "granitemoehybrid")
    assert facts["hours"] > 0 and facts["hardware"]
    assert type(load_model(sandbox.results / "models/tuned")) is type(load_model(sandbox.root / "base"))


@pytest.mark.parametrize("shape", [{"pattern": "SL", "layers": 2}, {"experts": 4}, {"weights": "ternary"}], ids=str)
def test_lora_tunes_the_other_architectures(sandbox, shape):
    sandbox.set(defaults={"model": shape}, sft={"tuned": {"from": "small", "pairs": "data/pairs.jsonl", "epochs": 2}})
    sandbox.build("models/tuned")
    loss = sandbox.facts("models/tuned")["completion_loss"]
    assert loss["after"] < loss["before"]


@pytest.mark.parametrize("chat", [False, True])
def test_the_stop_token_is_learnt_though_it_is_also_the_padding(sandbox, chat):
    answers = {"fox": " by the river", "wren": " in the barn near the mill"}
    write_jsonl(sandbox.root / "data/pairs.jsonl", [{"prompt": p, "completion": c} for p, c in answers.items()])
    with_base(sandbox, chat=chat, epochs=80, validation=0, lr=0.01).build("models/tuned")  # Its weights are random.
    model = lehr.load(sandbox.results / "models/tuned")
    assert {prompt: model.chat(prompt) for prompt in answers} == answers
    assert sandbox.facts("models/tuned")["lora"]["embeddings"] == chat


@pytest.mark.parametrize("settings", [{"dropout": 0.1}, {"method": "full", "moments": "8bit"}], ids=["lora", "8bit"])
def test_stopping_early_and_going_on_gives_the_bits_of_one_run(sandbox, settings, monkeypatch):
    if "moments" in settings and not import_bitsandbytes():
        pytest.skip("needs the 8bit extra")
    with_base(sandbox, epochs=2.5, **settings).build("models/tuned")
    whole, curve = sandbox.weights()["tuned"], losses(sandbox)
    discard(sandbox.project, "tuned")
    sandbox.set(sft={"tuned": {"stop_after": 5}}).build("models/tuned")
    assert losses(sandbox) == curve[:5] and not sandbox.facts("models/tuned")["cooled"]
    taken = steps_taken(monkeypatch)
    sandbox.set(sft={"tuned": {"stop_after": None}}).build("models/tuned")
    assert taken == list(range(5, len(curve)))
    assert (sandbox.weights()["tuned"], losses(sandbox)) == (whole, curve)


def test_other_pairs_of_the_same_number_do_not_resume(sandbox):
    with_base(sandbox, stop_after=2).build("models/tuned")
    first, file = losses(sandbox), sandbox.root / "data/pairs.jsonl"
    file.write_text(file.read_text().replace("river", "oak"))
    sandbox.set(sft={"tuned": {"stop_after": None}}).build("models/tuned")
    assert losses(sandbox)[:2] != first


def test_an_example_that_runs_out_of_memory_is_skipped_for_good(sandbox, monkeypatch):
    rows = [{"prompt": f"fox {number}", "completion": " oak"} for number in range(7)]
    write_jsonl(sandbox.root / "data/pairs.jsonl", [*rows, {"prompt": "x" * 100, "completion": " oak"}])
    failures, forward = [], LanguageModel.forward

    def cramped(model, batch, **options):
        if batch.inputs.shape[1] > 90:
            failures.append(batch)
            raise torch.OutOfMemoryError
        return forward(model, batch, **options)

    monkeypatch.setattr(LanguageModel, "forward", cramped)
    with_base(sandbox, validation=0, epochs=3, batch_examples=4, stop_after=2)
    with pytest.raises(LehrError, match=r"1 of 8 .*line 8.*max_dropped: 0\.13"):
        sandbox.build("models/tuned")
    sandbox.set(sft={"tuned": {"max_dropped": 0.13}}).build("models/tuned")
    assert failures
    failures.clear()
    sandbox.set(sft={"tuned": {"stop_after": None}}).build("models/tuned")
    facts = sandbox.facts("models/tuned")
    assert not failures and facts["steps"] == 6 and facts["examples"]["dropped"] == {"out of memory": 1}
    assert facts["out_of_memory_examples"][0].endswith("pairs.jsonl, line 8")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "parallelism"), [("lehr", "ddp"), ("llama", "fsdp")])
def test_two_ranks_follow_one(sandbox, kind, parallelism):
    write_jsonl(sandbox.root / "data/one.jsonl", [{"prompt": "The toad", "completion": " feeds"}])
    with_base(sandbox, kind, validation="data/one.jsonl", batch_examples=79, epochs=2, chat=True, eval_every=2)
    sandbox.build("models/tuned")
    alone, score = losses(sandbox), sandbox.facts("models/tuned")["completion_loss"]
    discard(sandbox.project, "tuned")
    sandbox.set(runtime={"parallelism": parallelism}).build("models/base")
    facts, shared, _ = on_ranks(2, run_on, sandbox, "tuned")[0]
    assert facts["runtime"]["parallelism"] == parallelism and facts["completion_loss"] == pytest.approx(score, rel=1e-4)
    assert shared == pytest.approx([loss for _, loss, _ in alone], rel=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"prompt": "{question}"}, r"sft.tuned.pairs: .* line 1: it has no field 'question'"),
        ({"pairs": "data/notes.jsonl"}, r"its fields are text: .* Give templates"),
        ({"max_length": 129}, "above the context of base, 128"),
        ({"chat_template": "missing.jinja"}, "neither a template nor"),
        ({"validation": "data/none.jsonl"}, "sft.tuned.validation"),
    ],
)
def test_mistakes_are_found_while_planning(sandbox, settings, message):
    with pytest.raises(LehrError, match=message):
        with_base(sandbox, **settings).statuses()


def test_it_is_an_error_if_every_example_is_too_long(sandbox):
    with pytest.raises(LehrError, match=r"no example is left. Dropped as overlong: 80. The first is .*line 1"):
        with_base(sandbox, max_length=3).build("models/tuned")


def test_examples_can_be_seen_before_training(sandbox):
    write_jsonl(sandbox.root / "data/pairs.jsonl", [{"prompt": "a", "completion": "b"}, {"prompt": "c"}])
    with_base(sandbox, bad_rows="skip").build("models/base")
    sandbox.set(sft={"tuned": {"bad_rows": "stop"}})
    first, totals, dropped = describe_examples(sandbox.project, "tuned", 3)
    assert "a⟦b<|endoftext|>⟧" in first and "3 tokens, 2 with loss" in totals and "malformed: 1" in dropped


def test_examples_show_their_tokens_and_no_control_character(sandbox):
    rows = [{"prompt": "\x1b[2J\r\x9b\u202e", "completion": "\x07"}, {"prompt": "a"}, {"prompt": "b"}]
    write_jsonl(sandbox.root / "data/pairs.jsonl", rows)
    with_base(sandbox, bad_rows="skip").build("models/base")
    assert r"\x1b[2J\r\x9b\u202e⟦\x07<|endoftext|>⟧" in next(describe_examples(sandbox.project, "tuned", 1))
    table, second, third, _, _ = describe_examples(sandbox.project, "tuned", 1, tokens=True, dropped=True)
    tokenizer = lehr.load(sandbox.root / "base").tokenizer
    ids = [*tokenizer.encode(rows[0]["prompt"]), *tokenizer.encode("\x07"), tokenizer.stop]
    assert [int(line.split()[0]) for line in table.splitlines()[1:]] == ids and table.count("⟦") == 2
    assert "line 2: it has no field" in second and "line 3: it has no field" in third


def test_a_preference_file_that_starts_with_its_bad_answers_plans(sandbox):
    rows = [{"prompt": "a", "completion": "b", "label": number >= 200} for number in range(201)]
    write_jsonl(sandbox.root / "data/pairs.jsonl", rows)
    assert "models/tuned" in with_base(sandbox).statuses()
    write_jsonl(sandbox.root / "data/pairs.jsonl", rows[:2])
    with pytest.raises(LehrError, match="line 1: its field 'label' is false"):
        sandbox.statuses()


def test_a_sharded_model_loads_and_can_be_trained_on(sandbox):
    save_tokenizer(sandbox.root / "base")
    (model := tiny_pretrained("llama")).save_pretrained(sandbox.root / "base", max_shard_size="30KB")
    phase = {"from": "base", "context": 32, "tokens": 512}
    sandbox.set(pretrained={"base": {"from": "base"}}, phases={"more": phase}).build("models/more")
    assert len(list(sandbox.results.glob("models/base/model-*.safetensors"))) > 1
    assert sandbox.facts("models/base")["parameters"] == model.num_parameters()
    assert load_file(sandbox.results / "models/more/model.safetensors").keys() <= model.state_dict().keys()


def test_pickles_missing_weights_and_unasked_code_are_refused(sandbox):
    folder = with_base(sandbox, "llama").root / "base"
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": 3}))
    with pytest.raises(LehrError, match=r"pretrained.base.from: the weights in base lack model.layers.2"):
        sandbox.build("models/base")
    own = {"model_type": "novel", "auto_map": {"AutoConfig": "novel.Config"}}
    (folder / "config.json").write_text(json.dumps(config | own))
    with pytest.raises(LehrError, match="LEHR_TRUST_REMOTE_CODE"):
        sandbox.build("models/base")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(LehrError, match="pickle"):
        sandbox.build("models/base")


@pytest.mark.hub
def test_a_hub_model_is_pinned_and_then_planned_without_the_hub(sandbox, monkeypatch):
    sandbox.set(pretrained={"gpt2": {"from": "openai-community/gpt2@main"}}).build("sources/notes")
    pin = json.loads((sandbox.root / "sources.lock").read_text())["paths"]["hf://models/openai-community/gpt2@main"]
    assert (len(pin["revision"]), pin["vocab_size"], pin["context"]) == (40, 50257, 1024)
    monkeypatch.setattr("huggingface_hub.HfApi.model_info", None)
    assert sandbox.statuses()["models/gpt2"].spec.files == {"pretrained.gpt2.from": pin}


@pytest.mark.parametrize("moments", [("8bit", "fp32"), ("fp32", "8bit")], ids=" then ".join)
def test_a_fine_tune_goes_on_where_auto_gives_other_moments(sandbox, monkeypatch, moments):
    if not import_bitsandbytes():
        pytest.skip("needs the 8bit extra")
    monkeypatch.setattr("lehr.train.optim.fine_tuning._SMALLEST_8BIT", 300)
    monkeypatch.setattr("lehr.pipeline.stages.shared.trainer.Trainer.moments", lambda self: moments[0])
    with_base(sandbox, method="full", epochs=2.5).build("models/tuned")
    unbroken = losses(sandbox)
    discard(sandbox.project, "tuned")
    sandbox.set(sft={"tuned": {"stop_after": 5}}).build("models/tuned")
    monkeypatch.setattr("lehr.pipeline.stages.shared.trainer.Trainer.moments", lambda self: moments[1])
    taken = steps_taken(monkeypatch)
    sandbox.set(sft={"tuned": {"stop_after": None}}).build("models/tuned")
    assert taken == list(range(5, len(unbroken)))
    assert losses(sandbox) != unbroken
    assert [row[1] for row in losses(sandbox)] == pytest.approx([row[1] for row in unbroken], rel=2e-4)
