"""Whatever a model or its ancestors trained on is left out of its scores, and nothing else is."""

import json
import shutil

import numpy as np
import pytest
from data_helpers import edited, prose
from helpers import Sandbox, shared_data, stories, write_jsonl

from lehr.analysis.scores import Scores
from lehr.commands.cleanup import discard
from lehr.data.corpus.leaks import HashSet, Words
from lehr.data.corpus.parts import Part, documents
from lehr.data.records import Record
from lehr.evaluate.items import question_of
from lehr.evaluate.seen import CutText, QuestionProbe, TextProbe
from lehr.params.results import Eval

NOTHING = HashSet([])


def seen_text(texts, training):
    """The share of each text's passages that count as seen."""
    seen = TextProbe(texts, 13).seen(HashSet([Words(training).fingerprints(13)]), NOTHING, [])
    owners = CutText.of(texts).documents
    return (np.bincount(owners, seen) / np.bincount(owners)).tolist()


def seen_questions(rows, text=(), examples=(), **settings):
    entry = Eval(**{"task": "generate", "path": "x", "prompt": "{q}", "answer": "{a}"} | settings)
    questions = [question_of(entry, Record(row, "")) for row in rows]
    in_text, in_examples = (HashSet([Words(texts).fingerprints(13)]) for texts in (text, examples))
    return QuestionProbe(questions, 13).seen(in_text, in_examples, examples).tolist()


def test_a_copy_is_seen_whatever_its_case_and_edits_and_a_stock_phrase_is_not():
    copied, changed, quoting, fresh = prose(4, 0, 400)
    training = [copied.upper().replace(" ", ", "), edited(changed, 30, 0), " ".join(quoting.split()[100:120])]
    shares = seen_text([copied, changed, quoting, fresh], training)
    assert shares == [1, 1, 0, 0]


def test_of_a_document_with_boilerplate_only_the_boilerplate_is_seen():
    header, *bodies = prose(21, 0, 200)
    assert seen_text([f"{header}\n\n{bodies[0]}"], [f"{header}\n\n{body}" for body in bodies[1:]]) == pytest.approx(
        [0.5], abs=0.05
    )


def test_stories_of_one_grammar_are_not_copies():
    assert not any(seen_text([*stories(20, seed=1), *stories(20, seed=2, sentences=1)], stories(200)))


def test_a_short_text_is_seen_as_a_line_but_not_by_chance():
    assert seen_text(["12+7=19", "12*7=84", "to be"], ["3+4=7\n12+7=19\n12-7=84", "Not to be outdone."]) == [1, 0, 0]


@pytest.mark.parametrize("letters", [[chr(code) for code in range(0x4E00, 0x5000)], [*"กขคงจฉชซดตถทนบปผพมยรลวสหิี่้"]])
def test_scripts_without_spaces_are_searched(letters):
    copied, fresh = ("".join(np.random.default_rng(seed).choice(letters, 2000)) for seed in range(2))
    assert seen_text([copied, fresh], [f"{copied[100:1000]}x{copied[1001:]}"]) == pytest.approx([0.95, 0], abs=0.06)


@pytest.mark.parametrize("frame", ["{}", "Q: {}\nA:", "Answer this question. Question: {} Answer:"])
@pytest.mark.parametrize("taught", ["{} Lincoln.", "### Instruction:\n{}\n### Response:\nIt was Lincoln."])
def test_a_question_is_seen_in_any_template_and_its_neighbour_is_not(frame, taught):
    long = (
        "In the long and eventful history of the United States of America who was it that gave the address of {year}?"
    )
    for template in ("Who gave the address of {year}?", long):
        rows = [{"year": year, "q": template.format(year=year), "a": "Lincoln"} for year in (1862, 1863)]
        training = [taught.format(rows[0]["q"])]
        for prompt in (frame.format(template), frame.format("{q}")):
            assert seen_questions(rows, examples=training, prompt=prompt) == [True, False]
            assert seen_questions(rows, text=training, prompt=prompt) == [True, False]


