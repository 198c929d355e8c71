"""lehr's own models as GGUF files, as llama.cpp reads them."""

import shutil

import gguf
import pytest
import torch
from helpers import stories
from ollama_helpers import greedy, llama, llama_ids
from tokenizers import pre_tokenizers
from tuning_helpers import save_tokenizer, tiny_native

import lehr
from lehr.data.sft.chat import Chat
from lehr.data.sft.chat_templates import PLAIN
from lehr.data.tokens.tokenizer import Tokenizer, save_bytes_tokenizer, train_bpe
from lehr.errors import LehrError
from lehr.export.gguf_file import write_gguf

AWKWARD = "  It's THEY'LL 12345 café cafe\u0301\t\r\n\n हिन्दी مُحَمَّد 你好 🦊 ...!\n <|im_end|>  end"


@pytest.mark.parametrize("kind", ["bpe", "bytes", pytest.param("openai-community/gpt2", marks=pytest.mark.hub)])
def test_llama_cpp_gives_our_ids(tmp_path, kind):
    if kind == "bpe":
        train_bpe([*stories(20), *[AWKWARD] * 20], 400, tmp_path)
    elif kind == "bytes":
        save_bytes_tokenizer(tmp_path)
    else:
        from huggingface_hub import hf_hub_download

        shutil.copy(hf_hub_download(kind, "tokenizer.json"), tmp_path)
    tokenizer, file = Tokenizer(tmp_path), tmp_path / "model.gguf"
    write_gguf(tiny_native(tokenizer.size), Chat(tokenizer, PLAIN), file, torch.float32, "tiny")
    assert llama_ids(file, AWKWARD) == tokenizer.encode(AWKWARD)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [({"tied_embeddings": True}, "fp32"), ({"qk_norm": False, "rope_base": 500.0}, "fp32"), ({}, "fp16")],
    ids=str,
)
def test_llama_cpp_writes_our_greedy_text(sandbox, shape, dtype):
    model = {"layers": 2, "heads": 4, "kv_heads": 2} | shape
    sandbox.set(defaults={"model": model}, exports={"out": {"from": "small", "formats": ["gguf"], "dtype": dtype}})
    sandbox.build("exports/out")
    ours = lehr.load(sandbox.results / "models/small").generate("The fox greets the", max_tokens=16)
    assert len(ours) > 16
    assert greedy(sandbox.results / "exports/out/model.gguf", "The fox greets the") == ours


@pytest.mark.parametrize("qk_norm", [False, True])
def test_positions_are_right_on_weights_that_depend_on_them(tmp_path, qk_norm):
    """A briefly trained model writes much the same whatever its RoPE, so this one has large random weights."""
    tokenizer, model = save_tokenizer(tmp_path), tiny_native(qk_norm=qk_norm, kv_heads=2, rope_base=50.0)
    model.head.weight.data[:259] = 0  # Whole words only.
    model.save(tmp_path)
    write_gguf(model, Chat(tokenizer, PLAIN), tmp_path / "model.gguf", torch.float32, "tiny")
    prompt = stories(1)[0]
    assert greedy(tmp_path / "model.gguf", prompt) == lehr.load(tmp_path).generate(prompt, max_tokens=16)


def test_own_text_ends_as_a_model_that_chats_in_llama_cpp(sandbox):
    tuned = {"from": "small", "pairs": "data/pairs.jsonl", "system": 'A "fox"\n', "epochs": 4}
    sandbox.set(defaults={"model": {"context": 64}}, sft={"tuned": tuned})
    sandbox.set(exports={"out": {"from": "tuned", "formats": ["gguf"]}}).build("exports/out")
    ours = lehr.load(sandbox.results / "models/tuned").chat("The fox greets the")
    file = sandbox.results / "exports/out/model.gguf"
    options = "--temp", "0", "--threads", "1", "--single-turn", "--simple-io", "--no-warmup", "--n-predict", "30"
    assert f"{ours.strip()}\n" in llama("llama-cli", file, "--prompt", "The fox greets the", *options)
    assert ours.endswith(".")


def test_bf16_is_stored_as_bf16(tmp_path):
    model = tiny_native()
    write_gguf(model, Chat(save_tokenizer(tmp_path), PLAIN), tmp_path / "model.gguf", torch.bfloat16, "tiny")
    head = next(each for each in gguf.GGUFReader(tmp_path / "model.gguf").tensors if each.name == "output.weight")
    assert torch.equal(torch.tensor(gguf.dequantize(head.data, head.tensor_type)), model.head.weight.bfloat16().float())


def test_a_tokenizer_that_llama_cpp_would_not_match_is_refused(tmp_path):
    tokenizer = save_tokenizer(tmp_path)
    tokenizer.backend.pre_tokenizer = pre_tokenizers.Whitespace()
    with pytest.raises(LehrError, match="cut text differently"):
        write_gguf(tiny_native(), Chat(tokenizer, PLAIN), tmp_path / "model.gguf", torch.float32, "tiny")
