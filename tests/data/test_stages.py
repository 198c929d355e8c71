"""What the data stages promise of each other."""

import contextlib
import json
import re
import shutil

import pytest
from data_helpers import prose
from helpers import Sandbox, stories, write_jsonl
from hypothesis import given
from hypothesis import strategies as st

from lehr.data.corpus import ingest
from lehr.data.corpus.leaks import ngrams
from lehr.data.corpus.parts import documents
from lehr.data.pieces import Share
from lehr.data.tokens.shards import open_shards
from lehr.data.tokens.tokenise import BulkEncoder
from lehr.errors import LehrError
from lehr.params.load import check_params
from lehr.pipeline.engines import plan_for_dvc
from lehr.pipeline.runner import run_share

GATE = "gates/models/small"


def put(sandbox, name, texts):
    write_jsonl(sandbox.root / "data" / name, [{"text": text} for text in texts])


@pytest.fixture
def raw(sandbox):
    """The sandbox with a fixed tokenizer, under which shards can be read as text."""
    return sandbox.set(tokenizers=None).set(tokenizers={"raw": {"kind": "bytes"}}, defaults={"tokenizer": "raw"})


def trained_on(sandbox, source):
    record = sandbox.results / GATE / "skipped.json"
    skipped = json.loads(record.read_text())["sources"].get(source) if record.exists() else None
    tokens = [t for s in open_shards(sandbox.results / f"shards/raw/{source}", skipped) for t in s.read(0, len(s))]
    return "".join(map(chr, tokens)).split(chr(256))[1:]


def runs_of(texts, words):
    found = [re.findall(r"[a-zé0-9]+|中", text.lower()) for text in texts]
    return [(n, tuple(each[at : at + words])) for n, each in enumerate(found) for at in range(len(each) - words + 1)]


@given(st.lists(st.text("abAÉé1中 ,’\n", max_size=30), max_size=5), st.integers(1, 4))
def test_ngrams_are_equal_when_their_words_are(texts, words):
    (hashes, owners), naive = ngrams(texts, words), runs_of(texts, words)
    assert owners.tolist() == [owner for owner, _ in naive]
    runs = [run for _, run in naive]
    assert len(set(zip(hashes.tolist(), runs, strict=True))) == len(set(runs)) == len(set(hashes.tolist()))


def test_no_run_trains_on_what_another_source_of_its_mixture_holds_out(raw):
    texts = prose(150, 0)
    put(raw, "notes.jsonl", texts[:100])
    put(raw, "more.jsonl", texts[50:])
    raw.set(sources={"more": {"path": "data/more.jsonl", "validation": 0.5}}, defaults={"mixture": {"more": 1}})
    raw.build("models/small")
    held = set(documents(raw.results / "sources/more", "validation"))
    own = list(documents(raw.results / "sources/notes", "train"))
    assert trained_on(raw, "notes") == [text for text in own if text not in held] != own
    assert raw.facts(GATE)["dropped"] == {"notes": {"held out by another source": len(held & set(own))}}
    windows = sum(len(text) + 1 for text in trained_on(raw, "notes")) / 32
    last = raw.rows("small")[-1]
    assert last["epochs"]["notes"] == pytest.approx(160 * last["mixture"]["notes"] / windows, rel=0.01)


def test_overlap_can_be_dropped_and_only_a_drop_retrains(raw):
    texts, fresh = prose(100, 0), prose(3, 1)
    put(raw, "notes.jsonl", texts)
    raw.build("models/small")
    train = trained_on(raw, "notes")
    rows = [
        {"text": fresh[0], "hints": [{"quote": train[7].upper().replace(" ", ", ")}]},
        {"text": " ".join(fresh[1:])},
    ]
    write_jsonl(raw.root / "data/test.jsonl", rows)
    put(raw, "more.jsonl", train[:50])
    raw.set(evals={"quiz": {"path": "data/test.jsonl"}}, sources={"more": {"path": "data/more.jsonl"}})
    assert raw.build("models/small") == {GATE}

    assert raw.set(sources={"notes": {"overlap": "drop"}}).build("models/small") == {GATE, "models/small"}
    assert trained_on(raw, "notes") == train[:7] + train[8:]
    assert raw.facts(GATE)["dropped"] == {"notes": {"overlaps held-out text": 1}}


@pytest.fixture
def encoded(raw, monkeypatch):
    """Every text that gets tokenised, in a project of four files."""
    seen, real = [], BulkEncoder.encode
    monkeypatch.setattr(ingest, "BUNDLE_BYTES", 1000)
    monkeypatch.setattr(BulkEncoder, "encode", lambda self, texts: seen.extend(texts) or real(self, texts))
    for number in range(4):
        put(raw, f"many/{number + 1}.jsonl", prose(30, number))
    raw.set(sources={"notes": {"path": "data/many", "job_bytes": 15_000}})
    return seen


