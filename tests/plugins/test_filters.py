"""Text filters from a project's own file."""

import pytest
from helpers import stories, write_jsonl
from plugin_helpers import edit, with_ideas

from lehr.data.corpus import ingest
from lehr.data.corpus.parts import documents
from lehr.errors import LehrError

TEXTS = [*stories(100), *(f"Note {number}." for number in range(30))]


@pytest.fixture
def project(sandbox):
    write_jsonl(sandbox.root / "data/notes.jsonl", [{"text": text} for text in TEXTS])
    filtered = {"path": "data/notes.jsonl", "validation": 0.1, "filters": ["long_enough", "shout"]}
    return with_ideas(sandbox).set(sources={"filtered": filtered})


def read(project, source, split):
    return list(documents(project.results / "sources" / source, split))


def test_they_drop_and_change_documents_and_move_none_across_the_split(project):
    project.build("sources/notes", "sources/filtered")
    for split in ("train", "validation"):
        expected = [text.upper() for text in read(project, "notes", split) if len(text.split()) >= 5]
        assert expected and read(project, "filtered", split) == expected
    assert project.facts("sources/filtered")["dropped"] == {"filter long_enough": 30}

    edit(project, "text.upper()", "text.lower()")
    assert project.build("sources/notes", "sources/filtered") == {"sources/filtered"}
    assert read(project, "filtered", "train")[0].islower()


@pytest.mark.slow
def test_they_run_in_the_reading_processes_too(project, monkeypatch):
    for number in range(3):
        write_jsonl(project.root / f"data/many/{number}.jsonl", [{"text": text} for text in stories(20, number)])
    monkeypatch.setattr(ingest, "POOL_BYTES", 0)
    monkeypatch.setattr(ingest, "BUNDLE_BYTES", 1)
    monkeypatch.setenv("LEHR_CORES", "2")
    project.set(sources={"filtered": {"path": "data/many", "validation": 0}}).build("sources/filtered")
    assert read(project, "filtered", "train") == [text.upper() for seed in range(3) for text in stories(20, seed)]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("1 / 0", r"ideas\.py, line \d+: shout fails on a document of .*notes\.jsonl that starts 'The"),
        ("text.split()", "shout in ideas.py must return text, True, False or None"),
        ("None", "hold no text. Left out: .*filter shout: 100"),
    ],
)
def test_a_faulty_filter_is_named(project, body, message):
    edit(project, "text.upper()", body)
    with pytest.raises(LehrError, match=message):
        project.build("sources/filtered")
