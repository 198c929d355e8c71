"""The default split: of about the size asked for, in many units, named, and without copies in the training set."""

import json
import random

import pytest
from data_helpers import Corpus, edited, prose, write
from helpers import write_jsonl

from lehr.data.corpus import split


def put(root, texts):
    for number, text in enumerate(texts):
        write(root / f"in/{number:03d}.txt", text)


def size(texts):
    return sum(len(text.encode()) for text in texts)


def leaked(corpus):
    """The share of the held-out runs of five words that the training text has."""

    def runs(texts):
        return {tuple(words[at : at + 5]) for words in map(str.split, texts) for at in range(len(words) - 4)}

    return len(runs(corpus.validation) & runs(corpus.train)) / len(runs(corpus.validation))


def listing(corpus):
    return [json.loads(line) for line in (corpus.folder / "held-out/files.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("count", "share"), [(139, 0.06), (21, 0.15), (2, 0.1)])
def test_about_the_share_is_held_out_in_many_units_and_no_word_is_lost(tmp_path, count, share, seed):
    draw = random.Random(seed)
    texts = [prose(1, (seed, number), draw.randrange(20_000, 60_000) // count)[0] for number in range(count)]
    put(tmp_path, texts)
    corpus = Corpus(tmp_path, validation=share)
    assert 0.75 * share <= size(corpus.validation) / size(texts) <= share / 0.75
    assert len(corpus.validation) >= 6
    assert sorted(" ".join(corpus.train + corpus.validation).split()) == sorted(" ".join(texts).split())


def test_a_handbook_loses_no_whole_file_and_what_is_held_out_is_named(tmp_path):
    texts = prose(5, 0, 130)
    put(tmp_path, texts)
    corpus = Corpus(tmp_path)
    assert all(size(each for each in corpus.train if each in text) > len(text) / 2 for text in texts)
    named = [(entry["file"], start) for entry in listing(corpus) for start in entry["passages"]]
    assert named == [
        (f"{number:03d}.txt", passage[:60])
        for passage in corpus.validation
        for number, text in enumerate(texts)
        if passage in text
    ]
    assert named and named[0][0] in corpus.facts["message"]
    assert ".txt" not in json.dumps(corpus.facts | {"message": ""})


def test_a_whole_file_that_is_held_out_is_named(tmp_path):
    texts = prose(200, 0)
    put(tmp_path, texts)
    corpus = Corpus(tmp_path, validation=0.1)
    assert [texts[int(entry["file"][:3])] for entry in listing(corpus) if entry["whole"]] == corpus.validation


def test_a_small_file_holds_out_enough_of_its_end(tmp_path):
    (text,) = prose(1, 0, 3500)
    put(tmp_path, [text])
    corpus = Corpus(tmp_path)
    assert "".join(corpus.train + corpus.validation) == text
    assert 1000 <= size(corpus.validation) <= 1333


@pytest.mark.parametrize(
    ("count", "words", "in_memory"), [(200, 100, True), (200, 100, False), (6, 4000, True), (30, 600, True)]
)
@pytest.mark.parametrize("every", [20, 100])
def test_near_copies_of_held_out_text_are_not_trained_on(tmp_path, monkeypatch, count, words, in_memory, every):
    if not in_memory:
        monkeypatch.setattr(split, "IN_MEMORY_BYTES", 0)
    originals = prose(count, 0, words)
    texts = [*originals, *(edited(text, every, copy) for text in originals for copy in range(3))]
    write_jsonl(tmp_path / "in/a.jsonl", [{"text": text} for text in texts])
    assert leaked(Corpus(tmp_path, validation=0.1, adjust_split=False)) > 0.7
    corpus = Corpus(tmp_path, validation=0.05)
    assert leaked(corpus) < 0.05
    assert size(corpus.validation) > 0.0375 * size(texts)
    assert size(corpus.train) > 0.6 * size(texts)


def test_a_passage_with_many_copies_is_held_out_once_and_not_trained_on(tmp_path):
    originals = prose(8, 0, 400)
    put(tmp_path, [f"{text} Edition {copy}." for text in originals for copy in range(10)])
    corpus = Corpus(tmp_path)
    assert len(set(corpus.validation)) == len(corpus.validation)
    assert leaked(corpus) < 0.05


def test_the_end_of_a_file_that_repeats_itself_is_clean(tmp_path):
    put(tmp_path, ["\n".join(prose(100, 0) * 3)])
    assert leaked(Corpus(tmp_path, validation=0.05)) < 0.02


def test_own_validation_text_is_cut_out_of_the_training_file(tmp_path):
    texts = prose(100, 0)
    put(tmp_path, ["\n".join(texts)])
    write(tmp_path / "valid.txt", "\n".join(texts[40:50]))
    corpus = Corpus(tmp_path, validation="valid.txt")
    assert corpus.validation == ["\n".join(texts[40:50])]
    assert leaked(corpus) < 0.02 and size(corpus.train) > 0.85 * size(texts)


def test_a_shared_header_makes_no_document_a_copy(tmp_path):
    (header,) = prose(1, 1, 60)
    texts = [f"{header}\n{text}" for text in prose(200, 0, 20)]
    put(tmp_path, texts)
    corpus = Corpus(tmp_path, validation=0.1)
    assert sorted(corpus.train + corpus.validation) == sorted(texts)


def test_text_that_is_all_copies_is_still_trained_on(tmp_path):
    (text,) = prose(1, 0, 200)
    put(tmp_path, [f"{text}\n" * 200])
    assert size(Corpus(tmp_path).train) > 190 * len(text)


def test_more_documents_move_no_passage(tmp_path):
    texts = prose(5, 0, 8000)
    put(tmp_path, texts[:4])
    before = Corpus(tmp_path, validation=0.15)
    put(tmp_path, texts)
    after = Corpus(tmp_path, validation=0.15)
    assert after.validation[: len(before.validation)] == before.validation
