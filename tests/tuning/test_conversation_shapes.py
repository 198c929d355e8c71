"""Each way to spell a conversation, in each format, teaches what it says. The rest is counted and named."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_helpers import TEMPLATES, bytes_tokenizer, call, read_examples, reply, user

from lehr.errors import LehrError

QUESTION = user("Eggs left?")
RESULT = {"role": "tool", "content": "6"}
TOOL = {"name": "count", "parameters": {"type": "object"}}
WITH_TOOL = '[count]user:Eggs left?|assistant:⟦count({"what": "egg"})|⟧tool:6|assistant:⟦Six.|⟧'
CORRECTED = "user:Eggs left?|assistant:Ten.|user:Sure?|assistant:⟦Six.|⟧"
BOTH_TAUGHT = CORRECTED.replace("Ten.|", "⟦Ten.|⟧")
SIMPLE = "user:Eggs left?|assistant:⟦Six.|⟧"
REASONED = "user:Eggs left?|assistant:⟦<think>\nHalf a box.\n</think>\n\nSix.|⟧"
CALL_AS_JSON = json.dumps({"name": "count", "arguments": {"what": "egg"}})


def with_first_reply(**fields):
    return {"messages": [QUESTION, reply("Ten.", **fields), user("Sure?"), reply("Six.")]}


def share_gpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


SHAPES = {
    "weight 0": (with_first_reply(weight=0), CORRECTED),
    "weight 1": (with_first_reply(weight=1.0), BOTH_TAUGHT),
    "loss_weight": (with_first_reply(loss_weight=0.0), CORRECTED),
    "train": (with_first_reply(train=False), CORRECTED),
    "no calls": (with_first_reply(tool_calls=[]), BOTH_TAUGHT),
    "openai tools": (
        {
            "messages": [QUESTION, reply(None, tool_calls=[call("count", '{"what":"egg"}')]), RESULT, reply("Six.")],
            "tools": [{"type": "function", "function": TOOL}],
        },
        WITH_TOOL,
    ),
    "openai functions": (
        {
            "messages": [
                QUESTION,
                reply(None, function_call={"name": "count", "arguments": '{"what": "egg"}'}),
                {"role": "function", "name": "count", "content": "6"},
                reply("Six."),
            ],
            "functions": [TOOL],
        },
        WITH_TOOL,
    ),
    "sharegpt tools": (
        {
            "conversations": share_gpt(
                ("human", "Eggs left?"), ("function_call", CALL_AS_JSON), ("observation", "6"), ("gpt", "Six.")
            ),
            "tools": json.dumps([TOOL]),
        },
        WITH_TOOL,
    ),
    "a turn for each call": (
        {"conversations": share_gpt(("human", "Go"), ("gpt", "Wait."), *[("function_call", CALL_AS_JSON)] * 2)},
        'user:Go|assistant:⟦Wait.count({"what": "egg"})count({"what": "egg"})|⟧',
    ),
    "history": ({"instruction": "Sure?", "output": "Six.", "history": [["Eggs left?", "Ten."]]}, BOTH_TAUGHT),
    "history as numpy prints it": (
        {"instruction": "Sure?", "output": "Six.", "history": "[['Eggs left?' 'Ten.']]"},
        BOTH_TAUGHT,
    ),
    "no history": ({"instruction": "Eggs left?", "output": "Six.", "history": [], "tools": "[]"}, SIMPLE),
    "lists": ({"prompt": [QUESTION, reply("Ten."), user("Sure?")], "completion": [reply("Six.")]}, CORRECTED),
    "list and text": ({"prompt": [QUESTION], "completion": "Six."}, SIMPLE),
    "liked": ({"prompt": [QUESTION], "completion": [reply("Six.")], "label": True}, SIMPLE),
    "a class as label": ({"messages": [QUESTION, reply("Six.")], "label": 0}, SIMPLE),
    "parts": (
        {"messages": [user([{"type": "text", "value": "Eggs left?"}]), reply([{"type": "text", "text": "Six."}])]},
        SIMPLE,
    ),
    "reasoning": ({"messages": [QUESTION, reply("Six.", reasoning_content="Half a box.")]}, REASONED),
    "thinking": ({"messages": [QUESTION, reply("Six.", thinking="Half a box.")]}, REASONED),
    "refusal": ({"messages": [QUESTION, reply(None, refusal="Six.")]}, SIMPLE),
    "developer": (
        {"messages": [{"role": "developer", "content": "Hm"}, QUESTION, reply("Six.")]},
        f"developer:Hm|{SIMPLE}",
    ),
}


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return bytes_tokenizer(tmp_path_factory.mktemp("tokenizer"))


@pytest.fixture
def read(tokenizer, tmp_path):
    def run(rows, name="rows.jsonl", **settings):
        settings.setdefault("chat_template", TEMPLATES["calls"])
        examples, encoder = read_examples(tokenizer, tmp_path / name, rows, **settings)
        texts = [each.marked(tokenizer).replace("<|im_start|>", "").replace("<|im_end|>", "|") for each in examples]
        return texts, encoder.reader

    return run


def write_table(file, rows, cell):
    with file.open("w", newline="") as stream:
        writer = csv.DictWriter(stream, list(rows[0]))
        writer.writeheader()
        writer.writerows(
            {key: cell(value) if isinstance(value, list) else value for key, value in row.items()} for row in rows
        )


WRITERS = {
    "rows.jsonl": lambda file, rows: file.write_text("\n".join(map(json.dumps, rows))),
    "rows.json": lambda file, rows: file.write_text(json.dumps(rows, indent=1)),
    "rows.parquet": lambda file, rows: pq.write_table(pa.Table.from_pylist(rows), file),
    "json-cells.csv": lambda file, rows: write_table(file, rows, json.dumps),
    "python-cells.csv": lambda file, rows: write_table(file, rows, repr),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_in_every_format(read, tmp_path, shape, name):
    row, expected = SHAPES[shape]
    WRITERS[name](tmp_path / name, [row])
    texts, reader = read(None, name)
    assert texts == [expected] and not reader.dropped


def test_parquet_pads_no_nulls_into_arguments_or_tools(read, tmp_path):
    arguments = [{"from": "km", "value": 2}, {"lamp": {"room": "hall"}}, {"lamp": {"level": 3}}]
    rows = [{"messages": [QUESTION, reply(None, tool_calls=[call("f", each)])]} for each in arguments]
    for row, key in zip(rows, "abc", strict=True):
        row["tools"] = [{"name": "f", "parameters": {key: 1}}]
    WRITERS["rows.parquet"](tmp_path / "rows.parquet", rows)
    texts, _ = read(None, "rows.parquet", chat_template=None)
    assert texts == read(rows, chat_template=None)[0] and "null" not in "".join(texts)
    assert all(json.dumps(each) in text for each, text in zip(arguments, texts, strict=True))


def test_a_null_that_json_holds_is_taught(read):
    (text,), _ = read([{"messages": [QUESTION, reply("", tool_calls=[call("f", {"a": None})])]}])
    assert text.endswith('⟦f({"a": null})|⟧')


def test_a_table_that_pandas_made_of_parquet(read, tmp_path):
    pandas = pytest.importorskip("pandas")
    rows = [{"messages": [user("a} {b"), reply("it's")]}, with_first_reply()]
    WRITERS["rows.parquet"](tmp_path / "rows.parquet", [*rows, SHAPES["openai tools"][0]])
    pandas.read_parquet(tmp_path / "rows.parquet").to_csv(tmp_path / "rows.csv")
    texts, reader = read(None, "rows.csv")
    assert texts == ["user:a} {b|assistant:⟦it's|⟧", BOTH_TAUGHT]
    assert "to_parquet" in reader.first["malformed"]  # The third row has an array inside an array.


def test_templates_may_name_lists_of_messages(read):
    answers = [[reply("Six.")], [QUESTION, reply("Six.")]]
    rows = [{"prompt": "Eggs left?", "chosen": answer, "rejected": [reply("Ten.")]} for answer in answers]
    assert read(rows, completion="{chosen}")[0] == [SIMPLE, SIMPLE]


def test_text_that_looks_like_messages_is_a_raw_completion(read):
    completion = json.dumps([QUESTION])
    assert read([{"prompt": "Write a chat: ", "completion": completion}], chat=False)[0] == [
        f"Write a chat: ⟦{completion}<|endoftext|>⟧"
    ]


@pytest.mark.parametrize(
    ("row", "kind", "cause"),
    [
        ({"messages": [QUESTION, reply("Ten.")], "label": False}, "rejected", "'label' is false"),
        ({"prompt": "a", "completion": "b", "label": "FALSE"}, "rejected", "'label' is false"),
        ({"instruction": "a", "output": "b", "kto_tag": False}, "rejected", "'kto_tag' is false"),
        ({"prompt": "a", "chosen": "b", "rejected": "c"}, "malformed", "a row of a preference file"),
        ({"messages": [QUESTION, reply("Ten.", weight=0)]}, "empty", "none of its replies"),
        (with_first_reply(weight=0.5), "malformed", "message 2 has the weight 0.5"),
        (with_first_reply(tool_calls=[call("f", "{oops")]), "malformed", "not a JSON object"),
        (with_first_reply(tool_calls=[{"function": {}}]), "malformed", "has no name"),
        ({"messages": [user([{"type": "image_url", "image_url": "a.png"}]), reply("a")]}, "malformed", "'image_url'"),
        ({"messages": [user([{"type": "text", "words": "a"}]), reply("a")]}, "malformed", "the key 'text'"),
        ({"instruction": "a", "output": "b", "history": ["c"]}, "malformed", "its history"),
        (with_first_reply(reasoning="\ud800"), "malformed", "surrogate"),
        ({"messages": [{"role": "\x1b[2J", "content": "a"}]}, "malformed", r"role '\x1b[2J'"),
    ],
)
def test_a_row_that_cannot_be_taught_is_counted_and_named(read, tmp_path, row, kind, cause):
    (tmp_path / "rows.jsonl").write_text(f"{json.dumps(with_first_reply())}\n{json.dumps(row)}\n")
    texts, reader = read(None)
    assert texts == [BOTH_TAUGHT] and reader.dropped == {kind: 1}
    assert "rows.jsonl, line 2: " in reader.first[kind] and cause in reader.first[kind]


@pytest.mark.parametrize(
    ("row", "note"),
    [
        ({"messages": [reply("Hello"), QUESTION, reply("Six.")]}, "opens the conversation"),
        ({"instruction": None, "output": "Six."}, "a message of the user is empty"),
        (SHAPES["reasoning"][0], "no place for `reasoning_content`"),
    ],
)
def test_a_row_that_is_not_taught_as_it_stands_gets_a_note(read, row, note):
    texts, reader = read([with_first_reply(), row])
    (sentence,) = reader.report()
    assert len(texts) == 2 and note in sentence and sentence.endswith("rows.jsonl, line 2.")


def test_a_row_that_the_template_cannot_write_is_a_loss_that_stops_training(read):
    _, reader = read([SHAPES["openai tools"][0]], chat_template=TEMPLATES["no calls"], bad_rows="stop")
    with pytest.raises(LehrError, match=r"line 1: the chat template leaves out .* message 3 \(tool\)"):
        reader.require_most()
