"""A source of mixed files: archives, recurring lines, and the report on what became of each file."""

import json

import pytest
from data_helpers import Corpus, write
from document_helpers import docx, pdf, tarred, word_paragraph, zipped
from helpers import stories

from lehr.data.io import archives
from lehr.errors import LehrError

TEXTS = stories(12, seed=3)
LICENCE = "Copyright the Woodland Trust of Nowhere.\nYou may copy this text if you keep this notice.\nNo warranty.\n"


def source(root, files, **settings):
    """Build a source of these files, and of those that are there already."""
    for name, content in files.items():
        write(root / "in" / name, content)
    return Corpus(root, **{"validation": 0} | settings)


def left_out(corpus):
    lines = (corpus.folder / "dropped.jsonl").read_text().splitlines()
    return {row["file"]: row["reason"] for row in map(json.loads, lines)}


INSIDE = {
    "z/last.txt": TEXTS[2],
    "../a.docx": docx(word_paragraph(TEXTS[0])),
    "rows.jsonl": json.dumps({"text": TEXTS[1]}),
    "__MACOSX/._a.docx": "litter",
    "drafts/old.txt": TEXTS[3],
    "inner.zip": zipped({"a.txt": TEXTS[4]}),
}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.zip", zipped(INSIDE)),
        ("a.tar", tarred(INSIDE)),
        ("a.tar.gz", tarred(INSIDE, "gz")),
        ("a.txz", tarred(INSIDE, "xz")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_reads_as_its_folder_would(tmp_path, name, content):
    corpus = source(tmp_path, {name: content}, exclude=["drafts"])
    assert corpus.train == TEXTS[:3]
    assert corpus.facts["dropped"] == {"archive in an archive": 1, "excluded file": 1, "hidden file": 1}
    assert left_out(corpus) == {f"{name}/inner.zip": "archive in an archive"}


@pytest.mark.parametrize("packed", [False, True])
def test_source_code_keeps_its_html(tmp_path, packed):
    files = {"app.js": "run()", "index.html": "<p>Hello</p>", "style.css": "p {}"}
    assert source(tmp_path, {"a.zip": zipped(files)} if packed else files).train == list(files.values())


def test_a_saved_page_is_no_source_code_for_its_scripts(tmp_path):
    assets = {f"News_files/{number}.js": "track()" for number in range(5)}
    assert source(tmp_path, {"News.html": "<p>Hello</p>"} | assets).train == ["Hello"]


def test_a_lone_book_has_its_end_held_out(tmp_path):
    book = docx("".join(map(word_paragraph, TEXTS)))
    corpus = source(tmp_path, {"book.docx": book}, validation=0.1)
    (train,), (held_out,) = corpus.train, corpus.validation
    assert train + held_out == "\n\n".join(TEXTS) and len(held_out) == pytest.approx(len(train) / 9, abs=2)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.zip", zipped({"a.txt": "a" * 2000}), "more than an archive's limit of 1,000 bytes"),
        ("a.tgz", tarred({"a.txt": "a" * 2000}, "gz"), "more than an archive's limit of 1,000 bytes"),
        ("a.zip", zipped({"a.txt": "text"})[:-10], "cannot be unpacked"),
        ("a.tar", tarred({"a.txt": "text", "b.txt": "more"})[:1024], "cut short"),
        ("a.tgz", tarred({"a.txt": TEXTS[0]}, "gz")[:-6], "cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_archive_that_is_too_large_or_cut_short_is_refused(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr(archives, "MAX_BYTES", 1000)
    with pytest.raises(LehrError, match=f"{name} .*{cause}"):
        source(tmp_path, {name: content})


BAD = {
    "a.pdf": "not one",
    "b.txt": b"caf\xe9 au lait",
    "c.jsonl": '{"text": "A row."}\n{oops\n',
    "d.zip": zipped({"e.docx": "no"}),
}


def test_all_bad_files_are_named_at_once_and_can_be_skipped(tmp_path):
    with pytest.raises(LehrError, match="4 files cannot be read") as raised:
        source(tmp_path, BAD | {"good.txt": TEXTS[0]})
    places = [line.split()[0].partition("/in/")[2].rstrip(",") for line in str(raised.value).splitlines()[1:]]
    assert places == ["a.pdf", "b.txt", "c.jsonl", "d.zip/e.docx"]
    corpus = source(tmp_path, {}, bad_rows="skip")
    assert (corpus.train, list(left_out(corpus))) == (["A row.", TEXTS[0]], places)


def test_the_report_names_every_file_that_gave_nothing(sandbox, capsys):
    files = {
        "a.txt": TEXTS[0],
        "b.docx": docx(word_paragraph(TEXTS[1])),
        "copy.html": f"<p>{TEXTS[0]}</p>",
        "empty.md": "",
        "photo.jpg": b"\xff\xd8\xff\xe0\0\0",
        "scan.pdf": pdf([[]], image=True),
    }
    for name, content in files.items():
        write(sandbox.root / "in" / name, content)
    sandbox.set(sources={"notes": {"path": "in", "validation": 0}}).build("sources/notes")
    corpus = source(sandbox.root, {})
    assert corpus.train == TEXTS[:2]
    reasons = {
        "copy.html": "duplicate",
        "empty.md": "empty",
        "photo.jpg": "binary file",
        "scan.pdf": "scan with no text",
    }
    assert left_out(corpus) == reasons
    printed = capsys.readouterr().err
    assert "sources/notes: read 2 files (1 text, 1 docx) as 2 documents" in printed
    assert all(f"left out, {reason}: {name}" in printed for name, reason in reasons.items())


def test_recurring_lines_go_and_short_ones_that_recur_by_chance_stay(tmp_path):
    bodies = [f"{text}\nYes.\n{text.upper()}" for text in TEXTS]
    files = {f"{number:02}.txt": f"{LICENCE}\n{body}" for number, body in enumerate(bodies)}
    corpus = source(tmp_path, files, recurring_lines=12)
    assert (corpus.train, corpus.facts["dropped"]) == (bodies, {"recurring line": 36})
    assert source(tmp_path, {}, recurring_lines=13).train == list(files.values())


def test_many_drafts_of_one_text_leave_it_once(tmp_path):
    essay = "\n".join(TEXTS)
    files = {f"{number}.txt": f"{essay}\nDraft {number}" for number in range(5)} | {"last.txt": essay}
    corpus = source(tmp_path, files, recurring_lines=3)
    assert corpus.train == [files["0.txt"], *(f"Draft {number}" for number in range(1, 5))]
    assert left_out(corpus) == {"last.txt": "only recurring lines"}
