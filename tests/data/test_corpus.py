import hashlib
import json
import random

import pytest
from data_helpers import Corpus, write
from helpers import shared_data, stories, write_jsonl

from lehr.data.corpus import ingest, split
from lehr.data.corpus.documents import share_for_size
from lehr.data.io.files import File, list_files
from lehr.data.pieces import unused_pieces
from lehr.disk import file_digest, files_under, remove
from lehr.errors import LehrError
from lehr.params.data import Source

TEXTS = stories(300)


def put(root, name, texts):
    write_jsonl(root / name, [{"text": text} for text in texts])


def content(folder):
    return {name: file_digest(folder / name) for name in files_under(folder)}


def test_the_split_goes_by_sha256_and_counts_everything(tmp_path, monkeypatch):
    monkeypatch.setattr(split, "AT_ONCE", 100)
    put(tmp_path, "in/a.jsonl", [*TEXTS, "", None, " \n", *TEXTS])
    write(tmp_path / "in/.DS_Store", b"\0")
    write(tmp_path / "in/b.bin", b"\0\1\2")
    corpus = Corpus(tmp_path, validation=0.25)
    assert corpus.validation == [text for text in TEXTS if hashlib.sha256(text.encode()).digest()[0] < 64]
    assert corpus.train == [text for text in TEXTS if text not in corpus.validation]
    assert corpus.facts["dropped"] == {"duplicate": 300, "empty": 3, "hidden file": 1, "binary file": 1}
    assert (corpus.facts["documents"], corpus.facts["bytes"]) == (300, len("".join(TEXTS)))
    assert corpus.facts["validation"] == {"documents": len(corpus.validation), "bytes": len("".join(corpus.validation))}


def test_adding_documents_moves_none(tmp_path):
    put(tmp_path, "in/m.jsonl", TEXTS[:200])
    before = Corpus(tmp_path, validation=0.1)
    put(tmp_path, "in/a.jsonl", TEXTS[150:])
    after = Corpus(tmp_path, validation=0.1)
    assert set(before.train) < set(after.train)
    assert set(before.validation) < set(after.validation)


def test_a_group_stays_on_one_side(tmp_path):
    write_jsonl(
        tmp_path / "in/a.jsonl", [{"text": f"{n % 30}:{t}", "meta": {"book": n % 30}} for n, t in enumerate(TEXTS)]
    )
    corpus = Corpus(tmp_path, validation=0.3, group_by="meta.book")
    train, held = ({text.split(":")[0] for text in side} for side in (corpus.train, corpus.validation))
    assert held and not train & held
    assert len(corpus.validation) == 10 * len(held)


def test_own_validation_files_are_kept_out_of_training(tmp_path):
    put(tmp_path, "in/a.jsonl", TEXTS[:50])
    put(tmp_path, "valid.jsonl", TEXTS[45:60])
    corpus = Corpus(tmp_path, validation="valid.jsonl")
    assert (corpus.train, corpus.validation) == (TEXTS[:45], TEXTS[45:60])


def test_a_size_becomes_the_share_that_holds_it(tmp_path):
    put(tmp_path, "in/a.jsonl", stories(3000))
    source, files = Source(path="in"), list_files("in", tmp_path)
    exact, estimated = share_for_size(source, files, 60_000), share_for_size(source, files, 60_000, 300_000)
    assert 60_000 <= Corpus(tmp_path, validation=exact).facts["validation"]["bytes"] < 60_300
    assert Corpus(tmp_path, validation=estimated).facts["validation"]["bytes"] == pytest.approx(60_000, rel=0.3)
    with pytest.raises(LehrError, match="more than half"):
        share_for_size(source, files, 600_000)


def test_one_file_holds_out_its_end_as_nanogpt_does(tmp_path):
    text = "é\n\n".join(stories(6000))
    write(tmp_path / "in/input.txt", text.replace("\n", "\r\n"))
    corpus = Corpus(tmp_path, validation=0.1)
    assert "".join(corpus.train) == text[: int(len(text) * 0.9)]
    assert "".join(corpus.validation) == text[int(len(text) * 0.9) :]
    assert all(passage.endswith("\n\n") for passage in corpus.train[:-1])


def test_tiny_shakespeare_splits_at_the_published_place(tmp_path):
    corpus = Corpus(tmp_path, str(shared_data("tinyshakespeare")), validation=0.1)
    assert (corpus.facts["train"]["bytes"], corpus.facts["validation"]["bytes"]) == (1_003_854, 111_540)


def test_the_end_of_a_file_of_records_is_whole_records(tmp_path):
    texts = [f"{number:03d}" for number in range(100)]
    put(tmp_path, "in/a.jsonl", texts)
    assert Corpus(tmp_path, validation=0.1, split="end").validation == texts[90:]


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl"])
def test_one_endless_line_loses_no_byte(tmp_path, name):
    text = "ab" * 2_500_000
    write(tmp_path / "in" / name, text if name == "a.txt" else json.dumps({"text": text}))
    corpus = Corpus(tmp_path, validation=0.02 if name == "a.txt" else 0)
    assert "".join(corpus.train + corpus.validation) == text
    assert max(map(len, corpus.train)) <= 1 << 16


def test_without_adjustment_the_nearest_document_stands_in(tmp_path):
    for number in range(3):
        write(tmp_path / f"in/{number}.txt", TEXTS[number])
    corpus = Corpus(tmp_path, validation=0.001, adjust_split=False)
    assert corpus.validation == [min(TEXTS[:3], key=lambda text: hashlib.sha256(text.encode()).digest())]
    assert len(corpus.train) == 2


