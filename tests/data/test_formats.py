"""Files that do not say what they are: tables with no header, names with no extension, and saved data sets."""

import csv
import gzip
import io
import json
import random
import unicodedata
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_helpers import Corpus, write
from helpers import read_records
from typer.testing import CliRunner

from lehr.cli import app
from lehr.data.io.files import File, list_files, without
from lehr.data.sft.shapes import ExampleReader
from lehr.errors import LehrError
from lehr.evaluate.items import EvalSet
from lehr.params.data import Reading
from lehr.params.methods import Sft
from lehr.params.results import Eval

TEXTS = [f"Caf\u00e9 number {number}\nopens at dawn." for number in range(6)]
JSON_LINES = "".join(json.dumps({"id": number, "text": text}) + "\n" for number, text in enumerate(TEXTS))


def rows(root, content, name="a.csv", **options):
    write(root / name, content)
    return [record.fields for record in read_records(name, root, Reading(**options))]


@pytest.mark.parametrize("seed", range(40))
def test_every_row_of_a_table_with_no_header_is_data(tmp_path, seed):
    chance = random.Random(seed)
    columns = ["a", "b", "c", "d"][: chance.randint(2, 4)]
    words = ["x", "7", "one, two", " lead", 'say "hi"', "semi;colon", "two\nlines", "é", "bar|bar"]
    table = [[chance.choice(words) for _ in columns] for _ in range(chance.randint(3, 9))]
    delimiter, sink = chance.choice(",;\t|"), io.StringIO()
    csv.writer(sink, delimiter=delimiter).writerows(table)
    first_line = chance.choice(["", f"sep={delimiter}\r\n"])
    content = (first_line + sink.getvalue()).encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"]))
    name = chance.choice(["a.csv", "a.data", "a.txt", "a"])
    assert rows(tmp_path, content, name, columns=columns) == [dict(zip(columns, row, strict=True)) for row in table]


def test_columns_may_be_skipped_or_numbered_and_name_the_items_of_json_lists(tmp_path):
    assert rows(tmp_path, "1,x,y\n", columns=["", 1, 2]) == [{"1": "x", "2": "y"}]
    assert rows(tmp_path, "Q,A\nx,y\n", columns=["q", "a"]) == [{"q": "x", "a": "y"}]
    assert rows(tmp_path, 'x, "y, z"\n', columns=["q", "a"]) == [{"q": "x", "a": "y, z"}]
    assert rows(tmp_path, '["x", 1]\n', "a.jsonl", columns=["q", "a"]) == [{"q": "x", "a": 1}]
    with pytest.raises(LehrError, match="line 2: this row has 3 cells, and `columns` has 2"):
        rows(tmp_path, "x,y\nx,y,z\n", columns=["q", "a"])
    for wrong in ({"columns": ["q", "q"]}, {"columns": [""]}, {"columns": ["q"], "format": "parquet"}):
        with pytest.raises(ValueError, match=r"twice|no column|does not apply"):
            Reading(**wrong)


def test_sources_pairs_evaluations_and_peek_take_columns(tmp_path):
    path = write(tmp_path / "in/q.csv", "Cows eat,grass,nails,A\nFish live in,sand,water,B\n")
    files, columns = list_files("in", tmp_path), ["text", "one", "two", "right"]
    assert Corpus(tmp_path, columns=columns, validation=0).train == ["Cows eat", "Fish live in"]
    with pytest.raises(LehrError, match="If the table has no header, name its columns in `columns`"):
        Corpus(tmp_path)

    pairs = Sft(origin="base", pairs="in", columns=["prompt", "completion", "", ""])
    assert [sample.sides[0].texts()[1] for sample, _ in ExampleReader(pairs).contents(files)] == ["grass", "sand"]

    entry = Eval(
        task="choice", path="in", columns=columns, prompt="{text}", choices=["{one}", "{two}"], answer="{right}"
    )
    assert [question.answer.strip() for question in EvalSet("q", entry, lambda key: files).questions()] == [
        "grass",
        "water",
    ]
    shown = CliRunner().invoke(app, ["peek", str(path), "--columns", "q,,,a"]).stdout.splitlines()
    assert list(map(json.loads, shown)) == [{"q": "Cows eat", "a": "A"}, {"q": "Fish live in", "a": "B"}]


