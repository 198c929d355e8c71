"""Exports, as transformers and peft read them."""

import sys

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from tuning_helpers import save_tokenizer, shake_adapters, tiny_model, tiny_native, with_base

import lehr
from lehr.console import short
from lehr.data.sft.chat import Chat
from lehr.data.sft.chat_templates import PLAIN
from lehr.errors import LehrError
from lehr.export.hf import hf_weights, write_adapter, write_model
from lehr.model.load_model import load_model
from lehr.model.lora import Lora, add_adapters

FEW = {"limit": 20, "batch_examples": 4, "replies": 0}
IDS = torch.randint(320, (2, 32), generator=torch.Generator().manual_seed(0))
AWKWARD = "  It's 12345 café cafe\u0301\t\n\n हिन्दी 🦊  "


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    return Chat(save_tokenizer(tmp_path_factory.mktemp("tokenizer")), PLAIN)


def loaded(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=False, output_loading_info=True)
    assert not any(report.values())
    return model


def assert_same_logits(theirs, ours):
    torch.testing.assert_close(theirs(input_ids=IDS).logits, ours.logits(IDS), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "shape",
    [
        {},
        {"kv_heads": 1, "rope_base": 500.0, "tied_embeddings": True},
        {"kv_heads": 2, "rope_base": 1e6, "qk_norm": False},
        {"pattern": "WA", "window": 5},
    ],
    ids=str,
)
def test_transformers_gives_our_logits_and_ids(chat, tmp_path, shape):
    write_model(model := tiny_native(**shape), chat, tmp_path / "hf", torch.float32)
    assert_same_logits(loaded(tmp_path / "hf"), model)
    assert AutoTokenizer.from_pretrained(tmp_path / "hf").encode(AWKWARD) == chat.tokenizer.encode(AWKWARD)


@pytest.mark.parametrize("embeddings", [False, True])
@pytest.mark.parametrize("kind", ["lehr", "lehr-tied", "gpt2", "phi", "granitemoehybrid", "qwen2_moe", "gpt_oss"])
def test_peft_loads_the_adapter_and_merges_it(chat, tmp_path, kind, embeddings):
    write_model(model := tiny_model(kind), chat, tmp_path / "base", torch.float32)
    add_adapters(model, lora := Lora(4, 12, dropout=0.1, embeddings=embeddings))
    shake_adapters(model)
    write_adapter(model, lora, chat, tmp_path / "adapter", torch.float32, {})
    theirs = PeftModel.from_pretrained(loaded(tmp_path / "base"), tmp_path / "adapter")
    assert_same_logits(theirs, model)
    assert_same_logits(theirs.merge_and_unload(), model)


def test_a_type_too_narrow_for_the_weights_is_refused(chat, tmp_path):
    model = tiny_native()
    model.norm.weight.data[0] = 1e5
    with pytest.raises(LehrError, match=r"norm\.weight .* float16"):
        write_model(model, chat, tmp_path / "hf", torch.float16)


