"""`lehr status`, `lehr generate` and `lehr dashboard`, while a model trains and after it has been stopped."""

import contextlib
import threading
import time

import pytest
import torch
from helpers import Sandbox
from safetensors.torch import load_file

import lehr
from lehr.commands.preview import load_newest
from lehr.commands.status import status_text, summary_so_far
from lehr.console import Progress
from lehr.errors import LehrError
from lehr.train.step import Stepper

TUNED = {"tuned": {"from": "small", "pairs": "data/pairs.jsonl", "chat": False, "checkpoint_every": 2, "epochs": 3}}


def during(monkeypatch, name, step, action):
    """Call an action just before a model's step."""
    real = Stepper.step

    def step_with_action(self, number, *rest):
        if (self.job.name, number) == (name, step):
            action()
        return real(self, number, *rest)

    monkeypatch.setattr(Stepper, "step", step_with_action)


def cells(text, model):
    line = next(line for line in text.splitlines() if line.startswith(f"{model} "))
    return [cell.strip() for cell in line.split("  ") if cell]


def test_status_and_the_summary_follow_a_run(sandbox, monkeypatch):
    sandbox.set(runs={"first": {"tokens": 1280}, "small": {"eval_every": 1280}}, sft=TUNED).build("evals/first")
    seen = []
    during(
        monkeypatch, "small", 25, lambda: seen.extend([status_text(sandbox.project), summary_so_far(sandbox.project)])
    )
    sandbox.build()
    status, summary = seen[0], seen[1].model_dump()
    score = sandbox.rows("small")[19]["evals"]["notes"]
    _, state, steps, _, validation, _, time_left = cells(status, "small")
    assert (state, steps, validation) == ("training", "20 of 40", f"{score:.3f} at step 20") and ":" in time_left
    finished = sandbox.read("summary.json")["models"]
    assert cells(status, "first") == ["first", "done", "10", f"{finished['first']['bpb']:.3f}"]
    assert cells(status, "tuned") == ["tuned", "waiting"]
    assert (
        summary["models"].keys() == {"first", "small"} and summary["models"]["first"]["bpb"] == finished["first"]["bpb"]
    )
    assert (summary["models"]["small"]["status"], summary["models"]["small"]["tokens"]) == ("training", 2560)
    assert "everything is built" in status_text(sandbox.project) and summary_so_far(sandbox.project) is None


def test_generate_has_a_running_model_save_and_leaves_its_result_alone(sandbox, tmp_path, monkeypatch):
    alone = Sandbox(tmp_path / "alone").set(runs={"small": {"branch_points": [1280, 1664]}})
    alone.build("models/small")
    speakers = []
    asker = threading.Thread(target=lambda: speakers.append(load_newest(sandbox.project, "small", "cpu", ())))

    def ask():
        asker.start()
        while not list(sandbox.project.work.glob("*/save-request")):
            time.sleep(0.01)

    during(monkeypatch, "small", 12, ask)
    during(monkeypatch, "small", 13, asker.join)
    sandbox.build("models/small")
    assert sandbox.weights() == alone.weights()
    at_step_13 = next(alone.results.glob("models/small/checkpoints/step-00000013-*/model.safetensors"))
    torch.testing.assert_close(speakers[0].model.state_dict(), load_file(at_step_13), rtol=0, atol=0)


def test_a_stopped_fine_tune_speaks_as_its_export_of_that_step_does(sandbox, monkeypatch):
    tuned = {"tuned": TUNED["tuned"] | {"method": "lora", "snapshot_every": 4}}
    sandbox.set(sft=tuned, exports={"early": {"from": "tuned", "at": 4, "dtype": "fp32"}})
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        during(patch, "tuned", 5, lambda: 1 / 0)
        sandbox.build("models/tuned")
    assert cells(status_text(sandbox.project), "tuned")[1] == "stopped"
    assert "Wrote dashboard.html" in sandbox.lehr("dashboard")
    with contextlib.chdir(sandbox.root):
        early = load_newest(sandbox.project, "tuned", "cpu", ())
    sandbox.build("exports/early")
    ids = torch.arange(12)[None]
    exported = lehr.load(sandbox.results / "exports/early")
    torch.testing.assert_close(early.model.logits(ids), exported.model.logits(ids), atol=1e-4, rtol=0)


def test_a_model_that_saved_nothing_says_so(sandbox, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        during(patch, "small", 3, lambda: 1 / 0)
        sandbox.build("models/small")
    with pytest.raises(LehrError, match="small has saved no weights yet"):
        load_newest(sandbox.project, "small", "cpu", ())


def test_progress_shows_the_latest_validation_score(sandbox, monkeypatch):
    details = []
    monkeypatch.setattr(Progress, "update", lambda self, done, detail="": details.append(detail))
    sandbox.set(runs={"small": {"eval_every": 2560}}).build("models/small")
    score = sandbox.rows("small")[19]["evals"]["notes"]
    assert next(detail for detail in details if detail.startswith("step 30/")).endswith(f"validation {score:.3f}")
