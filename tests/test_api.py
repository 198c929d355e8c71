import json
import re

import pytest
from helpers import REPOSITORY, TINY

import lehr
from lehr.data.corpus.parts import documents


def test_the_documented_api_is_the_one_that_imports():
    table = (REPOSITORY / "docs/formats.md").read_text().partition("## The Python API")[2]
    first_cells = " ".join(re.findall(r"^\| (`.*?) \|", table, re.MULTILINE))
    assert set(re.findall(r"`(\w+)", first_cells)) == set(lehr.__all__)
    assert all(callable(getattr(lehr, name)) for name in lehr.__all__)


def test_help_imports_nothing_heavy(sandbox):
    script = "import sys, lehr.cli; assert not {'torch', 'numpy', 'pydantic', 'rich'} & set(sys.modules)"
    sandbox.run("python", "-c", script)


def test_score_and_results_agree_with_the_pipeline(sandbox):
    sandbox.set(runs={"fast": {"optimizer": {"lr": 0.04}}}).build()
    table = lehr.results(sandbox.root)
    assert table["optimizer.lr"].to_dict() == {"small": 0.02, "fast": 0.04} and "model.width" not in table
    held_out = documents(sandbox.results / "sources/notes", "validation")
    figures = lehr.score(sandbox.results / "models/fast", held_out)
    assert (figures["bpb"], figures["stderr"]) == pytest.approx(tuple(table.loc["fast", ["bpb", "bpb_stderr"]]))
    with pytest.raises(lehr.LehrError, match="must be a string"):
        lehr.score(sandbox.results / "models/fast", sandbox.root / "data/notes.jsonl")


def test_build_replaces_no_params_that_a_user_wrote_and_raises_the_pipeline_s_error(sandbox, tmp_path):
    with pytest.raises(lehr.LehrError, match=r"was not written by lehr\.build"):
        lehr.build(sandbox.root, TINY)
    with pytest.raises(lehr.LehrError, match=r"no file matches 'data/notes\.jsonl'"):
        lehr.build(tmp_path / "new", TINY)


@pytest.mark.slow
def test_the_notebook_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = {}
    for cell in json.loads((REPOSITORY / "docs/notebook.ipynb").read_text())["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "code" and not source.startswith("%pip"):
            exec(source, names)
    assert names["table"]["bpb"].idxmin() == names["summary"]["best"]["model"] == "counted"
    assert names["familiar"]["bpb"] < names["foreign"]["bpb"]
    assert "counted: trained on" in capsys.readouterr().out
