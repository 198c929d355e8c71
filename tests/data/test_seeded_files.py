"""Seeded files and folders, against what the standard library wrote or lists."""

import bz2
import csv
import glob
import gzip
import io
import json
import lzma
import math
import random
import struct

import pytest
import zstandard
from data_helpers import write
from helpers import read_records

from lehr.data.io.files import list_files

WORDS = ["Café", "one, two", "this; that", 'she said "no"', "a|b", "tab\there", "two\nlines", "हिन्दी", "😀", "42"]
MARKED_ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


def pzstd(data):
    """pzstd puts a skippable frame, which holds the size, before each real one."""
    frame = zstandard.compress(data)
    return struct.pack("<III", 0x184D2A50, 4, len(frame)) + frame


COMPRESSORS = [bytes, gzip.compress, bz2.compress, lzma.compress, zstandard.compress, pzstd]


def written_as(extension, rows, rng):
    if extension == "jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    if extension == "json":
        return json.dumps(rng.choice([rows, {"data": rows}]), indent=rng.choice([None, 2]))
    table = io.StringIO()
    table.write(rng.choice(["", "A title\n\n"]))
    writer = csv.DictWriter(table, rows[0], delimiter=rng.choice(",;\t|"), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return table.getvalue()


@pytest.mark.parametrize("extension", ["jsonl", "json", "csv"])
def test_rows_come_back_however_they_were_saved(tmp_path, extension):
    for seed in range(100):
        rng = random.Random(seed)
        columns = ["text", "id", "book"][: rng.randint(2, 3)]
        rows = [{name: " ".join(rng.sample(WORDS, 2)) for name in columns} for _ in range(rng.randint(2, 60))]
        text = written_as(extension, rows, rng).replace("\n", rng.choice(["\n", "\r\n", "\r"]))
        data = rng.choice([text.encode(), f"\ufeff{text}".encode(rng.choice(MARKED_ENCODINGS))])
        # The name says nothing true about the compression.
        name = f"{seed}.{extension}{rng.choice(['', '.gz', '.zst'])}"
        write(tmp_path / name, rng.choice(COMPRESSORS)(data))
        assert [record.fields for record in read_records(name, tmp_path, wanted=["text"])] == rows, name


@pytest.mark.parametrize("pattern", ["**", "*", "*.txt", "**/*.md", "*/*", "**/b/**", "*/**/[a-c].*", "**/.*.txt"])
def test_a_listing_is_that_of_glob_where_case_and_links_play_no_part(tmp_path, pattern):
    rng = random.Random(0)
    for _ in range(150):
        folders = rng.choices(["a", "b", "c d", ".git"], k=rng.randint(0, 3))
        write(tmp_path.joinpath(*folders, rng.choice(["a.txt", "b.md", "z.txt", ".hidden.txt"])), "text")
    matches = glob.glob(pattern, root_dir=tmp_path, recursive=True)
    expected = sorted({name for name in matches if (tmp_path / name).is_file()})
    assert [file.name for file in list_files(pattern, tmp_path)] == expected


@pytest.mark.parametrize("text", ["BZh is how bzip2 starts.", "BMW makes cars.", "MZ made motorcycles."])
def test_text_may_start_like_another_kind_of_file(tmp_path, text):
    write(tmp_path / "a.txt", text)
    assert [record.text("text") for record in read_records("a.txt", tmp_path)] == [text]


def test_an_array_may_hold_what_strict_json_forbids(tmp_path):
    write(tmp_path / "a.json", '[\n{"score": NaN},\n{"text": "raw\ttab"},\n]')
    first, second = read_records("a.json", tmp_path)
    assert math.isnan(first.get("score"))
    assert second.text("text") == "raw\ttab"
    assert second.where.endswith("a.json, line 3")


def test_one_column_of_prose_is_not_split_at_its_semicolons(tmp_path):
    write(tmp_path / "a.csv", "text\nI came; I saw\nI left; I slept\n")
    assert [record.text("text") for record in read_records("a.csv", tmp_path)] == ["I came; I saw", "I left; I slept"]