@pytest.mark.parametrize(
    ("texts", "settings", "message"),
    [
        (["same", "same"], {"validation": 0.001}, "only one document"),
        (["a", "b"], {"validation": 0.999}, "none is left to train on"),
        (["", " "], {}, "hold no text. Left out: empty: 2"),
        (["a"], {"field": "body"}, "line 1 has no field 'body'. Its fields are: 'text'"),
    ],
)
def test_what_is_lacking_is_said(tmp_path, texts, settings, message):
    put(tmp_path, "in/a.jsonl", texts)
    with pytest.raises(LehrError, match=message):
        Corpus(tmp_path, **settings)


def test_bad_rows_and_files_can_be_skipped(tmp_path):
    write(tmp_path / "in/a.jsonl", '{"text": "a"}\n{"body": "b"}\n{"text": 3}\n7\n')
    write(tmp_path / "in/b.txt", b"caf\xe9")
    corpus = Corpus(tmp_path, validation=0, bad_rows="skip")
    assert corpus.train == ["a"]
    assert corpus.facts["dropped"] == {"missing field": 1, "not text": 1, "not a record": 1, "undecodable file": 1}


def test_a_tree_of_source_code_is_all_text(tmp_path):
    files = {"a.py": "import os\n\nprint(os.name)\n", "package.json": '{"name": "x"}', "src/b.js": "let b = 1;\n"}
    for name, text in files.items():
        write(tmp_path / "in" / name, text)
    assert Corpus(tmp_path, validation=0).train == list(files.values())


def test_near_duplicates_go_and_distinct_documents_stay(tmp_path):
    pytest.importorskip("datasketch")
    draw = random.Random(0)
    originals = [[f"w{draw.randrange(9999)}" for _ in range(400)] for _ in range(60)]
    edited = [[*words[:200], "CHANGED", *words[201:]] for words in originals[:30]]
    halves = [words[:200] + other[200:] for words, other in zip(originals[30:45], originals[45:], strict=True)]
    put(tmp_path, "in/a.jsonl", [*map(" ".join, originals + edited + halves), "short", "brief"])
    corpus = Corpus(tmp_path, validation=0, near_duplicates=0.8)
    assert corpus.facts["dropped"] == {"near duplicate": 30}
    assert corpus.train == [*map(" ".join, originals + halves), "short", "brief"]


@pytest.fixture
def four_files(tmp_path, monkeypatch):
    monkeypatch.setattr(ingest, "BUNDLE_BYTES", 1000)
    for number in range(4):
        put(tmp_path, f"in/{number}.jsonl", TEXTS[75 * number : 75 * (number + 1)])


def test_a_copy_of_a_whole_file_is_counted(tmp_path, four_files):
    put(tmp_path, "in/copy.jsonl", TEXTS[:75])
    assert Corpus(tmp_path).facts["dropped"] == {"duplicate": 75}


def test_max_bytes_takes_the_start_and_opens_no_more(tmp_path, four_files):
    write(tmp_path / "in/2.jsonl", "broken\n" * 1000)
    corpus = Corpus(tmp_path, validation=0, max_bytes=len("".join(TEXTS[:100])) + 10)
    assert corpus.train == TEXTS[:100]


def test_any_core_count_gives_the_same_bytes(tmp_path, monkeypatch, four_files):
    monkeypatch.setattr(ingest, "POOL_BYTES", 0)
    built = []
    for cores in ("1", "2"):
        monkeypatch.setenv("LEHR_CORES", cores)
        built.append(content(Corpus(tmp_path, pieces=f"pieces-{cores}", validation=0.1).folder))
    assert built[0] == built[1]
    assert len(built[0]) == 4 * 2 + 4


def test_a_failed_read_goes_on_from_the_file_that_failed(tmp_path, monkeypatch, four_files):
    good = (tmp_path / "in/3.jsonl").read_bytes()
    write(tmp_path / "in/3.jsonl", good + b"{")
    with pytest.raises(LehrError, match=r"3.jsonl, line 76"):
        Corpus(tmp_path)
    write(tmp_path / "in/3.jsonl", good)
    opened, real = [], File.open
    monkeypatch.setattr(File, "open", lambda file, **options: opened.append(file.name) or real(file, **options))
    corpus = Corpus(tmp_path, validation=0)
    assert (opened, corpus.train) == (["3.jsonl"], TEXTS)

    with (corpus.folder / "00001.parquet").open("r+b") as linked:
        linked.write(b"damage")
    assert Corpus(tmp_path, validation=0).train == TEXTS
    assert opened == ["3.jsonl", "1.jsonl"]

    def unused_parts():
        return [piece for piece in unused_pieces(tmp_path / "pieces", 0) if any(piece.glob("*.parquet"))]

    assert unused_parts() == []
    for folder in tmp_path.glob("out-*"):
        remove(folder)
    assert (len(unused_parts()), unused_pieces(tmp_path / "pieces")) == (4, [])


def test_a_new_small_file_changes_one_bundle():
    files = [File(f"{number:06d}.txt", str(number), 3000) for number in range(20_000)]
    ids = {file.location: "" for file in files}
    before, after = ingest.bundles(files[:7000] + files[7001:], ids), ingest.bundles(files, ids)
    assert 5 < len(after) < 30
    assert sum(bundle not in before for bundle in after) == 1
