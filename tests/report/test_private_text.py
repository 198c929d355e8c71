"""What goes to git holds no text and no file name from the user's data. The terminal and the dashboard do."""

import json

import pytest
from helpers import Sandbox, stories, write_jsonl
from typer.testing import CliRunner

from lehr.cli import app

SHOWN_LOCALLY = ("canaryprompt", "canaryreply", "canarysystem", "canarypairs", "canaryquestion", "canaryanswer")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    sandbox = Sandbox(tmp_path_factory.mktemp("private") / "project")
    data = sandbox.root / "data"
    (data / "canaryfolder").mkdir()
    for number, story in enumerate(stories(30, sentences=12)):
        (data / f"canaryfolder/canaryfile{number}.txt").write_text(story.replace("The", "canarytext"))
    (data / "canaryfolder/canarybinary.bin").write_bytes(bytes(range(256)))
    (data / "canaryfolder/.canaryhidden").write_text("hidden")
    rows = [{"canaryfield": f"canaryprompt {number}", "completion": f"canaryreply {number}"} for number in range(60)]
    write_jsonl(data / "canarypairs.jsonl", [*rows, {"canaryfield": "canarylong " * 500, "completion": "x"}])
    quiz = [{"q": f"canaryquestion {number}?", "answer": f"canaryanswer {number}"} for number in range(12)]
    write_jsonl(data / "canaryquiz.jsonl", quiz)

    tuning = {"from": "small", "pairs": "data/canarypairs.jsonl", "prompt": "canarytemplate {canaryfield}"}
    tuning |= {"chat": True, "replies": 1}
    sandbox.set(
        sources={"notes": {"path": "data/canaryfolder"}},
        runs={"small": {"model": {"context": 128}}},
        sft={name: tuning | {"system": f"canarysystem {name}"} for name in ("one", "other")},
        evals={"quiz": {"task": "generate", "path": "data/canaryquiz.jsonl", "prompt": "{q}", "max_tokens": 3}},
        report={"prompts": ["canarytext"]},
    ).build()
    return sandbox


def test_no_file_for_git_or_for_a_paper_holds_the_users_text(project):
    files = [*project.results.glob("*.*"), *project.results.glob("tables/*"), *project.results.glob("figures/*.svg")]
    leaking = {file.name for file in files if b"canary" in file.read_bytes()}
    assert leaking == {"dashboard.html", "manifest.json"}
    assert all(f"/results/{name}\n" in (project.root / ".gitignore").read_text() for name in leaking)


def test_settings_that_are_hidden_still_tell_models_apart(project):
    summary = project.read("summary.json")
    one, other = (summary["models"][name]["settings"] for name in ("one", "other"))
    assert one["pairs"] == other["pairs"] and one["system"] != other["system"]
    assert "sft.system" in [comparison["factor"] for comparison in summary["comparisons"]]
    assert (summary["models"]["small"]["samples"], summary["models"]["one"]["against_parent"]["replies"]) == ([], [])


def test_the_terminal_and_the_dashboards_show_it(project, tmp_path, monkeypatch):
    monkeypatch.chdir(project.root)

    def drawn(*summaries):
        CliRunner().invoke(app, ["dashboard", *summaries, "-o", str(tmp_path / "page.html")], catch_exceptions=False)
        return (tmp_path / "page.html").read_text()

    assert "canaryprompt" in project.facts(".")["message"]
    for page in ((project.results / "dashboard.html").read_text(), drawn(), drawn("workspace")):
        assert [word for word in SHOWN_LOCALLY if word not in page] == []

    # Another commit's summary does not get this one's text.
    (tmp_path / "manifest.json").write_bytes((project.results / "manifest.json").read_bytes())
    (tmp_path / "summary.json").write_text(json.dumps(project.read("summary.json") | {"may_vary": ["seed"]}))
    assert "canary" not in drawn(str(tmp_path))
