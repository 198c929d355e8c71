"""The shipped params.yaml, shrunk, through the real engine and launcher on a machine that seems to have a GPU."""

import json

import pytest
from helpers import REPOSITORY, Sandbox
from simulated.cards import T4
from simulated.process import environment, reports

from lehr.params.load import read_yaml


@pytest.mark.slow
def test_the_default_study_runs_on_a_simulated_gpu(tmp_path):
    # A cooldown is launched as a run is, and test_stages has one on each card. Each job costs two imports of torch.
    sandbox = Sandbox(tmp_path / "project", read_yaml(REPOSITORY / "params.yaml")).set(cooldowns=None)
    sandbox.set(runtime={"accelerator": "gpu"})  # Or such brief work stays on the CPU.
    output = sandbox.lehr("smoke", **environment(T4, tmp_path / "machine"))
    assert "The smoke run passed" in output and "on GPU 0" in output

    results = sandbox.root / ".smoke/results"
    models = json.loads((results / "summary.json").read_text())["models"]
    assert {model["kind"] for model in models.values()} == {"run", "sft"}
    for name, model in models.items():
        runtime = json.loads((results / f"models/{name}/manifest.json").read_text())["facts"]["runtime"]
        assert (model["status"], runtime["device"], runtime["precision"]) == ("done", T4.name, "fp16")
    assert (results / "exports/tuned/model.gguf").stat().st_size

    kernels = {
        each["command"][-1]: set(each["attention"]) for each in reports(tmp_path / "machine") if each["launches"]
    }
    assert kernels == {f"{kind}/{name}": {"efficient"} for kind in ("models", "evals") for name in models}
