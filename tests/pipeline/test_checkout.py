"""lehr's own checkout is a project too. `make` must leave it clean, and DVC's experiments must still work in it."""

import shutil

from helpers import REPOSITORY

from lehr.params.load import read_yaml
from lehr.pipeline import engines


def results_that_git_sees(sandbox):
    return set(sandbox.run("git", "ls-files", "--others", "--exclude-standard", "results").split())


def test_git_ignores_all_results_until_dvc_needs_its_metrics_and_plots(sandbox, monkeypatch):
    shutil.copy(REPOSITORY / ".gitignore", sandbox.root)
    sandbox.build()
    assert results_that_git_sees(sandbox) == set()

    monkeypatch.setattr(engines, "in_checkout", lambda root: True)
    engines.plan_for_dvc(sandbox.project)
    outputs = read_yaml(REPOSITORY / "dvc.yaml")["stages"]["report"]["outs"]
    uncached = {path for output in outputs if isinstance(output, dict) for path in output}
    assert results_that_git_sees(sandbox) == uncached
