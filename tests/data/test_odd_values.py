"""Values that are easy to misread without a word."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import read_records, stories, write_jsonl

from lehr.data.records import Record
from lehr.errors import LehrError


@pytest.mark.parametrize("first_row", ["1,text,hello", "a,text,hello", "a,,\nb,text,hello"])
def test_a_cell_that_reads_text_is_not_taken_for_the_header(tmp_path, first_row):
    (tmp_path / "a.csv").write_text(f"id,type,content\n{first_row}\n2,image,more\n3,link,again\n")
    with pytest.raises(LehrError, match="Its fields are: 'id', 'type', 'content'"):
        [record.text("text") for record in read_records("a.csv", tmp_path, wanted=["text"])]


@pytest.mark.parametrize("wanted", [[], ["text"]])
def test_a_title_may_be_as_wide_as_its_table(tmp_path, wanted):
    (tmp_path / "a.csv").write_text("Exported,today\nBy,me\n\nid,text\n1,hello\n")
    assert [record.fields for record in read_records("a.csv", tmp_path, wanted=wanted)] == [
        {"id": "1", "text": "hello"}
    ]


def test_a_title_with_a_comma_may_stand_straight_above_two_named_columns(tmp_path):
    (tmp_path / "a.csv").write_text("Examples, March\nprompt,completion\nWhy?,Because.\n")
    records = read_records("a.csv", tmp_path, wanted=["prompt", "completion"])
    assert [record.fields for record in records] == [{"prompt": "Why?", "completion": "Because."}]


def test_a_template_writes_no_python():
    assert Record({"a": "café".encode(), "b": float("nan"), "c": None}, "").fill("{a}|{b}|{c}") == "café||"


def test_parquet_keeps_a_system_column_that_no_template_names(tmp_path):
    pq.write_table(pa.table({"q": ["Why?"], "system": ["Be brief."], "other": [1]}), tmp_path / "a.parquet")
    assert next(read_records("a.parquet", tmp_path, wanted=["q"])).fields == {"q": "Why?", "system": "Be brief."}


def test_rows_without_a_group_are_split_one_by_one(sandbox):
    write_jsonl(sandbox.root / "data/notes.jsonl", [{"text": text, "book": None} for text in stories(200)])
    sandbox.set(sources={"notes": {"group_by": "book"}}).build("sources/notes")
    assert 10 <= sandbox.facts("sources/notes")["validation"]["documents"] <= 30


def test_an_answer_that_could_name_two_choices_is_refused(sandbox):
    write_jsonl(sandbox.root / "data/sums.jsonl", [{"q": "1 + 1", "options": ["1", "2", "3"], "answer": "2"}])
    sums = {"task": "choice", "path": "data/sums.jsonl", "prompt": "{q}", "choices": "options"}
    with pytest.raises(LehrError, match="one choice's number and another's text"):
        sandbox.set(evals={"sums": sums}).statuses()
    assert sandbox.set(evals={"sums": {"answer_is": "text"}}).statuses()


def test_a_validation_file_among_the_pairs_is_not_trained_on(sandbox):
    for name, count in (("train", 5), ("val", 3)):
        rows = [{"prompt": f"{name} {number}", "completion": " fox"} for number in range(count)]
        write_jsonl(sandbox.root / f"data/sft/{name}.jsonl", rows)
    sandbox.set(sft={"t": {"from": "small", "pairs": "data/sft", "validation": "data/sft/val.jsonl"}}).build("models/t")
    assert sandbox.facts("models/t")["examples"] == {"train": 5, "validation": 3, "dropped": {}}
