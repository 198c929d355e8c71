"""Downloaded models as GGUF: a tiny one of each family, with that family's kind of tokenizer."""

import io
import json
import re

import gguf
import pytest
import torch
import transformers
from helpers import stories
from ollama_helpers import greedy, llama_ids
from tokenizers import Regex, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoTokenizer
from tuning_helpers import save_tokenizer, with_base

import lehr
from lehr.data.corpus.parts import documents
from lehr.data.sft.chat import Chat
from lehr.data.sft.chat_templates import PLAIN
from lehr.data.tokens.tokenizer import Tokenizer, train_bpe
from lehr.errors import LehrError
from lehr.export.gguf_file import read_weights, write_gguf
from lehr.inference.generate import generate
from lehr.model.load_model import load_model

AWKWARD = "It's THEY'LL  iPhone 12345 café\t\r\n\n हिन्दी 你好 🦊 ...!/\n the fox greets   the otter"
_LLAMA_3 = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
_LLAMA_3 += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "max_position_embeddings": 256}
_SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": None, "bos_token_id": 0}
_SCALED = {"rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
_LLAMA_3_ROPE = _SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
FAMILIES = {
    "Llama 2": ("llama", "sentencepiece", {"attention_bias": True, "mlp_bias": True}),
    "Llama 3": ("llama", _LLAMA_3, {"rope_parameters": _LLAMA_3_ROPE, "tie_word_embeddings": True}),
    "SmolLM2": ("llama", "digits", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0}}),
    "SmolLM3": ("smollm3", _LLAMA_3, {"num_hidden_layers": 4}),
    "Mistral": ("mistral", "sentencepiece", {"sliding_window": 128}),
    "Mistral NeMo": ("mistral", _TEKKEN, {"head_dim": 32, "sliding_window": None}),
    "Qwen2": ("qwen2", "qwen", {"rope_parameters": _SCALED | {"rope_type": "yarn"}}),
    "Qwen3": ("qwen3", "qwen", {"head_dim": 32, "tie_word_embeddings": True}),
}


def save_family_tokenizer(folder, kind):
    texts = [*stories(30), *[AWKWARD.replace("你好 🦊", "")] * 10]
    if kind == "sentencepiece":
        sentencepiece, file = pytest.importorskip("sentencepiece"), io.BytesIO()
        as_llama = {"byte_fallback": True, "normalization_rule_name": "identity", "remove_extra_whitespaces": False}
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(texts),
            model_writer=file,
            model_type="bpe",
            vocab_size=400,
            minloglevel=2,
            **as_llama,
        )
        (folder / "tokenizer.model").write_bytes(file.getvalue())
        transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
        return
    train_bpe(texts, 400, folder)
    backend = Tokenizer(folder).backend
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "digits")
    if kind == "qwen":
        qwen = transformers.Qwen2Tokenizer().backend_tokenizer
        backend.normalizer, backend.pre_tokenizer = qwen.normalizer, qwen.pre_tokenizer
    elif kind == "digits":
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(individual_digits=True), to_bytes])
    else:
        backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(kind), "isolated"), to_bytes])
        backend.model.ignore_merges = True
    backend.save(str(folder / "tokenizer.json"))


def save_family(folder, family):
    """Its weights are large and random, so that its text depends on every part, and it writes only letters."""
    model_type, kind, changes = FAMILIES[family]
    folder.mkdir(exist_ok=True)
    save_family_tokenizer(folder, kind)
    tokenizer = Tokenizer(folder)
    sizes = _SMALL | changes | {"vocab_size": 416, "eos_token_id": tokenizer.stop}
    model = AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **sizes))
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.2)
    for token in range(416):
        if not re.fullmatch("[Ġ▁]?[a-z]+", tokenizer.backend.id_to_token(token) or ""):
            model.lm_head.weight.data[token] *= 0.1
    model.save_pretrained(folder)
    return Chat(tokenizer, PLAIN)


@torch.no_grad()
def has_no_near_tie(speaker, prompt):
    """llama.cpp keeps its keys and values in fp16, which may turn a choice between two tokens that nearly tie."""
    ids = speaker.prompt_ids(prompt)
    ids += generate(speaker.model, ids, 16)
    best, second = speaker.model.logits(torch.tensor([ids]))[0, -17:].topk(2).values.T
    return (best - second).min() > 0.03


@pytest.mark.parametrize("family", FAMILIES)
def test_llama_cpp_gives_our_ids_and_our_greedy_text(tmp_path, family):
    chat, file = save_family(tmp_path, family), tmp_path / "model.gguf"
    write_gguf(load_model(tmp_path), chat, file, torch.float32, "tiny")
    ours = lehr.load(tmp_path)
    prompt = next(text for text in stories(20, sentences=4) if has_no_near_tie(ours, text))
    # llama.cpp's copy of Tekken's pattern ends a word at a combining mark, such as Hindi's vowels.
    text = AWKWARD.replace("हिन्दी", "") if family == "Mistral NeMo" else AWKWARD
    assert llama_ids(file, text) == ours.prompt_ids(text)
    assert greedy(file, prompt) == ours.generate(prompt, max_tokens=16)


def test_a_tokenizer_that_comes_only_as_a_sentencepiece_file_exports(sandbox):
    folder = with_base(sandbox).set(sft=None, exports={"out": {"from": "base", "formats": ["gguf"]}}).root / "base"
    save_family(folder, "Mistral")
    (folder / "tokenizer.json").unlink()
    sandbox.build("exports/out")
    ours = lehr.load(sandbox.results / "models/base")
    assert llama_ids(sandbox.results / "exports/out/model.gguf", AWKWARD) == ours.prompt_ids(AWKWARD)


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM3-3B"])
def test_llama_cpp_gives_the_ids_of_a_published_tokenizer(tmp_path, name):
    published = AutoTokenizer.from_pretrained(name)
    published.save_pretrained(tmp_path)
    config = transformers.LlamaConfig(**_SMALL | {"vocab_size": len(published), "tie_word_embeddings": True})
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    write_gguf(load_model(tmp_path), Chat(Tokenizer(tmp_path), PLAIN), tmp_path / "model.gguf", torch.float16, "tiny")
    assert llama_ids(tmp_path / "model.gguf", AWKWARD) == published.encode(AWKWARD)