def test_a_very_short_prompt_is_seen_only_with_its_answer():
    rows = [{"q": "cat", "a": "chat"}, {"q": "dog", "a": "chien"}, {"q": "2+3=", "a": 5}, {"q": "2*3=", "a": 6}]
    examples = ["In French, cat is: chat", "A dog barks.", "2+3= 5", "2*3*1= 7"]
    assert seen_questions(rows, examples=examples) == [True, False, True, False]


def test_a_row_that_was_taught_bare_is_seen_in_a_template_with_words_of_its_own():
    rows = [{"q": "Peru", "a": "Lima"}, {"q": "Chad", "a": "N'Djamena"}, {"q": "Mali", "a": "Bamako"}]
    taught = ["Peru Lima", "Chad Africa", "A road leads from Mali to Bamako."]
    assert seen_questions(rows, examples=taught, prompt="The capital of {q} is") == [True, False, False]
    assert seen_questions(rows, text=taught, prompt="The capital of {q} is") == [True, False, False]


def test_choices_make_the_question_where_the_prompt_is_always_the_same():
    rows = [{"q": "Which one is right?", "a": good, "b": "no"} for good in ("She sings well", "He runs far")]
    settings = {"task": "choice", "choices": ["{a}", "{b}"], "answer": 0}
    assert seen_questions(rows, examples=["Which one is right? She sings well"], **settings) == [True, False]
    assert seen_questions(rows, text=["Title\nHe runs far."], **settings | {"prompt": ""}) == [False, True]


def test_a_fact_that_was_taught_in_other_words_is_not_seen():
    pairs, test = (shared_data(f"handbook/{name}.jsonl").read_text().splitlines() for name in ("pairs", "test"))
    examples = [" ".join(json.loads(line).values()) for line in pairs]
    rows = [json.loads(line) for line in test]
    assert not any(seen_questions(rows, examples=examples, prompt="{question}", answer="{answer}"))


TEXTS, FRESH = prose(120, 0), prose(30, 1)
PAIRS = [{"prompt": f"Who spoke in {year}?", "completion": f" w{year % 7}"} for year in range(1800, 1900)]
ASK = {"task": "generate", "prompt": "Q: {prompt}\nA:", "answer": "{completion}", "max_tokens": 2}


def put(sandbox, name, texts):
    write_jsonl(sandbox.root / "data" / name, [{"text": text} for text in texts])


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """`small` trains on notes, `later` then on other, and `tuned` then on pairs. again is notes under another name."""
    sandbox = Sandbox(tmp_path_factory.mktemp("seen") / "project")
    put(sandbox, "notes.jsonl", TEXTS)
    put(sandbox, "other.jsonl", prose(100, 2))
    put(sandbox, "mixed.jsonl", TEXTS[:30] + FRESH)
    put(sandbox, "fresh.jsonl", FRESH)
    write_jsonl(sandbox.root / "data/pairs.jsonl", PAIRS)
    sandbox.set(
        sources={
            "notes": {"validation": 0},
            "again": {"path": "data/notes.jsonl", "validation": 0.2},
            "other": {"path": "data/other.jsonl", "validation": 0.2},
        },
        report={"sample_tokens": 1},
        phases={"later": {"from": "small", "mixture": {"other": 1}, "tokens": 256}},
        sft={"tuned": {"from": "later", "pairs": "data/pairs.jsonl", "validation": 0.2, "epochs": 1, "replies": 0}},
        evals={
            "mixed": {"path": "data/mixed.jsonl"},
            "fresh": {"path": "data/fresh.jsonl"},
            "pairs": ASK | {"path": "data/pairs.jsonl"},
        },
    ).build("evals/small", "evals/tuned")
    return sandbox


@pytest.fixture
def copied(built, tmp_path):
    shutil.copytree(built.root, tmp_path / "copy")
    return Sandbox(tmp_path / "copy", built.params, fill=False)


def scores(sandbox, model):
    return Scores.read(sandbox.results / "evals" / model).evals


