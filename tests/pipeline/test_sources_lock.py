"""sources.lock loses nothing by planning, and never calls changed data fresh."""

import errno
import json
from pathlib import Path

import pytest
from helpers import stories, write_jsonl

from lehr.data.corpus.parts import documents
from lehr.errors import LehrError
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.stage_status import stage_statuses


def write_notes(sandbox, count):
    write_jsonl(sandbox.root / "data/notes.jsonl", [{"text": text} for text in stories(count)])


def held_out_bytes(sandbox):
    sandbox.build("sources/notes")
    return sum(map(len, documents(sandbox.results / "sources/notes", "validation")))


def test_planning_an_edit_and_undoing_it_leaves_everything_cached(sandbox):
    sandbox.set(sources={"notes": {"validation": "5KB"}}).build("sources/notes")
    write_notes(sandbox, 400)  # A share measured now would differ.
    sandbox.build("sources/notes")
    sandbox.set(sources={"notes": {"validation": "9KB"}}).statuses()
    assert sandbox.set(sources={"notes": {"validation": "5KB"}}).statuses()["sources/notes"].state == "cached"


def test_a_held_out_size_stays_that_size_when_max_bytes_changes(sandbox):
    write_notes(sandbox, 2000)
    for max_bytes in ("20KB", "400KB", None):
        sandbox.set(sources={"notes": {"validation": "5KB", "max_bytes": max_bytes}})
        assert held_out_bytes(sandbox) == pytest.approx(5000, rel=0.25)


def test_a_share_that_the_first_release_locked_stands_for_the_max_bytes_that_it_was_built_with(sandbox):
    write_notes(sandbox, 2000)
    sandbox.set(sources={"notes": {"validation": "5KB", "max_bytes": "20KB"}}).build("sources/notes")
    lock_file = sandbox.root / "sources.lock"
    lock = json.loads(lock_file.read_text())
    (name,) = [name for name in lock["paths"] if name.startswith("validation of")]
    lock["paths"][name.partition(", within")[0]] = {"share": lock["paths"].pop(name)["share"]}
    for first_edit in ("20KB", "400KB"):
        lock_file.write_text(json.dumps(lock | {"format": 1}))
        planned = sandbox.set(sources={"notes": {"max_bytes": first_edit}}).statuses()["sources/notes"].spec
        assert (planned.settings["validation"] < 0.05) == (first_edit == "400KB")
        assert sandbox.set(sources={"notes": {"max_bytes": "20KB"}}).statuses()["sources/notes"].state == "cached"


def test_a_dangling_link_is_an_error_and_hides_no_new_file(sandbox):
    write_jsonl(sandbox.root / "texts/a.jsonl", [{"text": text} for text in stories(50)])
    sandbox.set(sources={"notes": {"path": "texts"}}).build("sources/notes")
    write_jsonl(sandbox.root / "texts/b.jsonl", [{"text": text} for text in stories(50, seed=1)])
    (sandbox.root / "texts/c.jsonl").symlink_to("nowhere")
    with pytest.raises(LehrError, match=r"sources\.notes\.path: .*c\.jsonl cannot be read"):
        sandbox.statuses()


def test_an_edit_is_noticed_on_a_full_disk(sandbox, monkeypatch):
    sandbox.build("sources/notes")
    write_notes(sandbox, 201)

    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_text", full)
    assert stage_statuses(sandbox.project, make_plan(sandbox.project))["sources/notes"].state == "to run"
