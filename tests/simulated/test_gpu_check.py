"""`lehr gpu-check` on simulated devices. Their timings mean nothing, and torch.compile is switched off there."""

import json
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from unittest import mock

import pytest
from simulated.cards import H100, MAC, T4
from simulated.process import ONE_WORKER, environment, on_device

from lehr.commands.gpu_check.command import TIMINGS


def gpu_check(card, folder, *arguments):
    command = [sys.executable, "-m", "lehr", "gpu-check", "--small", "--minutes", "120", *arguments]
    variables = os.environ | environment(card, folder) | {"OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


@pytest.mark.slow
def test_the_whole_check_finds_only_that_nothing_compiles(tmp_path):
    """One worker is enough for the timings: `test_every_preset_is_timed` has them all."""
    done = gpu_check(H100, tmp_path, "--profile", "--only", "paths,compiled,parallel,study,t4")
    assert (done.returncode, done.stderr) == (1, "error: 2 of the checks failed or timed out.\n"), done.stdout
    text = (tmp_path / "gpu-check.json").read_text()
    written = json.loads(text)
    assert (written["machine"]["name"], written["machine"]["device"]) == (H100.name, "cuda")
    assert str(tmp_path) not in text

    results = written["results"]
    assert len(done.stdout.splitlines()) == 1 + len(results) + 2
    failed = {result["check"]: result["detail"] for result in results if result["status"] == "failed"}
    assert failed == dict.fromkeys(["compiled", "compiled, with checkpointing"], "it fell back to eager")
    skipped = {result["check"] for result in results if result["status"] == "skipped"}
    assert skipped - {"ternary weights, with Triton"} == {"DDP", "FSDP"}
    (study,) = (result["figures"] for result in results if result["part"] == "study")
    assert study["steps"] == 60  # `--small` overrides a length that the run sets for itself.
    assert [result["status"] for result in results if result["part"] == "t4"] == ["ok", "ok"]


def run_checks(watch, part, scratch):
    """What a worker does, in the simulation's own process."""
    from lehr.commands.gpu_check import worker
    from lehr.commands.gpu_check.processes import Options

    options = Options(watch.device.type, compile=False, profile=True, small=True)
    with mock.patch.dict(os.environ):
        return {name: check() for name, check in worker._checks(part, options, scratch).items()}


@pytest.mark.slow
@pytest.mark.parametrize("part", ["machine", "paths", "parallel", "study"])
def test_apples_gpu_passes_every_check(part, tmp_path):
    for name, result in on_device(MAC, run_checks, part, tmp_path).items():
        assert result.status == ("skipped" if part == "parallel" or "Triton" in name else "ok"), result


@pytest.mark.slow
@pytest.mark.parametrize("part", TIMINGS)
@pytest.mark.parametrize("card", [H100, MAC], ids=["H100", "Mac"])
def test_every_preset_is_timed(card, part, tmp_path):
    speed, profile = on_device(card, run_checks, part, tmp_path).values()
    assert (speed.figures["mfu"] > 0, speed.figures["compiled"], profile.status) == (True, False, "ok")


def describe(watch, device):
    from lehr.commands.gpu_check import worker

    return worker.describe(device)


@pytest.mark.parametrize(("device", "seen"), [("cuda:1", "up to cuda:0"), ("mps", "no Apple GPU")])
@ONE_WORKER
def test_a_device_that_is_not_there_is_named(device, seen):
    result = on_device(T4, describe, device)
    assert result.is_failure and f"--device is {device}" in result.detail and seen in result.detail


def check_with_sync_debug_mode(watch, reads_the_loss):
    """Has the simulation warn of each wait, as CUDA's sync debug mode does."""
    import torch

    from lehr.commands.gpu_check import paths
    from lehr.train.ranks import Ranks
    from lehr.train.step import Stepper

    modes, step = ["default"], Stepper.step

    def wait(cause):
        if modes[-1] == "warn":
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)

    def impatient_step(self, *arguments):
        figures = step(self, *arguments)
        if reads_the_loss:
            figures["loss"].item()
        return figures

    watch.wait = wait
    debug_mode = mock.patch.object(torch.cuda, "set_sync_debug_mode", modes.append)
    with debug_mode, mock.patch.object(Stepper, "step", impatient_step):
        outcome = paths.check_training(paths.CASES["fp32"], Ranks(device=watch.device))
    return outcome.status, outcome.figures["host_waits_a_step"], modes[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("reads_the_loss", "status", "waits"), [(False, "ok", 0), (True, "failed", 1)])
def test_a_host_wait_fails_a_path(reads_the_loss, status, waits):
    assert on_device(H100, check_with_sync_debug_mode, reads_the_loss) == (status, waits, "default")


def time_shrunk(watch, part, context, sequences):
    from lehr.commands.gpu_check.processes import Options
    from lehr.commands.gpu_check.timing import Timing

    timed = Timing(part, watch.device, Options(compile=False, small=True))
    timed.runtime = timed.runtime.model_copy(update={"precision": "fp32", "peak_flops": 1e12})
    timed.shape, timed.sequences = timed.shape.model_copy(update={"context": context}), sequences
    timed.goal = Timing(part, watch.device, Options()).goal
    outcome = timed.speed()
    return outcome.status, outcome.detail, outcome.figures


@ONE_WORKER
def test_a_timing_backs_off_and_shows_the_goal_on_an_h100():
    status, detail, figures = on_device(replace(H100, memory=2_000_000), time_shrunk, "gpt2", 32, 16)
    assert status == "ok"
    assert figures["micro_batch"] in (1, 2, 4, 8)
    assert figures["memory"] <= 2_000_000
    assert "(goal 45%)" in detail


@pytest.mark.slow
@pytest.mark.parametrize("part", ["gpt2", "llama"])
@pytest.mark.parametrize(("memory", "context"), [(100_000, 32), (2_000_000, 1024)], ids=["weights", "one sequence"])
def test_what_does_not_fit_is_no_failure(part, memory, context):
    assert on_device(replace(T4, memory=memory), time_shrunk, part, context, 2)[0] == "too large"