@pytest.mark.parametrize(("kind", "bits", "error"), [("q8_0", 8.5, 0.01), ("q5_1", 6, 0.06), ("q4_0", 4.5, 0.12)])
def test_quantised_matrices_take_their_bits_and_read_back_near_the_weights(tmp_path, kind, bits, error):
    chat, file = save_family(tmp_path, "Llama 2"), tmp_path / "model.gguf"
    model = load_model(tmp_path)
    original = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert write_gguf(model, chat, file, torch.float32, "tiny", kind) == []
    sizes = {each.name: 8 * each.n_bytes / each.n_elements for each in gguf.GGUFReader(file).tensors}
    assert (sizes["blk.0.attn_q.weight"], sizes["output.weight"], sizes["output_norm.weight"]) == (bits, 8.5, 32)
    read_weights(model, file)
    errors = [(tensor - original[name]).norm() / tensor.norm() for name, tensor in model.state_dict().items()]
    assert error / 3 < max(errors) < error
    assert greedy(file, "The fox")


def test_the_report_gives_the_size_and_the_cost_and_other_formats_stay_exact(sandbox):
    tuned = {"from": "small", "pairs": "data/pairs.jsonl", "limit": 16}
    exports = {kind: {"from": "tuned", "formats": ["gguf", "hf"], "quantize": kind} for kind in ("Q8_0", "q4_0")}
    sandbox.set(runs={"small": {"model": {"feed_forward": 48}}}, sft={"tuned": tuned}, exports=exports).build()
    summary = sandbox.read("summary.json")
    eight, four = (summary["exports"][kind]["gguf"] for kind in exports)
    assert four["bytes"] == (sandbox.results / "exports/q4_0/model.gguf").stat().st_size < eight["bytes"]
    assert four["unquantised"] == 1  # The feed-forward's output, whose rows have 48 weights.
    assert four["cost"]["text"] == "notes" and four["cost"]["low"] < four["cost"]["value"] < four["cost"]["high"]
    assert four["cost"]["before"] == pytest.approx(summary["models"]["tuned"]["bpb"], rel=1e-4)
    as_stored = lehr.load(sandbox.results / "models/tuned")
    read_weights(as_stored.model, sandbox.results / "exports/q4_0/model.gguf")
    held_out = list(documents(sandbox.results / "sources/notes", "validation"))
    assert four["cost"]["after"] == pytest.approx(lehr.score(as_stored, held_out)["bpb"], rel=1e-6)
    assert four["cost"]["after"] != four["cost"]["before"]
    assert "exports/q4_0: model.gguf takes" in sandbox.facts(".")["message"]
    assert len({(sandbox.results / f"exports/{kind}/hf/model.safetensors").read_bytes() for kind in exports}) == 1


def test_a_project_without_text_measures_the_cost_on_speeches(sandbox):
    export = {"from": "base", "formats": ["gguf"], "quantize": "q4_0", "scored_bytes": 2000}
    with_base(sandbox, "llama").set(sft=None, exports={"out": export}).build("exports/out")
    cost = sandbox.facts("exports/out")["gguf"]["cost"]
    assert "State of the Union" in cost["text"] and 1990 < cost["bytes"] <= 2000 and cost["value"] != 0


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        ("gpt2", {}, "it is a gpt2 model"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act is gelu"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "rotary positions"),
        ("llama", None, "cut text differently"),
    ],
)
def test_the_plan_refuses_any_other_model_with_the_way_out(sandbox, kind, changes, cause):
    folder = with_base(sandbox, kind).set(exports={"out": {"from": "tuned", "formats": ["gguf"]}}).root / "base"
    if changes is None:
        backend = save_tokenizer(folder).backend
        backend.pre_tokenizer = pre_tokenizers.Whitespace()
        backend.save(str(folder / "tokenizer.json"))
    else:
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
    with pytest.raises(LehrError, match=rf"exports.out.formats: tuned cannot .*{cause}.*convert_hf_to_gguf"):
        sandbox.statuses()


@pytest.mark.parametrize("tied", [False, True])
def test_a_ternary_fine_tune_exports_as_the_plain_transformer_that_it_equals(sandbox, tied):
    from peft import PeftModel

    sandbox.set(
        runs={"small": {"model": {"weights": "ternary", "tied_embeddings": tied}}},
        sft={"tuned": {"from": "small", "pairs": "data/pairs.jsonl", "limit": 32, "replies": 0}},
        report={"sample_tokens": 1},
        exports={"base": {"from": "small"}, "out": {"from": "tuned", "formats": ["hf", "gguf", "adapter"]}},
    ).build("exports/base", "exports/out")
    ours, exports = lehr.load(sandbox.results / "models/tuned"), sandbox.results / "exports"
    ids = torch.tensor([ours.prompt_ids("The fox greets the otter")])
    adapted = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(exports / "base/hf"), exports / "out/adapter"
    )
    for theirs in (AutoModelForCausalLM.from_pretrained(exports / "out/hf"), adapted):
        torch.testing.assert_close(theirs(ids).logits, ours.model.logits(ids), atol=1e-4, rtol=0)
    assert greedy(exports / "out/model.gguf", "The fox") == ours.generate("The fox", max_tokens=16)
