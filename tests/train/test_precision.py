"""Precisions, activation checkpointing and compiling."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from train.tiny import CONTEXT, assert_same, make_job, run, terminate
from tuning_helpers import steps_taken

from lehr.model import devices
from lehr.params.runtime import Runtime
from lehr.train import precision
from lehr.train.checkpoint.checkpointer import RunFolders
from lehr.train.loaders.feed import ShortFirstFeed
from lehr.train.loop import train
from lehr.train.ranks import Ranks
from lehr.train.step import Stepper


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return run(tmp_path_factory.mktemp("plain"))


@pytest.mark.parametrize(("native", "expected"), [(True, "bf16"), (False, "fp16")])
def test_auto_never_takes_emulation_for_bf16(monkeypatch, native, expected):
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation=True: native or including_emulation)
    assert precision.choose_precision("auto", torch.device("cuda"), 32) == expected


@pytest.mark.parametrize(("units", "width", "expected"), [(True, 96, "bf16"), (True, 64, "fp32"), (False, 768, "fp32")])
def test_a_cpu_takes_bf16_where_it_has_the_units_and_the_model_is_wide(monkeypatch, units, width, expected):
    monkeypatch.setattr(devices, "BF16_UNITS", units)
    assert precision.choose_precision("auto", torch.device("cpu"), width) == expected


@pytest.mark.parametrize("name", ["bf16", "fp16"])
def test_half_precision_follows_fp32_and_resumes_to_the_bit(tmp_path, plain, name):
    whole = run(tmp_path / "whole", precision=name)
    assert whole.losses != plain.losses
    assert whole.losses == pytest.approx(plain.losses, abs=0.02)
    assert whole.rows[3]["grad_norm"] == pytest.approx(plain.rows[3]["grad_norm"], rel=0.05)
    run(tmp_path / "cut", make_job(events={4: terminate}), precision=name)
    assert_same(run(tmp_path / "cut", precision=name).weights, whole.weights)


def test_the_scalers_overflows_are_no_divergence_and_its_scale_survives_a_resume(tmp_path):
    def steep(**more):
        job = make_job(guards={"max_skipped": 0}, **more)
        job.model.blocks[1].register_full_backward_pre_hook(lambda block, grads: (grads[0] * 2.0**17,))
        return job

    run(tmp_path, steep(events={1: terminate}), precision="fp16")
    result = run(tmp_path, steep(), precision="fp16")
    assert [row["loss_scale"] for row in result.rows[:3]] == [2**14, 2**13, 2**12]
    assert (result.facts["status"], result.facts["skipped_steps"]) == ("done", 0)
    assert 2 < result.facts["overflow_steps"] < 12


def test_gradients_that_no_scale_cures_are_a_divergence(tmp_path):
    job = make_job(30, guards={"max_skipped": 2})
    job.model.embed.weight.register_hook(lambda grad: grad * torch.nan)
    facts = run(tmp_path, job, precision="fp16").facts
    assert (facts["status"], facts["overflow_steps"], facts["skipped_steps"]) == ("diverged", 14, 3)


def test_a_run_may_change_its_precision_at_a_resume(tmp_path, plain):
    for step, name in [(3, "fp32"), (7, "fp16"), (11, "fp32")]:
        result = run(tmp_path, make_job(events={step: terminate}), precision=name)
    assert result.losses == pytest.approx(plain.losses, abs=0.02)


def test_activation_checkpointing_recomputes_and_changes_no_bit(tmp_path, plain):
    job, calls = make_job(), []
    job.model.blocks[0].mixer.register_forward_pre_hook(lambda *_: calls.append(1))
    assert_same(run(tmp_path, job, activation_checkpointing=True).weights, plain.weights)
    assert len(calls) == 2 * 12


@pytest.fixture
def backend(monkeypatch):
    """Chooses what torch.compile hands its graphs to, since a real compiler takes a minute."""
    real = torch.compile
    yield lambda name: monkeypatch.setattr(torch, "compile", lambda call, **more: real(call, backend=name, **more))
    torch._dynamo.reset()
    torch._dynamo.config.suppress_errors = False


def test_a_failing_compiler_falls_back_to_eager_with_a_warning(tmp_path, plain, backend, capsys):
    def broken(graph, inputs):
        raise OSError("no C++ compiler")

    backend(broken)
    result = run(tmp_path, compile=True)
    assert "torch.compile failed, so this run goes on without it" in capsys.readouterr().err
    assert not result.facts["runtime"]["compiled"]
    assert_same(result.weights, plain.weights)


def test_what_was_saved_compiled_goes_on_plain(tmp_path, plain, backend):
    graphs = []
    backend(lambda graph, inputs: graphs.append(graph) or graph)
    run(tmp_path, make_job(events={5: terminate}), compile=True)
    assert graphs
    assert run(tmp_path).losses == pytest.approx(plain.losses, abs=1e-4)


def test_a_run_that_starts_short_compiles_both_lengths_before_its_clock_starts(tmp_path, backend):
    job, compiled_at = make_job(), []
    backend(lambda graph, inputs: compiled_at.append((tmp_path / "train.jsonl").read_text()) or graph)
    job.feed = ShortFirstFeed(job.feed, CONTEXT // 2, 4)
    assert train(job, Runtime(compile=True, log_every=1), Ranks(), RunFolders(tmp_path))["runtime"]["compiled"]
    assert compiled_at
    assert not any(compiled_at)


def test_one_eager_rank_never_imports_the_compiler(tmp_path):
    script = (
        "import sys, pathlib; from train.tiny import *; run(pathlib.Path(sys.argv[1]), make_job(optimizer={}));"
        "print(sorted({'torch._dynamo', 'torch.distributed.tensor', 'fsspec', 'wandb'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, tmp_path]
    assert subprocess.check_output(command, cwd=Path(__file__).parent.parent, text=True) == "[]\n"


def test_gpus_are_told_apart_by_whole_words():
    names = [
        "Tesla T4",
        "NVIDIA H100 PCIe",
        "NVIDIA H100 80GB HBM3",
        "NVIDIA A100-SXM4-40GB",
        "NVIDIA L40",
        "Quadro T400",
    ]
    assert list(map(devices.data_sheet_flops, names)) == [65e12, 756e12, 989e12, 312e12, None, None]


def test_the_loss_scale_moves_as_torchs_own_does(monkeypatch):
    monkeypatch.setattr(precision, "_CALM_STEPS", 3)
    scaler = precision.LossScaler(torch.device("cpu"))
    scale, calm = scaler.scale.clone(), scaler.calm.clone()
    for overflow in "0001000000011000":
        scaler.update(torch.tensor(float(overflow)))
        torch._amp_update_scale_(scale, calm, torch.tensor(float(overflow)), 2.0, 0.5, 3)
        assert (scaler.scale, scaler.calm) == (scale, calm)


@pytest.mark.parametrize(("native", "timed"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_cpus_peak_is_timed_in_bf16_if_it_trains_so_and_has_the_units(monkeypatch, native, timed):
    monkeypatch.setattr(devices, "has_bf16", lambda device: native)
    monkeypatch.setattr(devices, "_measure_flops", lambda device, dtype, side: dtype)
    assert [devices.peak_flops(torch.device("cpu"), name) for name in ("bf16", "fp32")] == [timed, torch.float32]


@pytest.mark.parametrize(("expected", "extends"), [("fp32", False), ("bf16", False), ("bf16", True)])
def test_on_a_cpu_with_bf16_units_a_run_goes_on_as_it_began(sandbox, monkeypatch, expected, extends):
    sandbox.set(runs={"small": {"model": {"width": 96}}})
    if extends:  # It then borrows step 15 of a shorter run in fp32.
        sandbox.set(runs={"small": {"tokens": 2560}}, runtime={"precision": "fp32"}).build("models/small")
        sandbox.set(runs={"small": {"tokens": 5120}}, runtime={"precision": "auto"})
    monkeypatch.setattr(devices, "BF16_UNITS", expected == "bf16")
    unbroken = sandbox.copy(sandbox.root.with_name("unbroken"))
    unbroken.build("models/small")
    step = Stepper.step
    with monkeypatch.context() as killed, pytest.raises(ZeroDivisionError):
        killed.setattr(Stepper, "step", lambda self, at, *rest: step(self, at, *rest) if at < 16 else 1 / 0)
        sandbox.build("models/small")
    monkeypatch.setattr(devices, "BF16_UNITS", True)
    taken = steps_taken(monkeypatch)
    sandbox.build("models/small")
    assert taken[0] > 0
    assert sandbox.facts("models/small")["runtime"]["precision"] == expected
    assert sandbox.weights() == unbroken.weights()
