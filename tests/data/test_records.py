import bz2
import csv
import gzip
import io
import json
import lzma
import os
import subprocess
import sys
import unicodedata
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from data_helpers import write
from helpers import read_records
from hypothesis import given
from hypothesis import strategies as st

from lehr.data.io import text_stream
from lehr.data.io.files import File, list_files, without
from lehr.data.io.json_rows import json_values
from lehr.data.records import Record, read_lines
from lehr.errors import LehrError
from lehr.params.data import Reading

TEXTS = ["Café, s'il vous plaît; merci", 'She said "no".\nThen she left.', "हिन्दी 😀\ttabbed", "plain"]
ROWS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
PACKERS = {"gz": gzip.compress, "zst": zstandard.compress, "xz": lzma.compress, "bz2": bz2.compress}


def table(delimiter=",", header=("id", "text")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows([header, *(row.values() for row in ROWS)])
    return out.getvalue()


def arrow(kind):
    sink, rows = io.BytesIO(), pa.Table.from_pylist(ROWS)
    with {"parquet": pq.ParquetWriter, "file": pa.ipc.new_file, "stream": pa.ipc.new_stream}[kind](
        sink, rows.schema
    ) as writer:
        writer.write_table(rows.slice(0, 2))
        writer.write_table(rows.slice(2))
    return sink.getvalue()


def texts(folder, path, dropped=None, wanted=(), **options):
    return [record.text("text") for record in read_records(path, folder, Reading(**options), dropped, wanted)]


SAVED = {
    "clean.jsonl": JSONL,
    "bom.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "utf32.jsonl": JSONL.encode("utf-32"),
    "crlf.JSONL": JSONL.replace("\n", "\r\n"),
    "blank.ndjson": "\n" + JSONL.replace("\n", "\n \n"),
    "joined.jsonl": JSONL.replace("\n", "\n\ufeff"),
    "notepad.jsonl.txt": JSONL,
    "capital.jsonl": JSONL.replace('"text"', '"Text"'),
    "lines.json": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "clean.csv": table(),
    "semicolons.csv": table(";").replace("\n", "\r\n").encode("utf-8-sig"),
    "declared.csv": "sep=;\n" + table(";"),
    "title.csv": "My texts, all of them\n\n" + table(";"),
    "padded title.csv": "My texts,\n,\n" + table() + ",\n,\n",
    "spaced.csv": table(header=("ID", " Text ")),
    "unicode text.tsv": table("\t").replace("\n", "\r\n").encode("utf-16"),
    "rows.parquet": arrow("parquet"),
    "rows.parquet.gz": gzip.compress(arrow("parquet")),
    "file.arrow": arrow("file"),
    "stream.arrow": arrow("stream"),
    **{f"packed.jsonl.{name}": pack(JSONL.encode()) for name, pack in PACKERS.items()},
    **{f"two.jsonl.{n}": pack(JSONL.encode()[:30]) + pack(JSONL.encode()[30:]) for n, pack in PACKERS.items()},
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_records(tmp_path, name):
    write(tmp_path / name, SAVED[name])
    assert texts(tmp_path, name) == texts(tmp_path, name, wanted=["text"]) == TEXTS


def test_the_locale_does_not_matter(tmp_path):
    write(tmp_path / "é.jsonl", JSONL)
    environment = os.environ | {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [sys.executable, "-m", "lehr", "peek", "*.jsonl"]
    printed = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, check=True).stdout
    assert [json.loads(line) for line in printed.splitlines()] == ROWS


def test_bare_quotes_in_a_tsv_are_text(tmp_path):
    write(tmp_path / "a.tsv", 'id\ttext\n1\t"Go," she said\n2\t5" nails\n')
    assert texts(tmp_path, "a.tsv") == ['"Go," she said', '5" nails']


def test_undeclared_bytes_name_the_place_and_the_setting(tmp_path):
    write(tmp_path / "old.txt", b"fine\n" * 300_000 + "naïve".encode("cp1252"))
    with pytest.raises(LehrError, match=r"old.txt, line 300001, byte offset 1500002 \(0xef\).*`encoding"):
        texts(tmp_path, "old.txt")
    assert texts(tmp_path, "old.txt", encoding="cp1252")[0].endswith("naïve")
    write(tmp_path / "wide.txt", "no mark here".encode("utf-16-le"))
    with pytest.raises(LehrError, match="encoding: utf-16-le"):
        texts(tmp_path, "wide.txt")


BAD = {
    "42": "not a record",
    '["a"]': "not a record",
    '{"text": "cut': "invalid JSON",
    '{"text": "\\ud83d alone"}': "lone surrogate",
    '{"text": "a", "x": ' + "[" * 150 + "]" * 150 + "}": "too deep",
    "[" * 100_000: "too deep",
}


@pytest.mark.parametrize("row", BAD, ids=lambda row: row[:20])
def test_a_bad_row_is_named_or_counted(tmp_path, row):
    write(tmp_path / "a.jsonl", f'{{"text": "\\ud83d\\ude00"}}\nnull\n{row}\n{{"text": "b"}}\n')
    with pytest.raises(LehrError, match=r"a.jsonl, line 3: .*bad_rows: skip"):
        texts(tmp_path, "a.jsonl")
    dropped = Counter()
    assert texts(tmp_path, "a.jsonl", dropped, bad_rows="skip") == ["😀", "b"]
    assert dropped == {"empty": 1, BAD[row]: 1}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,a\n2,b\n3,one, two\n", "line 4: this row has 3 cells"),
        ("a.csv", "text\na, b\nc, d\n", "line 2: this row has 2 cells"),
        ("a.csv", 'id,text\n1,a\n2,"open\n3,c\n', "line 3: a quotation mark"),
        ("a.csv", "text,text\na,b\n", "two columns are named 'text'"),
        ("a.csv", "id,body\n1,a\n", "line 2 has no field 'text'. Its fields are: 'id', 'body'"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3: .*ends inside an array"),
        ("a.json", '[\n{"text": "a"},\n{"text": b}]', "line 3: this is not valid JSON"),
        ("a.json", '[\n{"text": "a"}\n{"text": "b"}]', "line 3: .*comma"),
        ("a.jsonl", '{"text": 5}', "line 1: 'text' should be text, not 5"),
        ("a.jsonl", "version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ("a.parquet", arrow("parquet")[:-20], "cut short"),
        ("a.pdf", b"%PDF-1.7\n\xe2\xe3", "binary file"),
    ],
    ids=lambda value: value[:12] if isinstance(value, str) else "",
)
def test_a_broken_file_gets_a_message(tmp_path, name, content, message):
    write(tmp_path / name, content)
    with pytest.raises(LehrError, match=message):
        texts(tmp_path, name, wanted=["text"])


@pytest.mark.parametrize("kind", PACKERS)
@pytest.mark.parametrize("kept", [0, 0.5, 0.99])
def test_a_truncated_file_is_never_a_shorter_one(tmp_path, kind, kept):
    packed = PACKERS[kind]("".join(f'{{"text": "{number}"}}\n' for number in range(3000)).encode())
    write(tmp_path / f"a.jsonl.{kind}", packed[: int(len(packed) * kept)])
    with pytest.raises(LehrError, match="cut short"):
        texts(tmp_path, f"a.jsonl.{kind}", bad_rows="skip")


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt", "a.csv"])
def test_a_record_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(text_stream, "MAX_RECORD", 1000)
    write(tmp_path / name, json.dumps({"text": "a" * 5000}))
    with pytest.raises(LehrError, match="limit of 1,000 characters"):
        texts(tmp_path, name)


class Trickle(io.StringIO):
    def read(self, size=-1):
        return super().read(min(size, 3))


STRINGS = st.text('a ,]"\\\n\0é😀', max_size=30)
LEAVES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | STRINGS


@given(st.lists(st.recursive(LEAVES, lambda v: st.lists(v) | st.dictionaries(STRINGS, v), max_leaves=6)))
def test_an_array_read_in_chunks_is_what_json_loads(values):
    found = json_values(Trickle(json.dumps(values, indent=1)), File("a", "a", 0), ())
    assert [value for _, value in found] == values


def test_a_folder_leaves_out_litter_and_counts_it(tmp_path):
    folder = tmp_path / unicodedata.normalize("NFD", "mes données [1]")
    for name in ("b.MD", "a.txt", "deep/er/c.py", ".DS_Store", ".git/config", "Thumbs.db"):
        write(folder / name, name)
    write(folder / "photo.png", b"\x89PNG\r\n\x1a\n\0\0")
    (folder / "deep/loop").symlink_to(folder)
    dropped = Counter()
    assert texts(tmp_path, "mes données [1]", dropped) == ["a.txt", "b.MD", "deep/er/c.py"]
    assert dropped == {"hidden file": 3, "binary file": 1}
    assert texts(folder, "*.md") == ["b.MD"]
    assert texts(folder, "**/*.py") == texts(folder, "deep\\er") == texts(folder, "*/er/*") == ["deep/er/c.py"]
    assert [file.name for file in without(list_files(".", folder), ["er", "*.png"])] == ["a.txt", "b.MD"]
    with pytest.raises(LehrError, match=r"no file matches '\*.jsonl'"):
        texts(folder, "*.jsonl")


def test_lines_stay_aligned(tmp_path):
    write(tmp_path / "a.txt", "one\r\n\r\nthree\u2028still three\r\n".encode("utf-8-sig"))
    assert list(read_lines(list_files("a.txt", tmp_path))) == ["one", "", "three\u2028still three"]
    assert texts(tmp_path, "a.txt", format="lines") == ["one", "three\u2028still three"]


def test_templates_reach_fields_and_nothing_else():
    record = Record({"First Name": "Ada {x}", "n": 3, "meta": {"tags": ["a", "b"]}, "none": None}, "here")
    assert record.fill('{first_name}: {n} {meta.tags[1]}{none} {{n}} {"k": 1}') == 'Ada {x}: 3 b {n} {"k": 1}'
    for template in ("{n.__class__}", "{n:>999999999}", "{0}"):
        with pytest.raises(LehrError, match="here has no field"):
            record.fill(template)