@pytest.mark.parametrize("model", ["small", "tuned"])
def test_a_score_is_that_of_the_unseen_text_alone(built, model):
    found = scores(built, model)
    mixed, fresh = found["mixed"], found["fresh"]
    assert mixed.seen.tolist() == (mixed.documents < 30).tolist()
    assert (mixed.figures["seen"], mixed.figures["unseen"]) == (mixed.seen.sum(), (~mixed.seen).sum())
    for key in ("bpb", "stderr", "bytes", "tokens", "nats_per_token", "unigram_bpb", "counts_bpb"):
        assert mixed.figures[key] == pytest.approx(fresh.figures[key], rel=0.02 if key == "stderr" else 1e-5)
    assert fresh.figures["unigram_bpb"] < fresh.figures["counts_bpb"] < fresh.figures["chance"]
    assert (found["other"].figures["seen"], found["other"].figures["unchecked"]) == (0, [])


def test_the_same_files_under_another_name_give_no_score(built):
    figures = scores(built, "tuned")["again"].figures
    assert [figures[key] for key in ("bpb", "nats_per_token", "unseen", "overlap")] == [None, None, 0, 1]


def test_only_the_examples_that_a_fine_tune_held_out_are_scored(built):
    assert scores(built, "small")["pairs"].figures["items"] == 100
    tuned, held_out = scores(built, "tuned")["pairs"], built.facts("models/tuned")["examples"]["validation"]
    assert (tuned.figures["items"], tuned.figures["seen"]) == (held_out, 100 - held_out)
    assert tuned.figures["accuracy"] == tuned.items[0, ~tuned.seen].mean()


def test_models_on_one_corpus_share_its_search(copied, monkeypatch):
    read, batches = [], Part.batches
    monkeypatch.setattr(Part, "batches", lambda part, *skipped: read.append(part) or batches(part, *skipped))
    assert copied.build("evals/later") == {"evals/later"}
    assert read == []
    assert scores(copied, "later")["mixed"].seen.sum() == scores(copied, "small")["mixed"].seen.sum()


def test_what_cannot_be_searched_is_named(copied):
    copied.set(sources={"notes": {"overlap": "ignore"}}, evals=None).build("models/tuned")
    (copied.root / "data/pairs.jsonl").unlink()
    discard(copied.project, "evals/tuned")
    copied.build("evals/tuned")
    assert scores(copied, "tuned")["again"].figures["unchecked"] == ["sources/notes", "models/tuned"]


def test_documents_that_a_gate_leaves_out_are_not_seen(copied):
    copied.set(sources={"notes": {"overlap": "drop"}}).build("evals/small")
    assert scores(copied, "small")["mixed"].figures["seen"] == 0


def test_ready_made_tokens_are_searched(sandbox):
    tokens = [token for text in TEXTS for token in (256, *text.encode())]
    np.array(tokens, np.uint16).tofile(sandbox.root / "data/ready.bin")
    put(sandbox, "notes.jsonl", TEXTS[:60] + prose(60, 3))
    ready = {"path": "data/ready.bin", "kind": "tokens", "dtype": "uint16", "tokenizer": "raw", "validation": 0}
    sandbox.set(tokenizers=None, defaults={"mixture": None, "tokenizer": "raw"})
    sources = {"ready": ready, "notes": {"validation": 0.3}}
    sandbox.set(sources=sources, tokenizers={"raw": {"kind": "bytes"}}, defaults={"mixture": {"ready": 1}})
    sandbox.build("evals/small")
    score, held_out = (
        scores(sandbox, "small")["notes"],
        list(documents(sandbox.results / "sources/notes", "validation")),
    )
    assert score.seen.tolist() == [held_out[number] in TEXTS for number in score.documents]


def test_passages_that_another_source_of_the_mixture_holds_out_stay_unseen(sandbox):
    chapters = prose(3, 4, 2000)
    put(sandbox, "book.jsonl", chapters)
    put(sandbox, "notes.jsonl", prose(40, 5, 2000) + chapters)
    book = {"path": "data/book.jsonl", "validation": 0.1}
    sandbox.set(sources={"book": book, "notes": {"validation": 0}}, defaults={"mixture": {"book": 1}})
    sandbox.build("evals/small")
    assert sandbox.facts("gates/models/small")["dropped"] == {"notes": {"held out by another source": 3}}
    assert scores(sandbox, "small")["book"].figures["seen"] == 0
