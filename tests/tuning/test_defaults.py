"""What a fine-tune does with no optional setting: its split, its losses, and the fields that it reads."""

import pandas as pd
import pytest
from chat_helpers import bytes_tokenizer, reply, sentencepiece_tokenizer, user
from helpers import write_jsonl
from hypothesis import given
from hypothesis import strategies as st
from tuning_helpers import with_base

from lehr.data.hashing import content_hash
from lehr.data.io.files import list_files
from lehr.data.pieces import Pieces
from lehr.data.sft.chat_templates import CHATML
from lehr.data.sft.messages import Conversation, exchange
from lehr.data.sft.samples import Sample, held_out
from lehr.errors import LehrError
from lehr.migrations.misread_examples import misread
from lehr.params.methods import METHODS, Sft

AS_STORED = {"bad_rows": "skip", "max_dropped": 1.0, "split": "hash", "chat": False, "bos": False}
ASKED = "<|im_start|>user\nTide?<|im_end|>\n<|im_start|>assistant\n"
SIDES = {"chosen": "Six.", "rejected": "No."}


class Rows:
    """A file of records, and what a fine-tune makes of it."""

    def __init__(self, folder):
        self.folder = folder
        self.tokenizer = bytes_tokenizer(folder / "tokenizer")

    def write(self, rows, name="rows.jsonl"):
        if name.endswith(".parquet"):
            pd.DataFrame(rows).to_parquet(self.folder / name)
        else:
            write_jsonl(self.folder / name, rows)
        return list_files(name, self.folder)

    def encoder(self, kind="sft", **settings):
        method = METHODS[kind]
        return method.encoder_class()(method.settings(origin="base", pairs="rows", **settings), self.tokenizer, 1000)

    def marked(self, row, kind="sft", name="rows.jsonl", **settings):
        """Return a record's example, or its better side, with short marks for the template's."""
        (item,) = self.encoder(kind, **settings).examples(self.write([row], name))
        text = item.sides[0].marked(self.tokenizer)
        return (
            text.replace("<|im_start|>", "")
            .replace("<|im_end|>", "|")
            .replace("|\n", "|")
            .replace("<|endoftext|>", "$")
        )

    def replies(self, examples):
        """Return the text of each run of tokens with loss."""
        return [part.partition("⟧")[0] for each in examples for part in each.marked(self.tokenizer).split("⟦")[1:]]

    def misread(self, rows, kind="sft", **settings):
        return misread(kind, {"from": "base", "pairs": "rows"} | AS_STORED | settings, self.write(rows))


@pytest.fixture
def rows(tmp_path):
    return Rows(tmp_path)


def turns(topic, numbers):
    return [turn for number in numbers for turn in (user(f"q{topic}.{number}"), reply(f"a{topic}.{number}"))]


def pair(prompt, completion):
    return Sample((Conversation(exchange(prompt, completion), form="pair"),), [prompt])


SHARING = {
    "prefixes": [turns(topic, range(length)) for topic in range(40) for length in (1, 2, 3)],
    "windows": [turns(topic, (start, start + 1)) for topic in range(40) for start in range(3)],
    "branches": [turns(topic, (0, branch)) for topic in range(30) for branch in range(1, 5)],
    "a greeting": [[user("Hi"), reply("Hello"), *turns(topic, [0])] for topic in range(120)],
    "a stock question": [[*turns(topic, [0]), user("Why?"), reply(f"b{topic}")] for topic in range(120)],
    "other spacing": [[user(f"{word} {topic}"), reply(f"a{topic}")] for topic in range(60) for word in ("Q", " q ")],
}


def test_encoding_goes_on_from_the_cache_and_gives_the_same_examples(rows, tmp_path, monkeypatch):
    monkeypatch.setattr("lehr.data.sft.encoded.RECORDS_A_PIECE", 50)
    conversations = [*SHARING["a stock question"], [user("Long?"), reply("b" * 2000)]]
    files, pieces = rows.write([{"messages": messages} for messages in conversations]), Pieces(tmp_path / "pieces")

    def outcome(pieces):
        encoder = rows.encoder()
        training, validation = encoder.sets(files, [], pieces)
        examples = [(each.ids.tolist(), each.loss.tolist(), each.where) for each in training + validation]
        return examples, encoder.reader.report(), encoder.stops()

    assert outcome(None) == outcome(pieces) and len(list(pieces.folder.iterdir())) == 3
    expected = outcome(None)
    monkeypatch.setattr("lehr.data.sft.examples.Encoder._encoded", lambda self, sample: pytest.fail("It was cached."))
    assert outcome(pieces) == expected


