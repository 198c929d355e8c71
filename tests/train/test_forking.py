"""A job of one CPU process: torchrun forks its rank, and a small model is scored in the same job."""

import subprocess
import sys
import time

import psutil
import pytest
from helpers import HANG_SECONDS, Sandbox, write_jsonl

from lehr.pipeline.plan.build import make_plan

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="torchrun forks only on Linux")

PLUGIN = """
import atexit, os, signal
from pathlib import Path
from lehr import plugin

@plugin.objective
def watched(model, batch):
    atexit.register(Path("exited").write_text, os.environ["TORCHELASTIC_RUN_ID"])
    ACTION
"""
NOTE_IMPORTS = """
import os, sys

def note(event, arguments):
    if event == "import" and arguments[0] == "torch":
        with open("imports", "a") as file:
            print(os.getpid(), file=file)

sys.addaudithook(note)
"""


def command(stage):
    torchrun = ["torchrun", "--standalone", "--nproc-per-node", "1"]
    return [sys.executable, "-m", "lehr.launch", *torchrun, "-m", "lehr.stage", stage]


@pytest.mark.slow
def test_a_small_model_costs_one_import_of_torch_and_its_bits_stay_the_same(tmp_path):
    # The evaluation has one thread, and so fewer than the training.
    forked, plain = (Sandbox(tmp_path / name).set(runtime={"threads": "auto"}) for name in ("forked", "plain"))
    for sandbox in (forked, plain):
        sandbox.build("gates/models/small")
    for stage in ("models/small", "evals/small"):
        plain.run(sys.executable, "-m", "lehr.stage", stage)

    (tmp_path / "sitecustomize.py").write_text(NOTE_IMPORTS)
    path = f"{tmp_path}:{forked.environment()['PYTHONPATH']}"
    forked.run(*command("models/small"), PYTHONPATH=path)
    assert not (forked.results / "evals/small").exists()  # Only its own job may write there.
    assert forked.run(*command("evals/small"), PYTHONPATH=path) == ""  # To the user, these scores are fresh.
    assert forked.run(*command("evals/small"), PYTHONPATH=path) == "evals/small: cached\n"
    assert len(set((forked.root / "imports").read_text().split())) == 1

    assert forked.weights() == plain.weights()
    scored, expected = (sandbox.read("evals/small/manifest.json") for sandbox in (forked, plain))
    for key in ("fingerprint", "code", "files"):
        assert scored[key] == expected[key]


@pytest.mark.slow
def test_training_succeeds_when_its_model_cannot_be_scored_yet(sandbox):
    write_jsonl(sandbox.root / "data/other.jsonl", [{"text": f"Text {number}."} for number in range(50)])
    sandbox.build("gates/models/small")
    sandbox.set(sources={"other": {"path": "data/other.jsonl"}}).build("sources/notes")
    assert "error" not in sandbox.run(*command("models/small"))
    assert "evals/small" in sandbox.build("evals/small")


def test_only_a_brief_evaluation_follows_its_training(sandbox):
    question = {"task": "generate", "path": "data/pairs.jsonl", "prompt": "{prompt}", "answer": "{completion}"}
    sandbox.set(
        runs={"vast": {"model": {"layers": 48, "width": 4096, "heads": 32}}, "asked": {}},
        evals={"answers": question | {"models": ["asked"]}},
    )
    specs = make_plan(sandbox.project).specs
    assert [specs[f"models/{name}"].follow_up for name in ("small", "vast", "asked")] == ["evals/small", None, None]


def failing(sandbox, action):
    """Launch a run whose objective does this, and return what the job printed."""
    (sandbox.root / "ideas.py").write_text(PLUGIN.replace("ACTION", action))
    sandbox.set(plugins=["ideas.py"], runs={"small": {"objective": "watched"}}).build("gates/models/small")
    return sandbox.run(*command("models/small"), ok=False)


@pytest.mark.slow
def test_a_plugins_exit_handlers_run_in_a_rank_of_torchrun(sandbox):
    output = failing(sandbox, "raise ValueError('a slip')")
    assert output.count("ValueError: a slip") == 1
    assert (sandbox.root / "exited").read_text()


@pytest.mark.slow
def test_a_killed_rank_is_one_line(sandbox):
    (line,) = failing(sandbox, "os.kill(os.getpid(), signal.SIGKILL)").splitlines()
    assert line.startswith("error: models/small: a rank was ended by SIGKILL")


@pytest.mark.slow
def test_nothing_outlives_a_killed_launcher(sandbox):
    sandbox.set(defaults={"tokens": "100M"}).build("gates/models/small")
    job = psutil.Popen(command("models/small"), cwd=sandbox.root, env=sandbox.environment(), stdout=subprocess.DEVNULL)
    while not any(log.stat().st_size for log in sandbox.root.glob(".work/*/partial/train.jsonl")):
        assert job.poll() is None
        time.sleep(0.05)
    descendants = job.children(recursive=True)
    job.kill()
    job.wait()
    assert len(descendants) == 2
    deadline = time.monotonic() + HANG_SECONDS
    while any(map(is_alive, descendants)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