@pytest.mark.parametrize("first_line", ["sep=;", "\ufeffsep=;", '"sep=;"', "SEP=;", "sep=;;;", "sep=; "])
def test_excels_first_line_sets_the_delimiter(tmp_path, first_line):
    table = f"{first_line}\r\na,b;c\r\n1,5;2,5\r\n"
    assert rows(tmp_path, table) == [{"a,b": "1,5", "c": "2,5"}]
    assert rows(tmp_path, table, columns=["x", "y"]) == [{"x": "a,b", "y": "c"}, {"x": "1,5", "y": "2,5"}]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '```json\n{"text": "x"}\n```\n', "line 1: .*```"),
        ("a.json", '```\n[{"text": "x"}]\n```\n', "line 1: .*```"),
        ("a.csv", "```csv\ntext,n\nx,1\ny,2\n```\n", "line 1: .*code fence"),
        ("a.json", '[\n// note\n{"text": "x"}]', "line 2: .*// note"),
    ],
)
def test_what_is_left_of_a_paste_is_named(tmp_path, name, content, cause):
    with pytest.raises(LehrError, match=cause):
        rows(tmp_path, content, name)


def parquet(texts):
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": texts}), sink)
    return sink.getvalue()


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("AA/wiki_00", JSON_LINES),
        ("part-00000.gz", gzip.compress(JSON_LINES.encode())),
        ("train.jsonl.aa", "\n" + JSON_LINES),
        ("v1.2_train", JSON_LINES.encode("utf-16")),
        ("train.001", JSON_LINES.replace('"id"', f'"long": "{"x" * 10_000}", "id"')),
        ("export", json.dumps([{"text": text} for text in TEXTS], indent=2)),
        ("000000_0", parquet(TEXTS)),
    ],
    ids=lambda value: value[:14] if isinstance(value, str) else "bytes",
)
def test_a_file_with_no_extension_is_known_by_its_start(tmp_path, name, content):
    write(tmp_path / "in" / name, content)
    assert Corpus(tmp_path, validation=0).train == TEXTS


@pytest.mark.parametrize("text", ["Plain words.\n", "{{Infobox}} Words.\n", '{"a": 1} is JSON.\n', '{\n "a": 1\n}\n'])
def test_other_text_with_no_extension_stays_text(tmp_path, text):
    write(tmp_path / "in/README", text)
    corpus = Corpus(tmp_path, validation=0)
    assert corpus.train == [text] and "warning" not in corpus.facts["message"]


@pytest.mark.parametrize(
    ("name", "text"), [("a.txt", JSON_LINES), ("a", f"# a note\n{JSON_LINES}")], ids=["txt", "note"]
)
def test_json_lines_under_the_name_of_plain_text_are_refused(tmp_path, name, text):
    write(tmp_path / "in" / name, text)
    for read in (lambda: Corpus(tmp_path, validation=0), lambda: list(read_records("in", tmp_path))):
        with pytest.raises(LehrError, match=f"{name} looks like JSON Lines.*`format: jsonl`"):
            read()
    kept = Corpus(tmp_path, validation=0, format="text")
    assert kept.train == [text] and "warning" not in kept.facts["message"]


def save_to_disk(folder, texts):
    shards = {"data-00000-of-00002.arrow": texts[:2], "data-00001-of-00002.arrow": texts[2:]}
    write(folder / "state.json", json.dumps({"_data_files": [{"filename": name} for name in shards]}))
    write(folder / "dataset_info.json", '{"citation": "", "features": {}}')
    for name, part in (shards | {"cache-0123abcd.arrow": ["what a map left"]}).items():
        table = pa.table({"text": part})
        with pa.ipc.new_stream(str(folder / name), table.schema) as writer:
            writer.write_table(table)


def test_a_saved_data_set_reads_as_its_rows(tmp_path):
    save_to_disk(tmp_path / "in/saved", TEXTS)
    write(tmp_path / "in/state.json", '{"text": "a file of that name elsewhere"}')
    expected, dropped = [*TEXTS, "a file of that name elsewhere"], Counter()
    assert Corpus(tmp_path, validation=0).train == expected
    assert [record.text("text") for record in read_records("in", tmp_path, dropped=dropped)] == expected
    assert dropped == {"data set metadata": 3}


def test_the_splits_of_a_saved_data_set_are_not_mixed(tmp_path):
    save_to_disk(tmp_path / "in/train", TEXTS[:3])
    write(tmp_path / "in/dataset_dict.json", '{"splits": ["train"]}')
    assert Corpus(tmp_path, validation=0).train == TEXTS[:3]
    save_to_disk(tmp_path / "in/test", TEXTS[3:])
    with pytest.raises(LehrError, match=r"the splits test, train\. Name one, as in .*in/train"):
        Corpus(tmp_path)
    corpus = Corpus(tmp_path, "in/train", validation="in/test")
    assert (corpus.train, corpus.validation) == (TEXTS[:3], TEXTS[3:])


@pytest.mark.parametrize(
    "pattern",
    ["brouillé", "BROUILLÉ/", unicodedata.normalize("NFD", "brouillé"), "*.MD", "./Brouillé\\a.md", "**/brouillé"],
)
def test_exclude_matches_names_as_a_path_does(pattern):
    kept, excluded = File("kept.txt", "", 0), File("Brouillé/A.md", "", 0)
    assert without([excluded, kept], [pattern]) == [kept]