@pytest.mark.parametrize("name", SHARING)
def test_no_scored_reply_is_trained_on(rows, name):
    files = rows.write([{"messages": messages} for messages in SHARING[name]])
    training, validation = rows.encoder().sets(files, [])
    assert (len(training), len(validation)) == (108, 12)
    assert not set(rows.replies(training)) & set(rows.replies(validation))
    taught = [texts[-1] + "<|im_end|>" for texts in rows.encoder().reader.training_texts(files)]
    assert taught == [rows.replies([example])[-1] for example in training]


@pytest.mark.parametrize(("count", "share", "held"), [(139, 0.06, 8), (21, 0.15, 3), (20, 0.01, 3), (8, 0.1, 2)])
def test_the_split_takes_the_share_and_enough_for_an_interval(count, share, held):
    pairs = [pair(f"q{number}", "a") for number in range(count)]
    assert len(held_out(pairs, Sft(origin="base", pairs="rows", validation=share))) == held


@given(st.sets(st.integers(), min_size=2), st.floats(0.001, 0.999), st.sampled_from(["groups", "hash"]))
def test_the_split_fills_both_sides_and_keeps_copies_together(numbers, share, split):
    pairs = [pair(str(number), answer) for number in numbers for answer in "ab"]
    held = held_out(pairs, Sft(origin="base", pairs="rows", validation=share, split=split))
    assert 0 < len(held) < len(pairs) and held == {index ^ 1 for index in held}


def test_under_hash_each_prompt_alone_decides():
    pairs = [pair(f"q{number}", "a") for number in range(200)]
    expected = {number for number in range(200) if content_hash(f"q{number}") < 0.1 * 2**64}
    assert held_out(pairs, Sft(origin="base", pairs="rows", split="hash")) == expected


def test_a_validation_file_is_scored_without_what_is_trained_on(rows):
    files = rows.write([{"messages": turns(topic, [0])} for topic in (1, 2)])
    held = [turns(1, [0]), turns(2, [0, 1]), turns(3, [0])]
    encoder = rows.encoder(validation="held.jsonl")
    training, validation = encoder.sets(files, rows.write([{"messages": each} for each in held], "held.jsonl"))
    assert len(training) == 2 and encoder.seen == 1
    assert rows.replies(validation) == ["a2.1<|im_end|>", "a3.0<|im_end|>"]


GOOD = [{"prompt": f"fox {number}", "completion": " oak"} for number in range(38)]


def test_a_malformed_row_stops_the_plan_and_a_late_one_the_stage(sandbox, monkeypatch):
    write_jsonl(sandbox.root / "data/pairs.jsonl", [*GOOD, {"prompt": "fox"}])
    with pytest.raises(LehrError, match=r"pairs\.jsonl, line 39.*bad_rows: skip"):
        with_base(sandbox).statuses()
    monkeypatch.setattr("lehr.pipeline.plan.tuning_specs._CHECKED_RECORDS", 10)
    sandbox.statuses()
    with pytest.raises(LehrError, match=r"pairs\.jsonl, line 39"):
        sandbox.build("models/tuned")


@pytest.mark.parametrize(
    ("lost", "kind", "found_by_plan"),
    [("oak " * 200, "overlong", True), ("x" * 200, "overlong", False), ("", "empty", True)],
    ids=["many words", "many tokens", "empty"],
)
def test_losing_many_rows_stops_unless_it_is_allowed(sandbox, lost, kind, found_by_plan):
    write_jsonl(sandbox.root / "data/pairs.jsonl", GOOD + [{"prompt": "fox", "completion": lost}] * 12)
    with_base(sandbox, bad_rows="skip", stop_after=1, replies=0)
    with pytest.raises(LehrError, match=r"sft\.tuned.*12 of 50 .*line 39.*max_dropped: 0\.24"):
        sandbox.statuses() if found_by_plan else sandbox.build("models/tuned")
    sandbox.set(sft={"tuned": {"max_dropped": 0.24}}).build("models/tuned")
    facts = sandbox.facts("models/tuned")
    assert facts["records"]["read"] == 50
    examples = facts["examples"]
    assert examples["train"] + examples["validation"] == 38 and examples["dropped"] == {kind: 12}


