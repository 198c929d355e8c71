import json
import random
from collections import Counter

import numpy as np
import pytest
import tokenizers
from data_helpers import Corpus, write
from helpers import shared_data, stories, write_jsonl
from hypothesis import example, given, settings
from hypothesis import strategies as st

from lehr.data.corpus.parts import parts
from lehr.data.pieces import Pieces
from lehr.data.tokens import tokenise
from lehr.data.tokens.shards import open_shards
from lehr.data.tokens.tokenise import BulkEncoder, write_shards
from lehr.data.tokens.tokenizer import Tokenizer, byte_letters, byte_level, save_bytes_tokenizer, train_bpe
from lehr.errors import LehrError
from lehr.pipeline.stages.tokenizer import sample

BITS = ["'s", "'S", "'ſ", "'LL", " ", "  ", "\n", "\r\n", "\t", "\xa0", "\x85", "\x1c", "\0", "7", "٣", "a", "aa", "é"]
BITS += ["e\u0301", "हिन्दी", "مَرْحَبًا", "中文", "😀", "!", "?!", "the", " fox", "<|endoftext|>"]
TEXT = st.lists(st.sampled_from(BITS) | st.text(max_size=3), max_size=30).map("".join)


@pytest.fixture(scope="module")
def ascii_only(tmp_path_factory):
    train_bpe(stories(100), 400, folder := tmp_path_factory.mktemp("ascii"))
    return Tokenizer(folder)


@pytest.fixture(scope="module")
def bulk(tmp_path_factory):
    draw = random.Random(0)
    train_bpe(("".join(draw.choices(BITS, k=50)) for _ in range(500)), 1500, folder := tmp_path_factory.mktemp("all"))
    return BulkEncoder(Tokenizer(folder))


@settings(max_examples=200)
@given(TEXT)
@example("😀\0\r\n <|endoftext|>\ufeff")
def test_any_text_round_trips(ascii_only, text):
    ids = ascii_only.encode(text)
    assert ascii_only.decode(ids) == text
    assert ascii_only.boundary not in ids


def ids_by_text(encoder, texts):
    ids, lengths = encoder.encode(texts)
    return [each.tolist() for each in np.split(ids, np.cumsum(lengths)[:-1])]


@settings(max_examples=300)
@given(st.lists(TEXT, min_size=1, max_size=3))
@example(["a" * 30_000])
@example([" \xa0" * 15_000 + "a"])
@example(["a\U000e0fff\U00011f04a", "", "a\uffff b", "a\u3000 b\xa0  c\n d ", " d", ""])
def test_the_fast_path_gives_the_same_ids(bulk, texts):
    assert bulk.fast is not None
    assert ids_by_text(bulk, texts) == bulk.tokenizer.encode_all(texts)


