"""An edit of a file of plug-ins reruns what uses the edited code, and nothing else."""

import shutil

import pytest
from helpers import Sandbox
from plugin_helpers import edit, with_ideas

from lehr.errors import LehrError
from lehr.pipeline.engines import plan_for_dvc
from lehr.pipeline.runner import run_stage
from lehr.registry.source_hash import code_lines

STUDY = {
    "defaults": {"tokens": 1280},
    "runs": {"conv": {"model": {"mixer": "ShortConv"}}, "lion": {"optimizer": {"rule": "Lion"}}},
}
OF_CONV = {"models/conv", "evals/conv", "report"}
CHANGE = ("return self.out(self.conv", "return 2 * self.out(self.conv")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    sandbox = with_ideas(Sandbox(tmp_path_factory.mktemp("reruns") / "project")).set(**STUDY)
    sandbox.build()
    return sandbox


@pytest.fixture
def project(built, tmp_path):
    return Sandbox(shutil.copytree(built.root, tmp_path / "copy"), built.params, fill=False)


def stale_models(sandbox):
    statuses = sandbox.statuses()
    return {stage for stage, status in statuses.items() if stage.startswith("models/") and status.state != "cached"}


def test_only_the_users_of_the_edited_plugin_rerun(project):
    before = project.weights()
    edit(project, *CHANGE)
    assert project.statuses()["models/conv"].why == "the code of model.mixer changed"
    assert project.build() == OF_CONV
    assert {name for name, weights in project.weights().items() if weights != before[name]} == {"conv"}
    edit(project, *reversed(CHANGE))
    assert project.build() == set() and project.weights() == before


def test_comments_line_ends_a_new_file_name_and_written_defaults_rerun_nothing(project):
    edit(project, "class Lion:\n", 'class Lion:  # Chen et al. 2023.\n    """Signs of momentum."""\n\n')
    text = (project.root / "ideas.py").read_text() + "\n\n@plugin.text_filter\ndef new(text):\n    return text\n"
    (project.root / "my ideas.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
    project.set(plugins="my ideas.py", runs={"conv": {"model": {"mixer": {"name": "ShortConv", "kernel": 4}}}})
    assert project.build() == set()


def test_code_that_a_plugin_may_use_counts_as_its_own(project):
    (project.root / "parts").mkdir()
    (project.root / "parts/sizes.py").write_text("from .base import GAIN\n")
    (project.root / "parts/base.py").write_text("GAIN = 1\n")
    edit(project, "from lehr import plugin", "from lehr import plugin\nfrom parts.sizes import GAIN")
    edit(project, "self.out = nn.Linear(shape.width, shape.width, bias=False)", "self.out = SquaredRelu(shape)")
    assert stale_models(project) == {"models/conv", "models/lion"}
    project.build("models/conv", "models/lion")
    edit(project, "F.relu", "F.gelu")
    assert stale_models(project) == {"models/conv"}
    edit(project, "1", "2", file="parts/base.py")
    assert stale_models(project) == {"models/conv", "models/lion"}


def test_an_edit_between_the_plan_and_the_stage_is_not_filed_under_the_old_code(project):
    plan_for_dvc(project.set(runs={"conv": {"seed": 5}}).project)
    edit(project, *CHANGE)
    with pytest.raises(LehrError, match=r"ShortConv in ideas\.py has changed.*Run the pipeline again"):
        run_stage(project.project, "models/conv")


def test_spaces_in_a_string_and_code_beside_a_docstring_are_code():
    assert code_lines('A = """x \n\ny"""  # Why.\n') == {1: 'A = """x ', 2: "", 3: 'y"""'}
    assert code_lines('def f(): "Doc."; return 1\n"Doc."\n') == {1: 'def f(): "Doc."; return 1'}


@pytest.mark.slow
def test_under_both_engines_and_in_experiments(project):
    """The engines stop after the training. What follows from a new model is no matter of plug-ins."""

    def retrained(engine, *arguments):
        before = project.builds()
        engine(*arguments)
        return {stage for stage in project.built_since(before) if not stage.startswith("evals/")}

    edit(project, *CHANGE)
    assert retrained(project.snakemake, "--until", "pretrain") == {"models/conv"}
    assert retrained(project.dvc, "repro", "pretrain") == set()
    project.commit()
    edit(project, "2 * self.out", "3 * self.out")
    setting = "runs.lion.optimizer.rule={name: Lion, lr: 0.002}"
    assert retrained(project.dvc, "exp", "run", "pretrain", "-S", setting) == {"models/conv", "models/lion"}
    assert max(row["lr"] for row in project.rows("lion")) == pytest.approx(0.002)
    edit(project, "3 * self.out", "4 * self.out")
    assert retrained(project.dvc, "exp", "run", "pretrain", "--temp") == {"models/conv"}