def test_a_few_lost_rows_and_blank_ones_stop_nothing(rows):
    encoder = rows.encoder()
    blank = {"prompt": "", "completion": None}
    encoder.sets(rows.write([*GOOD, {"prompt": "a", "completion": "b" * 2000}] + [blank] * 20), [])
    encoder.reader.require_most()
    assert encoder.reader.dropped == {"overlong": 1, "empty": 20}


CONTEXT = [user("When?"), reply("Which?"), user("Tide?")]
AFTER_CONTEXT = "user\nWhen?|assistant\nWhich?|user\nTide?|assistant\n⟦Six.|⟧"
ONE_TURN = "user\nTide?|assistant\n⟦Six.|⟧"
WITH_SYSTEM = f"system\nHm|{ONE_TURN}"
TEMPLATED = {"prompt": "{instruction}", "completion": "{output}"}
TAUGHT = {
    "chosen": ("sft", {"conversations": CONTEXT, "chosen": reply("Six."), "rejected": reply("No.")}, {}, AFTER_CONTEXT),
    "chosen text": ("sft", {"messages": CONTEXT} | SIDES, {}, AFTER_CONTEXT),
    "ends with rejected": ("sft", {"messages": [*CONTEXT, reply("No.")]} | SIDES, {}, AFTER_CONTEXT),
    "response": ("sft", {"messages": CONTEXT, "response": "Six."}, {}, AFTER_CONTEXT),
    "input": ("sft", {"prompt": "Add", "input": "1 5", "completion": "6"}, {}, "Add\n\n1 5⟦6$⟧"),
    "context": ("sft", {"prompt": "Add", "context": "1 5", "completion": "6"}, {}, "Add\n\n1 5⟦6$⟧"),
    "template": ("sft", {"instruction": "Add", "input": "1 5", "output": "6"}, TEMPLATED, "Add\n\n1 5⟦6$⟧"),
    "system": ("sft", {"system": "Hm", "prompt": "Tide?", "completion": "Six."}, {}, WITH_SYSTEM),
    "system setting": ("sft", {"prompt": "Tide?", "completion": "Six."}, {"system": "Hm"}, WITH_SYSTEM),
    "two systems": (
        "sft",
        {"system": "Ah", "messages": [{"role": "system", "content": "Hm"}, user("Tide?"), reply("Six.")]},
        {},
        f"system\nAh\n\nHm|{ONE_TURN}",
    ),
    "markers": ("sft", {"prompt": ASKED, "completion": "Six.<|im_end|>\n"}, {}, ONE_TURN),
    "dpo input": ("dpo", {"prompt": "Add", "input": "1 5"} | SIDES, {}, "Add\n\n1 5⟦Six.$⟧"),
    "dpo system": ("dpo", {"system": "Hm", "question": "Tide?"} | SIDES, {}, WITH_SYSTEM),
    "dpo history": ("dpo", {"prompt": "Tide?", "history": [["When?", "Which?"]]} | SIDES, {}, AFTER_CONTEXT),
    "dpo markers": ("dpo", {"prompt": ASKED} | {key: f"{text}<|im_end|>" for key, text in SIDES.items()}, {}, ONE_TURN),
    "dpo markers in the prompt": ("dpo", {"prompt": ASKED} | SIDES, {}, ONE_TURN),
}


@pytest.mark.parametrize("file", ["rows.jsonl", "rows.parquet"])
@pytest.mark.parametrize("name", TAUGHT)
def test_every_field_with_content_is_taught(rows, name, file):
    kind, row, settings, expected = TAUGHT[name]
    assert rows.marked(row, kind, file, **settings) == expected
    assert rows.misread([row], kind, **settings)


def test_markers_in_text_are_the_tokens_of_the_same_conversation(rows):
    encoder = rows.encoder()
    (written_out,) = encoder.examples(rows.write([TAUGHT["markers"][1]]))
    (rendered,) = rows.encoder().examples(rows.write([{"messages": [user("Tide?"), reply("Six.")]}]))
    assert written_out.ids.tolist() == rendered.ids.tolist() and written_out.loss.sum() == len("Six.") + 1
    assert written_out.ids[-1] in encoder.stops()