@pytest.mark.slow
def test_both_libraries_class_every_character_alike(tmp_path):
    """With a merge across every border of a character, any difference in splitting shows in the ids."""
    letters, neighbours = byte_letters(), ["a", "!", "Ġ", "1"]
    merges = [(a, b) for next_to in neighbours for each in letters[128:] for a, b in ((next_to, each), (each, next_to))]
    vocabulary = {token: number for number, token in enumerate([*letters, *map("".join, merges)])}
    backend = byte_level(tokenizers.models.BPE(vocabulary, merges))
    backend.add_special_tokens(["<|endoftext|>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    encoder = BulkEncoder(Tokenizer(tmp_path))
    codes = [*range(0xD800), *range(0xE000, 0x34000), *range(0xE0000, 0xE0200)]
    probes = [f"a{c}!{c}1  {c}a" for c in map(chr, codes) if tokenise._kind(c) != tokenise._TOO_NEW]
    assert len(probes) > 50_000
    texts = ["\n".join(probes[start : start + 100]) for start in range(0, len(probes), 100)]
    pairs = zip(texts, ids_by_text(encoder, texts), encoder.tokenizer.encode_all(texts), strict=True)
    assert [text for text, fast, slow in pairs if fast != slow][:5] == []


def test_a_vocabulary_that_tiktoken_would_read_differently_is_left_to_tokenizers(tmp_path):
    merges = [("b", "c"), ("a", "b"), ("ab", "c")]
    vocabulary = {token: number for number, token in enumerate([*byte_letters(), *map("".join, merges)])}
    backend = byte_level(tokenizers.models.BPE(vocabulary, merges))
    backend.add_special_tokens(["<|endoftext|>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert list(BulkEncoder(Tokenizer(tmp_path)).encode(["abc"])[0]) == [vocabulary["a"], vocabulary["bc"]]


def test_combining_marks_stay_with_their_word(ascii_only):
    assert len(ascii_only.backend.pre_tokenizer.pre_tokenize_str("हिन्दी مَرْحَبًا")) == 2


def test_the_bytes_tokenizer_is_the_bytes(tmp_path):
    save_bytes_tokenizer(tmp_path)
    text = "".join(map(chr, range(300)))
    assert list(BulkEncoder(Tokenizer(tmp_path)).encode([text])[0]) == list(text.encode())


def test_the_sample_is_capped_weighted_and_spread(tmp_path):
    folders = {}
    for name, count in (("a", 3000), ("b", 200)):
        write_jsonl(tmp_path / f"{name}.jsonl", [{"text": f"{name}{n:04d}".ljust(100, ".")} for n in range(count)])
        folders[name] = Corpus(tmp_path, f"{name}.jsonl", validation=0).folder
    by_size, weighted = list(sample(folders, None, 32_000)), list(sample(folders, {"a": 1, "b": 3}, 40_000))
    assert Counter(text[0] for text in by_size) == {"a": 300, "b": 20}
    assert Counter(text[0] for text in weighted) == {"a": 100, "b": 300}
    assert Counter(text[:2] for text in by_size if text[0] == "a") == {"a0": 100, "a1": 100, "a2": 100}


def test_shards_hold_every_document_and_wide_ids(tmp_path, monkeypatch):
    words = {f"w{number}": number for number in range(70_000)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words | {"</s>": 70_000}, "w0"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    backend.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr("lehr.data.corpus.parts.PART_BYTES", 100)
    write_jsonl(tmp_path / "in/a.jsonl", [{"text": f"w{n} w{65_530 + n}"} for n in range(20)])
    corpus = Corpus(tmp_path, validation=0)
    facts = write_shards(parts(corpus.folder), Tokenizer(tmp_path), Pieces(tmp_path / "pieces"), tmp_path / "out", "")
    assert facts == {"tokens": 60, "dtype": "uint32", "bytes": corpus.facts["bytes"]}
    shards = open_shards(tmp_path / "out")
    assert len(shards) == 2
    assert [int(i) for s in shards for i in s.read(0, len(s))] == [
        i for n in range(20) for i in (70_000, n, 65_530 + n)
    ]
    assert np.load(tmp_path / "out/00000.starts.npy").tolist() == list(range(0, len(shards[0]), 3))

    holed = open_shards(tmp_path / "out", {"0": [0, 2, 3, 10]})[0]
    expected = [i for n in (1, *range(4, 10)) for i in (70_000, n, 65_530 + n)]
    assert len(holed) == len(expected)
    assert all(holed.read(start, start + 5).tolist() == expected[start : start + 5] for start in range(len(holed)))


def test_a_small_corpus_reports_its_real_vocabulary(sandbox):
    sandbox.set(tokenizers={"bpe": {"vocab_size": 5000, "special_tokens": ["<|tool|>"]}}).build("tokenizers/bpe")
    facts, loaded = sandbox.facts("tokenizers/bpe"), Tokenizer(sandbox.results / "tokenizers/bpe")
    assert facts["vocab_size"] == loaded.backend.get_vocab_size() < 500
    assert f"{facts['vocab_size']} entries, not 5,000" in facts["message"]
    assert loaded.backend.token_to_id("<|tool|>") == 3
    with pytest.raises(LehrError, match="'fox' is also a word"):
        train_bpe(["fox fox\nfox"], 300, sandbox.root, ["<|endoftext|>", "fox"])


def test_the_audit_of_the_bytes_tokenizer_is_arithmetic(sandbox):
    write(sandbox.root / "en.txt", "one two\r\nsix\r\n")
    write(sandbox.root / "zh.txt", "一二三四\n六\n\n")
    write_jsonl(sandbox.root / "valid.jsonl", [{"text": "ab ab abc"}])
    tokenizer = {"kind": "bytes", "parallel": {"en": "en.txt", "zh": "zh.txt"}}
    sandbox.set(tokenizers={"raw": tokenizer}, sources={"notes": {"validation": "valid.jsonl"}})
    sandbox.build("audits/tokenizers/raw")
    assert sandbox.facts("audits/tokenizers/raw") == {
        "vocab_size": 259,
        "sources": {"notes": {"bytes_per_token": 1, "tokens_per_word": 3, "vocabulary_used": 4 / 259, "bytes": 9}},
        "parity": {"en": 1, "zh": 1.5},
    }
    write(sandbox.root / "zh.txt", "一\n")
    with pytest.raises(LehrError, match="en has 2, zh has 1"):
        sandbox.build("audits/tokenizers/raw")


@pytest.mark.parametrize("origin", ["tok", "tok/tokenizer.json", "alone.json"])
def test_a_local_tokenizer_is_copied_and_pinned(sandbox, ascii_only, origin):
    saved = (ascii_only.folder / "tokenizer.json").read_bytes()
    files = [write(sandbox.root / name, saved) for name in ("tok/tokenizer.json", "alone.json")]
    sandbox.set(tokenizers={"mine": {"from": origin}}).build("tokenizers/mine")
    assert (sandbox.results / "tokenizers/mine/tokenizer.json").read_bytes() == saved
    assert all(file.stat().st_nlink == 1 for file in files)
    lock = json.loads((sandbox.root / "sources.lock").read_text())
    assert lock["paths"][f"tokenizer {origin}"]["vocab_size"] == ascii_only.size
    for file in files:
        file.unlink()
    assert sandbox.statuses()["tokenizers/mine"].state == "cached"


def test_a_tokenizer_that_fails_to_load_is_no_guessed_size(sandbox):
    write(sandbox.root / "tok/tokenizer.json", "{}")
    with pytest.raises(LehrError, match=r"tokenizers.mine.from: .*tok/tokenizer.json does not load"):
        sandbox.set(tokenizers={"mine": {"from": "tok"}}).statuses()


@pytest.mark.hub
def test_gpt2_from_the_hub_is_audited_and_shards_through_tiktoken(sandbox):
    parallel = {"en": "newstest2019-src.eng.txt", "hi": "newstest2019-ref.hin.txt"}
    gpt2 = {
        "from": "openai-community/gpt2",
        "parallel": {k: str(shared_data(f"ntrex/{v}")) for k, v in parallel.items()},
    }
    sandbox.set(tokenizers={"gpt2": gpt2}).build("audits/tokenizers/gpt2")
    loaded = Tokenizer(sandbox.results / "tokenizers/gpt2")
    assert (loaded.size, loaded.boundary, loaded.encode("Hello world")) == (50257, 50256, [15496, 995])
    assert 7 < sandbox.facts("audits/tokenizers/gpt2")["parity"]["hi"] < 9

    encoder, pick = BulkEncoder(loaded), random.Random(0)
    odd_bits = [*BITS, *"\u2003\u200b'.,-0"]
    texts = stories(5) + ["".join(pick.choices(odd_bits, k=40)) for _ in range(500)]
    assert encoder.fast is not None
    assert ids_by_text(encoder, texts) == loaded.encode_all(texts)
