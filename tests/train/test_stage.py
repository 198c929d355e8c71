"""Runs, cooldowns and phases, from params.yaml."""

import pytest
from helpers import Sandbox
from safetensors.numpy import load_file

from lehr.errors import LehrError

SHORT = {"defaults": {"tokens": 1920}, "runs": {"small": {"branch_points": [640]}}}


def test_a_cooldown_has_the_bits_of_a_run_scheduled_that_way_in_another_project(sandbox, tmp_path):
    sandbox.set(**SHORT, cooldowns={"short": {"from": "small", "at": 640, "tokens": 384}}).build("models/short")
    other = Sandbox(tmp_path / "other")
    other.set(defaults={"tokens": 1024, "schedule": {"decay": 384}}, runs={"small": {"branch_points": []}})
    other.build("models/small")
    assert sandbox.weights()["short"] == other.weights()["small"]


def test_a_phase_changes_all_but_its_frozen_parts(sandbox):
    phases = {
        "later": {"from": "small", "freeze": ["embed", "blocks.0.mixer"]},
        "ice": {"from": "small", "freeze": ["embed", "blocks", "norm", "head"]},
    }
    sandbox.set(**SHORT, phases=phases).build("models/later")
    before, after = (load_file(sandbox.results / f"models/{name}/model.safetensors") for name in ("small", "later"))
    unchanged = {name for name in before if (before[name] == after[name]).all()}
    assert unchanged == {name for name in before if name.startswith(("embed.", "blocks.0.mixer."))} != set()
    with pytest.raises(LehrError, match="nothing to train"):
        sandbox.build("models/ice")