@pytest.mark.parametrize(
    ("kind", "row", "settings", "named"),
    [
        ("sft", {"messages": [user("Tide?"), reply("Six.")], "context": "A table"}, {}, "'context'"),
        ("sft", {"messages": [user("Tide?"), reply("Six.")], "instruction": "Add", "output": "6"}, {}, "'instruction'"),
        ("sft", {"instruction": "Tide?", "output": "No.", "chosen": "Six."}, {}, "'chosen'"),
        ("sft", {"instruction": "Tide?", "output": ["Six.", "No."]}, {}, "preference file"),
        ("sft", {"prompt": "Tide?", "completion": "Six.", "reasoning": "The moon"}, {}, "'reasoning'"),
        ("sft", {"messages": [user("Tide?"), reply("Six.<|im_end|>")]}, {}, "message 2"),
        ("sft", {"prompt": "<|begin_of_text|>Tide?", "completion": "Six."}, {}, "begin_of_text"),
        ("dpo", {"prompt": ASKED} | SIDES, {"chat": True}, "message 1"),
        ("dpo", {"prompt": "Tide?", "conversations": CONTEXT} | SIDES, {}, "'conversations'"),
    ],
)
def test_content_that_has_no_place_is_refused_by_name(rows, kind, row, settings, named):
    with pytest.raises(LehrError, match=f"line 1: .*{named}"):
        rows.marked(row, kind, **settings)
    assert rows.misread([row], kind, **settings)


@pytest.mark.parametrize(
    ("kind", "row"),
    [
        ("sft", {"prompt": "Add 1 5", "input": "1 5", "completion": "6", "source": "a book"}),
        ("sft", {"instruction": "Add", "input": "1 5", "output": "6", "prompt": "### Task: Add", "text": "Add: 6"}),
        (
            "sft",
            {"prompt": "Tide?", "messages": [user("Tide?"), reply("Six.")], "chosen": [user("Tide?"), reply("Six.")]},
        ),
        ("sft", {"messages": [user("Tide?"), reply("Six.")], "answer": "6", "system": "Hm"}),
        ("dpo", {"prompt": "Tide?", "system": ""} | SIDES),
        ("dpo", {"instruction": "Add", "input": "1 5"} | SIDES),
    ],
)
def test_copies_and_labels_beside_an_example_change_nothing(rows, kind, row):
    assert rows.marked(row, kind) and not rows.misread([row], kind)


def test_a_stored_split_is_misread_only_if_it_shared_replies(rows):
    assert rows.misread([{"messages": messages} for messages in SHARING["prefixes"]])
    assert not rows.misread([{"messages": messages} for messages in SHARING["a stock question"]])


@pytest.mark.parametrize(
    ("kind", "settings", "expected"),
    [
        ("sft", {}, ONE_TURN),
        ("dpo", {}, ONE_TURN),
        ("sft", {"completion": "{chosen}"}, ONE_TURN),
        ("sft", {"prompt": "Q: {prompt}"}, "Q: Tide?⟦Six.$⟧"),
        ("sft", {"chat": False}, "Tide?⟦Six.$⟧"),
    ],
)
def test_a_model_that_chats_is_taught_under_its_template(rows, kind, settings, expected):
    (rows.tokenizer.folder / "chat_template.jinja").write_text(CHATML)
    assert rows.marked({"prompt": "Tide?", "completion": "Six."} | SIDES, kind, **settings) == expected


@pytest.mark.parametrize("settings", [{}, {"bos": False}])
def test_a_raw_prompt_starts_as_it_does_in_other_tools(rows, tmp_path, settings):
    rows.tokenizer = sentencepiece_tokenizer(tmp_path / "llama")
    (example,) = rows.encoder(**settings).examples(rows.write([{"prompt": "oak", "completion": " oak"}]))
    assert (
        example.ids[~example.loss].tolist() == rows.tokenizer.backend.encode("oak", add_special_tokens=not settings).ids
    )


@pytest.mark.parametrize(("settings", "lr"), [({}, 0.003), ({"lr": None}, 0.01), ({"lr": 0.004}, 0.004)])
def test_a_small_model_is_tuned_at_a_rate_that_spares_its_prose(sandbox, settings, lr):
    with_base(sandbox, replies=0, stop_after=1, validation=0, batch_examples=20, **settings).build("models/tuned")
    assert sandbox.facts("models/tuned")["lr"] == pytest.approx(lr)