def test_adding_a_file_tokenises_only_that_file(raw, encoded):
    raw.build("shards/raw/notes")
    encoded.clear()
    put(raw, "many/0.jsonl", prose(30, 9))
    raw.build("shards/raw/notes")
    assert encoded and set(encoded) <= set(prose(30, 9))
    assert trained_on(raw, "notes") == list(documents(raw.results / "sources/notes", "train"))


def test_shard_jobs_share_out_the_work(raw, encoded):
    raw.build("sources/notes", "tokenizers/raw")
    with contextlib.chdir(raw.root):
        plan_for_dvc(raw.project)
    counts = []
    for job in (0, 1):
        run_share(raw.project, "shards/raw/notes", Share("tokenise", job, 2))
        counts.append(len(encoded))
    raw.build("shards/raw/notes")
    assert 0 < counts[0] < counts[1] == len(encoded) == raw.facts("sources/notes")["train"]["documents"]


@pytest.mark.slow
def test_snakemake_shards_a_large_source_in_several_jobs(raw):
    raw.set(sources={"notes": {"job_bytes": 30_000}})
    target = "results/shards/raw/notes/manifest.json"
    assert re.search(r"shard_job +6", raw.snakemake(target))
    assert trained_on(raw, "notes") == list(documents(raw.results / "sources/notes", "train"))
    assert "Nothing to be done" in raw.snakemake(target)


def test_a_size_is_locked_so_that_new_documents_move_none(raw):
    raw.set(sources={"notes": {"validation": "4kB"}}).build("sources/notes")
    before = set(documents(raw.results / "sources/notes", "validation"))
    assert 4000 <= raw.facts("sources/notes")["validation"]["bytes"] < 4300
    put(raw, "notes.jsonl", stories(600))
    raw.build("sources/notes")
    assert set(documents(raw.results / "sources/notes", "validation")) & set(stories(200)) == before
    assert raw.facts("sources/notes")["validation"]["bytes"] > 6000


def test_results_stand_without_the_raw_files(raw):
    raw.set(sources={"notes": {"validation": "4kB"}}).build(GATE)
    shutil.rmtree(raw.root / "data")
    shutil.rmtree(raw.root / ".work")
    raw = Sandbox(raw.root, raw.params, fill=False)  # This spares hashing lehr's code again.
    assert raw.statuses()[GATE].state == "cached"
    with pytest.raises(LehrError, match="needs these files"):
        raw.set(sources={"notes": {"field": "body"}}).statuses()


def test_validation_files_inside_the_folder_are_not_trained_on(raw):
    put(raw, "all/train.jsonl", prose(20, 0))
    put(raw, "all/valid.jsonl", prose(5, 1))
    put(raw, "all/old/draft.jsonl", prose(5, 2))
    source = {"path": "data/all", "validation": "data/all/valid.jsonl", "exclude": ["old"]}
    raw.set(sources={"notes": source}).build("sources/notes")
    facts = raw.facts("sources/notes")
    assert (facts["train"]["documents"], facts["documents"], facts["dropped"]) == (20, 25, {"excluded file": 1})


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"validation": 5}, "validation: 5 is not a share"),
        ({"encoding": "rot13"}, "encoding: 'rot13' is not a text encoding"),
        ({"kind": "tokens"}, "tokenizer: is required"),
        ({"dtype": "uint16"}, "dtype: does not apply"),
        ({"validation": "v.txt", "group_by": "book"}, "group_by: does not apply"),
    ],
)
def test_settings_that_cannot_work_are_refused(source, message):
    with pytest.raises(LehrError, match=f"sources.a.{message}"):
        check_params({"sources": {"a": {"path": "a", **source}}})


def test_the_plan_knows_the_size_of_the_text_and_fits_the_vocabulary_to_it(sandbox):
    texts = prose(90, 0)
    write_jsonl(sandbox.root / "data/notes.jsonl", [{"text": text, "html": "x" * 5000} for text in texts * 2])
    sandbox.set(tokenizers={"bpe": {"vocab_size": None}}).build("tokenizers/bpe")
    shutil.rmtree(sandbox.root / "data")
    statuses = sandbox.statuses()
    assert statuses["sources/notes"].spec.estimate["text_bytes"] == len("".join(texts))
    assert statuses["tokenizers/bpe"].spec.settings["vocab_size"] == 640
    assert statuses["tokenizers/bpe"].state == "cached"