def test_own_text_ends_as_a_model_that_chats_in_transformers(sandbox):
    tuned = {"from": "small", "pairs": "data/pairs.jsonl", "chat": True, "epochs": 4}
    sandbox.set(defaults={"model": {"context": 64}}, sft={"tuned": tuned}, exports={"out": {"from": "tuned"}})
    sandbox.build("exports/out")
    folder, ours = sandbox.results / "exports/out/hf", lehr.load(sandbox.results / "models/tuned")
    model, tokenizer = loaded(folder), AutoTokenizer.from_pretrained(folder)
    assert_same_logits(model, ours.model)
    messages = [{"role": "user", "content": "The fox greets the"}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    reply = model.generate(**prompt, max_new_tokens=30)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(reply) == ours.chat(messages) + "<|im_end|>"
    assert lehr.load(sandbox.results / "exports/out").chat(messages) == ours.chat(messages)
    card, loss = ModelCard.load(folder / "README.md"), sandbox.facts("models/tuned")["completion_loss"]["after"]
    bpb = sandbox.read("evals/tuned/scores.json")["evals"]["notes"]["bpb"]
    assert card.data.library_name == "transformers"
    assert all(part in card.text for part in ("epochs: 4", f"{loss:.4f}", f"{bpb:.4f}"))
    assert "notes.jsonl" not in card.text


def test_a_base_keeps_its_tokenizer_files_byte_for_byte_in_a_bf16_export(sandbox):
    with_base(sandbox, "granitemoehybrid", pairs=str(sandbox.root / "data/pairs.jsonl"), stop_after=1, **FEW)
    sandbox.set(report={"sample_tokens": 1})
    sandbox.set(exports={"out": {"from": "tuned", "dtype": "bfloat16", "formats": ["hf", "adapter"]}})
    sandbox.build("exports/out")
    folder = sandbox.results / "exports/out"
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (folder / "hf" / name).read_bytes() == (sandbox.root / "base" / name).read_bytes()
    assert loaded(folder / "hf").dtype == torch.bfloat16
    merged, exact = (
        load_file(each / "model.safetensors") for each in (folder / "hf", sandbox.results / "models/tuned")
    )
    assert all(torch.equal(merged[name], tensor.bfloat16()) for name, tensor in exact.items())
    assert str(sandbox.root) not in (folder / "hf/README.md").read_text()


@pytest.mark.parametrize("method", ["lora", "full"])
def test_a_snapshot_is_the_model_that_stopping_there_gives(sandbox, method):
    with_base(sandbox, method=method, epochs=2, snapshot_every=2, keep_snapshots=2, **FEW).set(
        report={"sample_tokens": 1}
    )
    short = sandbox.params["sft"]["tuned"] | {"stop_after": 6, "snapshot_every": None}
    exports = {name: {"from": "tuned", "at": at} for name, at in (("six", 6), ("best", "best"), ("gone", "step-2"))}
    sandbox.set(sft={"short": short}, exports=exports).build("exports/six", "exports/best", "models/short")
    assert sandbox.facts("models/tuned")["snapshots"] == [6, 8]
    assert_same_logits(loaded(sandbox.results / "exports/six/hf"), load_model(sandbox.results / "models/short"))
    assert "snapshot at step 6" in (sandbox.results / "exports/six/hf/README.md").read_text()
    with pytest.raises(LehrError, match=r"kept nothing at step 2\. Choose from: step-6, step-8"):
        sandbox.build("exports/gone")


def test_a_branch_point_is_exported_by_its_tokens(sandbox):
    short = {"tokens": 1280, "schedule": {"decay": 0}}
    sandbox.set(runs={"short": short}, exports={"early": {"from": "small", "at": 1280}})
    sandbox.build("exports/early", "models/short")
    assert_same_logits(loaded(sandbox.results / "exports/early/hf"), load_model(sandbox.results / "models/short"))


@pytest.mark.parametrize(
    ("model", "entry", "message"),
    [
        ({"pattern": "S"}, {}, "cannot be exported as hf: model.pattern has S"),
        ({"pattern": "W"}, {"formats": "gguf"}, "no sliding window"),
        ({}, {"formats": ["adapter"]}, "has no adapter"),
        ({}, {"at": 2000}, "saves nothing at 2000. Choose from 1280, 3840, 5120"),
        ({}, {"at": "best"}, "no best step"),
        ({}, {"from": "smal"}, "Did you mean 'small'"),
    ],
)
def test_an_export_that_cannot_work_is_refused_while_planning(sandbox, model, entry, message):
    with pytest.raises(LehrError, match=message):
        sandbox.set(defaults={"model": model}, exports={"out": {"from": "small"} | entry}).statuses()


@pytest.mark.slow
def test_neither_side_needs_the_other(sandbox):
    with_base(sandbox).set(exports={"out": {"from": "tuned", "formats": ["hf", "gguf", "adapter"]}}).build(
        "models/base"
    )
    stages = "from lehr.pipeline.runner import *; [run_stage(Project.here(), each) for each in sys.argv[1:]]"
    without = "import sys; sys.modules.update(dict.fromkeys({})); "
    ours = without.format(["transformers", "peft"]) + stages
    sandbox.run(sys.executable, "-c", ours, "models/tuned", "evals/tuned", "exports/out")
    theirs = "import transformers; print(transformers.pipeline('text-generation', 'results/exports/out/hf')('The'))"
    assert "generated_text" in sandbox.run(sys.executable, "-c", without.format(["lehr"]) + theirs)


def test_a_lora_phase_and_its_cooldown_export_their_adapters_on_the_model_that_they_began_with(sandbox):
    save_tokenizer(sandbox.root / "base")
    tiny_native(context=16).save(sandbox.root / "base")
    phase = {"from": "base", "method": "lora", "context": 32, "tokens": 1024, "snapshot_every": 512}
    exports = {name: {"from": name, "formats": ["hf", "adapter"]} for name in ("read", "cooled")}
    sandbox.set(
        runs=None,
        pretrained={"base": {"from": "base"}},
        phases={"read": phase, "once": {"from": "base", "method": "lora", "context": 32, "epochs": 0.02}},
        cooldowns={"cooled": {"from": "read", "tokens": 256}},
        exports=exports | {"early": {"from": "read", "at": 512}, "once": {"from": "once"}},
    ).build("exports/read", "exports/cooled", "exports/early", "exports/once")

    def weights(export):
        return load_file(sandbox.results / f"exports/{export}/hf/model.safetensors")

    for name in exports:
        torch.testing.assert_close(weights(name), hf_weights(load_model(sandbox.results / f"models/{name}")))
        assert sandbox.read(f"exports/{name}/hf/config.json")["max_position_embeddings"] == 32
        assert sandbox.read(f"exports/{name}/adapter/adapter_config.json")["r"] == 16
    assert not all(map(torch.equal, weights("early").values(), weights("read").values()))
    card = (sandbox.results / "exports/once/hf/README.md").read_text()
    assert f"{short(sandbox.facts('models/once')['own_tokens'])} tokens" in card
