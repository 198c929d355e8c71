import json
import math
import re
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import shared_data, stories, write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing

from lehr.data.io.files import list_files
from lehr.data.tokens.tokenizer import Tokenizer, require_fit, train_bpe
from lehr.errors import LehrError
from lehr.evaluate.items import EvalSet, Question, extracted, sample_of
from lehr.evaluate.scorer import Scorer, score_text, windows
from lehr.evaluate.tasks import QUESTION_TASKS, Subsets, choice_score, generation_score, last_word_score, text_score
from lehr.inference.generate import generate
from lehr.model.load_model import load_model
from lehr.model.transformer import Transformer
from lehr.params.model import Shape
from lehr.params.results import Eval
from lehr.train.ranks import Ranks

CONTEXT = 24
TEXTS = ["The fox 🦊 naïvely <|endoftext|> 狐狸", "a", stories(1, sentences=9)[0]]
CHOICE = {"task": "choice", "prompt": "{q}", "choices": ["{a}", "{b}"]}


@pytest.fixture(scope="module")
def scorer(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    train_bpe(stories(50), 300, folder)
    torch.manual_seed(0)
    model = Transformer(Shape(layers=1, width=16, heads=2, context=CONTEXT), 300).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.normal_(0, 0.4)
    return Scorer(model, Tokenizer(folder), Ranks(), CONTEXT)


def nats_of(model, ids, first):
    """One forward pass for each token, from all of the logits."""
    chances = [model.logits(torch.tensor([ids[:i]]))[0, -1].log_softmax(0)[ids[i]] for i in range(first, len(ids))]
    return -float(sum(chances))


def eval_set(root, rows=None, **settings):
    if rows is not None:
        write_jsonl(root / "set.jsonl", rows)
    entry = Eval(**({} if "languages" in settings else {"path": "set.jsonl"}) | settings)
    return EvalSet("set", entry, lambda key: list_files(entry.paths()[key], root))


@given(st.integers(1, 99), st.integers(1, 99), st.integers(1, 20), st.integers(1, 20))
def test_windows_score_each_token_once_within_the_context(length, first, context, stride):
    found = list(windows(0, length, first, context, min(stride, context)))
    assert [i for each in found for i in range(each.start, each.stop)] == list(range(first, length))
    assert all(0 <= each.begin < each.start and each.stop - 1 - each.begin <= context for each in found)


@pytest.mark.parametrize("stride", [None, 7, 1])
def test_a_uniform_model_scores_the_logarithm_of_its_vocabulary(scorer, stride):
    model = Transformer(scorer.model.shape, 300).requires_grad_(False)
    model.head_weight().zero_()
    found = text_score(Scorer(model, scorer.tokenizer, Ranks(), CONTEXT), TEXTS, stride).figures
    tokens, size = sum(map(len, scorer.tokenizer.encode_all(TEXTS))), len("".join(TEXTS).encode())
    assert len(scorer.tokenizer.encode(TEXTS[2])) > 3 * CONTEXT
    assert (found["tokens"], found["bytes"]) == (tokens, size)
    assert found["bpb"] == pytest.approx(tokens * math.log2(300) / size) == found["chance"]
    assert found["perplexity"] == pytest.approx(300, rel=1e-5)


def test_each_document_is_scored_apart_after_the_boundary(scorer):
    whole, sliding = text_score(scorer, TEXTS), text_score(scorer, TEXTS, stride=1)
    for index, text in enumerate(TEXTS):
        ids = [scorer.tokenizer.boundary, *scorer.tokenizer.encode(text)]
        apart = sum(nats_of(scorer.model, ids[start : start + CONTEXT + 1], 1) for start in range(0, len(ids), CONTEXT))
        ends = [ids[max(0, i - CONTEXT) : i + 1] for i in range(1, len(ids))]
        own = whole.documents == index
        assert whole.items[:, own].sum(1) == pytest.approx([apart / math.log(2), len(text.encode())], rel=1e-5)
        longest = sum(nats_of(scorer.model, each, len(each) - 1) for each in ends)
        assert sliding.items[0, own].sum() == pytest.approx(longest / math.log(2), rel=1e-5)
    assert score_text(scorer.model, scorer.tokenizer, TEXTS, Ranks())["bpb"] == pytest.approx(whole.figures["bpb"])
    assert text_score(scorer, TEXTS[2:]).figures["stderr"] > 0


def test_every_rank_makes_as_many_passes_even_with_nothing_to_score(scorer):
    class Alone(Ranks):
        def gather(self, value):
            return [{index: [0.0] for index in range(1000)}, value]

    counts = []
    for rank in range(3):
        passes = []
        with scorer.model.register_forward_hook(lambda *_, passes=passes: passes.append(1)):
            score_text(scorer.model, scorer.tokenizer, stories(130), Alone(rank, 3))
        counts.append(len(passes))
    assert counts[0] > 1
    assert counts == [counts[0]] * 3


def test_multiple_choice_matches_a_naive_count(scorer, monkeypatch):
    monkeypatch.setattr("lehr.evaluate.tasks._ENCODED_AT_ONCE", 7)
    words = np.random.default_rng(0).choice(["fox", "heron by", "otter in the barn", "xq"], (30, 3))
    questions = [Question(f"The {a}", "", (str(b), f"{c} too"), int(len(a) % 2)) for a, b, c in words]
    plain, normalised = [], []
    for each in questions:
        first = len(scorer.tokenizer.encode(each.prompt))
        ids = [scorer.tokenizer.encode(f"{each.prompt} {choice}") for choice in each.choices]
        nats = np.array([nats_of(scorer.model, one, first) for one in ids])
        plain.append(nats.argmin() == each.right)
        normalised.append((nats / [len(choice) for choice in each.choices]).argmin() == each.right)
    found = choice_score(Scorer(scorer.model, scorer.tokenizer, Ranks(), 64), Eval(path="x", **CHOICE), questions)
    assert found.items[0].tolist() == plain != normalised
    assert (found.figures["accuracy_normalized"], found.figures["chance"]) == (np.mean(normalised), 0.5)


def test_a_last_word_is_right_when_it_is_what_greedy_decoding_gives(scorer):
    tokenizer, questions, nats = scorer.tokenizer, [], 0
    for text in stories(200, sentences=1):
        prompt = " ".join(text.split()[:4])
        ids = tokenizer.encode(prompt)
        word = tokenizer.decode(list(generate(scorer.model, ids, 1)))
        if len(tokenizer.encode(prompt + word)) == len(ids) + 1 and "\ufffd" not in word and len(questions) < 6:
            questions += [Question(prompt, word), Question(prompt, " xq")]
            nats += sum(nats_of(scorer.model, tokenizer.encode(prompt + w), len(ids)) for w in (word, " xq"))
    found = last_word_score(scorer, Eval(task="last_word", path="x"), questions)
    assert found.items[0].tolist() == [1, 0] * 3
    assert found.figures["perplexity"] == pytest.approx(math.exp(nats / 6), rel=1e-4)


def test_batched_answers_are_those_of_one_prompt_at_a_time(scorer):
    prompts = [" ".join(text.split()[:3]) for text in stories(20, sentences=1)]
    alone = [generate(scorer.model, scorer.tokenizer.encode(p), 8, [scorer.tokenizer.stop]) for p in prompts]
    texts = [scorer.tokenizer.decode(list(ids)) for ids in alone]
    assert any("e" in text for text in texts)
    questions = [
        Question(p, t.split("e")[0] + "!" * (i % 4 == 0)) for i, (p, t) in enumerate(zip(prompts, texts, strict=True))
    ]
    entry = Eval(task="generate", path="x", prompt="x", max_tokens=8, stop=["e"])
    assert generation_score(scorer, entry, questions).items[0].tolist() == [0, 1, 1, 1] * 5
    assert generation_score(scorer, entry, [Question(TEXTS[2], "x")]).figures["truncated"] == 1


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("task", ["choice", "generate"])
def test_a_long_prompt_drops_whole_shots_before_its_question_loses_anything(scorer, tmp_path, monkeypatch, task, chat):
    asked = {"choice": CHOICE, "generate": {"prompt": "{q}", "max_tokens": 2}}[task]
    asked = asked | {"task": task} | ({"chat": True, "system": "Go."} if chat else {"boundary": True})
    rows = [{"q": q, "a": "ran", "b": "sat", "answer": "ran"} for q in ("A cat", "An owl", "A fox")]
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<|endoftext|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    monkeypatch.setattr("lehr.evaluate.scorer.own_template", lambda tokenizer: template)
    read = []
    monkeypatch.setattr("lehr.evaluate.scorer.require_embeddings", lambda *arguments: read.append(arguments[-1]))

    def scored(rows, context):
        items = eval_set(tmp_path, rows, shots=len(rows) - 1, **asked)
        short = Scorer(model, scorer.tokenizer, Ranks(), context)
        figures = QUESTION_TASKS[task](short, items.entry, items.questions()).figures
        return list(map(list, read[-1])), figures.get("fewer_shots", 0), figures["truncated"]

    model = Transformer(Shape(layers=1, width=16, heads=2, context=256), 300).eval().requires_grad_(False)
    (one_shot, *counts), (no_shot, *_) = scored(rows[1:], 256), scored(rows[2:], 256)
    assert counts == [0, 0]
    just_enough = max(map(len, one_shot)) - 1 + asked.get("max_tokens", 0)
    assert scored(rows, just_enough) == (one_shot, 1, 0)
    assert scored(rows, just_enough - 1) == (no_shot, 1, 0)
    assert scored(rows, 2) == (no_shot, 1, 1)


@pytest.mark.parametrize(
    ("prompt", "reply", "is_right"),
    [
        ("Which is larger, Lyon or Paris? Be brief.", "Paris is larger than Lyon.", True),
        ("Which is larger, Lyon or Paris?", "Lyon is larger than Paris.", False),
        ("Name the larger of Lyon and Paris.", "Lyon or Paris", False),
        ("Paris is larger than Lyon.\n\nWhich city is the largest?", "Paris, and then Lyon.", True),
    ],
)
def test_naming_all_that_a_question_offers_is_no_answer(scorer, tmp_path, monkeypatch, prompt, reply, is_right):
    rows = [{"q": prompt, "answer": "Paris"}, {"q": "Where else?", "answer": "Lyon"}]
    items = eval_set(tmp_path, rows, task="generate", prompt="{q}", match="contains")
    monkeypatch.setattr(Scorer, "answers", lambda *_: ([reply], 0))
    assert generation_score(scorer, items.entry, items.questions()[:1]).items[0].tolist() == [is_right]


def test_a_pattern_picks_the_last_number_from_both_sides():
    entry = Eval(task="generate", path="x", prompt="x", pattern=r"-?\d+(?:\.\d+)?", ignore="[,$]")
    assert extracted(entry, "3 + 4 = 7\n#### 1,080") == extracted(entry, " So she has $1080.") == "1080"
    assert extracted(entry, "no idea") is None


def test_answers_are_numbers_letters_texts_or_lines_of_a_file(tmp_path):
    rows = [{"q": "?", "a": "yes", "b": "no", "answer": answer} for answer in (1, "B", "no", "1.0")]
    assert [each.right for each in eval_set(tmp_path, rows, **CHOICE).questions()] == [1] * 4
    (tmp_path / "labels.lst").write_bytes(b"\xef\xbb\xbf1\r\n2\r\n2\r\n1\r\n\r\n")
    found = eval_set(tmp_path, labels="labels.lst", first_label=1, shots=1, limit=2, **CHOICE).questions()
    assert [(each.in_raw_text(" ").prompt, each.right) for each in found] == [("? yes\n\n?", 1)] * 2
    rows = [{"q": "?", "choices": {"text": ["x", "y", "z"]}, "answer": "C"}]
    assert eval_set(tmp_path, rows, **CHOICE | {"choices": "choices.text"}).questions()[0].answer == "z"


@pytest.mark.parametrize(
    ("row", "settings", "message"),
    [
        ({"q": "?", "a": "x", "answer": 0}, CHOICE, "line 1 has no field 'b'"),
        ({"q": "?", "a": "x", "b": "y", "answer": 2}, CHOICE, "set first_label: 1"),
        ({"q": "?", "a": "x", "b": None, "answer": 0}, CHOICE, "line 1: a choice is empty"),
        ({"q": "?", "a": "x", "b": "y"}, CHOICE | {"labels": "labels"}, "more labels than records"),
        ({"text": "word"}, {"task": "last_word"}, "fewer than two words"),
        ({"answer": "many"}, {"task": "generate", "prompt": "?", "pattern": r"\d"}, "`pattern` finds nothing"),
    ],
)
def test_a_bad_question_is_named(tmp_path, row, settings, message):
    (tmp_path / "labels").write_text("0\n1\n")
    with pytest.raises(LehrError, match=re.escape(message)):
        eval_set(tmp_path, [row], **settings).questions()


def test_parallel_lines_stay_aligned(tmp_path):
    (tmp_path / "en.txt").write_bytes(b"one\r\n\r\nthree\r\n")
    (tmp_path / "de.txt").write_text("eins\nzwei\ndrei\n\n")
    items = eval_set(tmp_path, task="parallel", languages={"en": "en.txt", "de": "de.txt"})
    assert (items.texts("de"), items.dropped) == (["eins", "drei"], {"empty": 1})
    (tmp_path / "de.txt").write_text("eins\n")
    with pytest.raises(LehrError, match="en has 3, de has 1"):
        items.texts("en")


def test_a_large_split_is_sampled_from_more_than_its_start():
    texts = [f"{number:03d} é" * 10 for number in range(300)]
    chosen, sampled = sample_of(texts, 1000)
    assert sampled
    assert 998 < len("".join(chosen).encode()) <= 1000
    assert int(chosen[-1][:3]) > 200
    assert sample_of(texts, 10**6) == (texts, False)


@pytest.mark.slow
@pytest.mark.hub
def test_gpt2_gives_what_plain_transformers_gives(tmp_path):
    from huggingface_hub import snapshot_download

    lines = shared_data("wikitext-2-raw/wiki.test.raw").read_text(encoding="utf-8").splitlines(keepends=True)
    passages = shared_data("lambada/lambada_test.jsonl").read_text(encoding="utf-8").splitlines()[:12]
    names = ["config.json", "tokenizer*.json", "model.safetensors"]
    folder = tmp_path / snapshot_download("openai-community/gpt2", allow_patterns=names)
    gpt2 = Scorer(load_model(folder), Tokenizer(folder), Ranks(), 1024)
    text = text_score(gpt2, ["".join(lines[:18])]).figures  # It takes two windows.
    assert (text["tokens"], text["bytes"], round(text["bpb"], 4)) == (1247, 5562, 0.9655)
    items = eval_set(tmp_path, list(map(json.loads, passages)), task="last_word")
    words = last_word_score(gpt2, items.entry, items.questions()).figures
    assert (words["accuracy"], round(words["perplexity"], 2)) == (0.5, 40.17)


def test_a_last_word_starts_at_the_last_space(tmp_path):
    texts = ["He said so.\n\nAnna", "one  two \n", "no\tspace"]
    found = eval_set(tmp_path, [{"text": text} for text in texts], task="last_word").questions()
    expected = [("He said", " so.\n\nAnna"), ("one ", " two"), ("no", "\tspace")]
    assert [(each.prompt, each.answer) for each in found] == expected


def test_any_entry_of_a_list_of_answers_is_right(scorer, tmp_path):
    ids = generate(scorer.model, scorer.tokenizer.encode("The fox"), 3, [scorer.tokenizer.stop])
    written = scorer.tokenizer.decode(list(ids))
    rows = [{"answer": answer} for answer in ([written, "x"], ["x", "", written], ["x", "y"], written)]
    items = eval_set(tmp_path, rows, task="generate", prompt="The fox", max_tokens=3, stop=["never"])
    found = generation_score(scorer, items.entry, items.questions())
    assert (found.items[0].tolist(), found.figures["chance"]) == ([1, 1, 0, 1], 0.75)

    rows = [{"q": "The", "a": "fox", "b": "owl", "answer": answer} for answer in (0, 1, [0, 1], ["B", "fox"])]
    items = eval_set(tmp_path, rows, **CHOICE)
    found = choice_score(scorer, items.entry, items.questions())
    assert (sorted(found.items[0]), found.figures["chance"]) == ([0, 1, 1, 1], 0.75)


@pytest.mark.parametrize(
    ("cell", "entries"),
    [
        ('["5", "it\'s"]', ["5", "it's"]),
        ("['5', \"it's\"]", ["5", "it's"]),
        ("['5'\n 'five']", ["5", "five"]),
        ("[1, 2]", []),
    ],
)
def test_a_list_of_answers_is_read_from_a_table(tmp_path, cell, entries):
    pd.DataFrame({"q": ["?"], "answer": [cell]}).to_csv(tmp_path / "set.csv", index=False)
    (found,) = eval_set(tmp_path, path="set.csv", task="generate", prompt="{q}").questions()
    assert [found.answer, *found.other_answers] == [*entries, cell]
    (found,) = eval_set(tmp_path, [{"answer": cell}], task="generate", prompt="?").questions()
    assert (found.answer, found.other_answers) == (cell, ())


def test_numbers_are_answers_as_pandas_and_numpy_save_them(tmp_path):
    (found,) = eval_set(tmp_path, [{"answer": 4.0}], task="generate", prompt="?").questions()
    assert {found.answer, *found.other_answers} == {"4", "4.0"}
    np.savetxt(tmp_path / "labels", [1, 0])
    items = eval_set(tmp_path, [{"q": q, "a": "x", "b": "y"} for q in ("?", None)], labels="labels", **CHOICE)
    assert [each.right for each in items.questions()] == [1, 0]
    assert [where[-6:] for where in items.empty_prompts] == ["line 2"]


def test_whole_sentences_are_compared_without_a_prompt_and_a_tie_is_no_win(scorer, tmp_path):
    rows = [{"a": a, "b": b} for a, b in permutations(["The fox ran.", "An owl sat.", "xq"], 2)]
    items = eval_set(tmp_path, rows, task="choice", prompt="", separator="", choices=["{a}", "{b}"], answer=0)

    def nats(text):
        return nats_of(scorer.model, [scorer.tokenizer.boundary, *scorer.tokenizer.encode(text)], 1)

    found = choice_score(scorer, items.entry, items.questions())
    assert found.items[0].tolist() == [nats(row["a"]) < nats(row["b"]) for row in rows]
    uniform = Transformer(scorer.model.shape, 300).requires_grad_(False)
    uniform.head_weight().zero_()
    tied = [Question("", "1", ("1", "2"))] * 2
    assert choice_score(Scorer(uniform, scorer.tokenizer, Ranks(), CONTEXT), items.entry, tied).figures["accuracy"] == 0


@pytest.mark.parametrize(
    "settings",
    [
        {"choices": "starts", "continuation": "{end}"},
        {"prompt": "The", "choices": ["{a}", "{b}"], "continuation": "{end}"},
        {"prompt": "The _ {end}", "choices": ["{a}", "{b}"], "blank": "_"},
    ],
)
def test_a_choice_between_contexts_scores_only_what_follows_them(scorer, tmp_path, settings):
    rows = [
        {"a": a, "b": b, "starts": [f"The {a}", f"The {b}"], "end": end, "answer": 0}
        for a, b in permutations(["fox", "old grey heron", "xq"], 2)
        for end in ("ran.", "sat down.")
    ]

    def first_wins(row, whole):
        encode, nats = scorer.tokenizer.encode, []
        for start in row["starts"]:
            nats.append(nats_of(scorer.model, encode(f"{start} {row['end']}"), 1 if whole else len(encode(start))))
        return nats[0] < nats[1]

    items = eval_set(tmp_path, rows, task="choice", **settings)
    hits = choice_score(scorer, items.entry, items.questions()).items[0].tolist()
    assert hits == [first_wins(row, False) for row in rows] != [first_wins(row, True) for row in rows]
    after_a_shot = eval_set(tmp_path, task="choice", shots=1, **settings).questions()[0]
    assert after_a_shot.in_raw_text(" ").alternatives(" ")[0] == ("The fox ran.\n\nThe fox", " sat down.")


@pytest.mark.parametrize(
    ("template", "boundary", "starts"),
    [("{} $A", None, True), ("{} $A", False, False), ("$A {}", None, False), ("$A", None, False), ("$A", True, True)],
)
def test_a_question_starts_as_the_tokenizer_starts_a_text(scorer, template, boundary, starts):
    tokenizer, token = Tokenizer(scorer.tokenizer.folder), "<|endoftext|>"
    tokenizer.backend.post_processor = TemplateProcessing(
        template.format(token), special_tokens=[(token, tokenizer.boundary)]
    )
    entry = Eval(task="last_word", path="x", boundary=boundary)
    found = last_word_score(Scorer(scorer.model, tokenizer, Ranks(), CONTEXT), entry, [Question("The", " fox")]).figures
    prompt = [tokenizer.boundary] * starts + tokenizer.encode("The")
    nats = nats_of(scorer.model, prompt + tokenizer.encode(" fox"), len(prompt))
    assert (found["perplexity"], found["start_token"]) == (pytest.approx(math.exp(nats), rel=1e-4), starts)


def test_only_a_token_that_is_used_needs_an_embedding(scorer):
    tokenizer = Tokenizer(scorer.tokenizer.folder)
    tokenizer.backend.add_tokens(["<picture>"])
    tokenizer.size += 1
    require_fit(tokenizer, 300)
    spare = Scorer(scorer.model, tokenizer, Ranks(), CONTEXT)
    assert text_score(spare, TEXTS).figures == text_score(scorer, TEXTS).figures
    with pytest.raises(LehrError, match="the token '<picture>', whose id is 300"):
        text_score(spare, ["A <picture>"])
    with pytest.raises(LehrError, match="its tokenizer has 301 entries, and the model only 299"):
        require_fit(tokenizer, 299)


def test_a_table_without_a_header_loses_no_question(tmp_path):
    (tmp_path / "set.csv").write_text("Owls,fly,swim,A\nEels,fly,swim,B\n")
    items = eval_set(tmp_path, path="set.csv", columns=["q", "a", "b", "answer"], **CHOICE)
    assert [(each.prompt, each.answer) for each in items.questions()] == [("Owls", "fly"), ("Eels", "swim")]


def test_a_limit_samples_every_file_evenly_and_each_group_gets_its_score(scorer, tmp_path):
    for name, answer in (("first", 0), ("second", 1)):
        rows = [
            {"q": f"{n}", "a": "yes", "b": "no", "answer": answer, "half": n // 150, "odd": n % 2} for n in range(300)
        ]
        write_jsonl(tmp_path / f"all/{name}.jsonl", rows)
    for field, labels in (("half", "01"), ("odd", "01"), ("file", ["first.jsonl", "second.jsonl"])):
        items = eval_set(tmp_path, path="all", limit=40, group_by=field, **CHOICE)
        questions = items.questions()
        score = choice_score(scorer, items.entry, questions, Subsets(groups=items.groups))
        groups = score.figures["groups"]
        assert {label: group["items"] for label, group in groups.items()} == pytest.approx(
            dict.fromkeys(labels, 20), abs=2
        )
    second = [question for question in questions if question.right == 1]
    assert groups["second.jsonl"]["accuracy"] == choice_score(scorer, items.entry, second).figures["accuracy"]
    assert set(questions) < set(eval_set(tmp_path, path="all", limit=80, **CHOICE).questions())


def test_likelihoods_take_their_logits_in_chunks_and_halve_a_pass_that_does_not_fit(scorer, monkeypatch):
    sequences = torch.randint(300, (12, 20)).tolist()
    whole = scorer.measure(sequences, [1] * 12, misses=True)
    hidden, rows_of_logits, most_rows = scorer.model.hidden, [], 3

    def cramped(batch):
        if len(batch.inputs) > most_rows:
            raise torch.OutOfMemoryError
        return hidden(batch)

    def product(left, right):
        rows_of_logits.append(len(left))
        return left @ right.T

    monkeypatch.setattr(scorer.model, "hidden", cramped)
    monkeypatch.setattr("lehr.model.loss.logit_rows", lambda *_: 10)
    monkeypatch.setattr("lehr.evaluate.scorer.product", product)
    assert scorer.measure(sequences, [1] * 12, misses=True) == pytest.approx(whole, rel=1e-5)
    assert (max(rows_of_logits), sum(rows_of_logits)) == (10, 12 * 19)
    most_rows = 0
    with pytest.raises(LehrError, match=r"report\.context"):
        scorer.measure(sequences, [1] * 12)
