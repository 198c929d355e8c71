"""Training steps on each simulated card: the CPU's losses, no waiting host, and no quadratic attention kernel."""

import os
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
from simulated.cards import CARDS, H100, MAC, NVIDIA, T4
from simulated.process import ONE_WORKER, on_device
from train.tiny import make_job, run, terminate

from lehr.commands.init import presets
from lehr.errors import LehrError
from lehr.inference.speaker import usable_device
from lehr.model import devices
from lehr.params.load import check_params, read_yaml
from lehr.params.runtime import Runtime
from lehr.train.ranks import Ranks
from lehr.train.step import Stepper

pytestmark = ONE_WORKER
STEPS = 3
SMALL = {"width": 32, "heads": 2, "context": 8, "window": 4, "modes": 4, "chunk": 4}


def preset_architectures():
    """The first run of each preset, with all its kinds of parts and its optimiser, at a small size."""
    found = {}
    for name, file in presets().items():
        for entry in list(check_params(read_yaml(file)).runs.values())[:1]:
            kept = {"pattern", "qk_norm", "tied_embeddings", "weights", "experts", "expert_passes", "codebook"}
            shape = entry.model.model_dump(include=kept, exclude_defaults=True)
            shape |= SMALL | {"layers": max(2, len(entry.model.pattern))}
            job = {"shape": shape, "optimizer": entry.optimizer.model_dump(exclude_defaults=True, exclude={"lr"})}
            if job not in found.values():
                found[name] = job
    return found


JOBS = preset_architectures() | {
    "grouped queries": {"shape": SMALL | {"heads": 4, "kv_heads": 2}},
    "grouped queries in a window": {"shape": SMALL | {"kv_heads": 1, "pattern": "W"}},
    "heads of six channels": {"shape": SMALL | {"width": 24, "heads": 4, "kv_heads": 2}},
    "checkpointed": {"shape": SMALL | {"pattern": "AL"}, "runtime": {"activation_checkpointing": True}},
    "fp32 grouped queries": {"shape": SMALL | {"kv_heads": 1}, "runtime": {"precision": "fp32"}},
}


def stepper_on(device, name):
    job = make_job(optimizer=JOBS[name].get("optimizer", {}), shape=JOBS[name]["shape"], sequences=4)
    stepper = Stepper(job, Runtime(micro_batch=2, **JOBS[name].get("runtime", {})), Ranks(device=device))
    stepper.prepare(0, 0)
    return stepper


@cache
def cpu_losses(name):
    stepper = stepper_on(torch.device("cpu"), name)
    return [float(stepper.step(step, 0.5, 0)["loss"]) for step in range(STEPS)]


def train_steps(watch, name):
    stepper = stepper_on(watch.device, name)
    kernels = set(watch.attention)
    watch.clear()
    losses = [stepper.step(step, 0.5, 0)["loss"] for step in range(STEPS)]
    waits = dict(watch.waits)
    return {"losses": torch.stack(losses).tolist(), "waits": waits, "kernels": kernels | set(watch.attention)}


# `make test` takes the card with the fewest kernels, and `make test-slow` the others.
@pytest.mark.parametrize("name", JOBS)
@pytest.mark.parametrize("card", [pytest.param(card, marks=() if card == "T4" else pytest.mark.slow) for card in CARDS])
def test_steps_follow_the_cpu_without_waiting_or_the_math_kernel(card, name):
    seen, shape = on_device(CARDS[card], train_steps, name), JOBS[name]["shape"]
    # One ternary weight that rounds the other way moves a tiny model's loss a long way.
    assert seen["losses"] == pytest.approx(cpu_losses(name), abs=0.1 if "weights" in shape else 0.01)
    assert "math" not in seen["kernels"]
    assert bool(seen["kernels"]) == bool(set(shape.get("pattern", "A")) & set("AW"))
    if card in NVIDIA:
        assert seen["waits"] == {}


def train_in_loop(watch, folder, job=None, **runtime):
    devices.claim(watch.device)
    result = run(folder, make_job(**job or {}), Ranks(device=watch.device), **runtime)
    return {"losses": result.losses, "facts": result.facts, "waits": dict(watch.waits)}


def test_the_loop_waits_once_a_log_line(tmp_path):
    def waits(steps):
        seen = on_device(H100, train_in_loop, tmp_path / str(steps), {"steps": steps, "decay": 0}, log_every=5)
        return sum(seen["waits"].values())

    assert waits(20) - waits(5) == 3


@pytest.mark.parametrize(("card", "precision"), [("T4", "fp16"), ("RTX", "bf16"), ("H100", "bf16"), ("Mac", "fp32")])
def test_a_run_moves_from_the_cpu_to_a_card(tmp_path, card, precision):
    run(tmp_path / "moved", make_job(events={3: terminate}))
    moved = on_device(CARDS[card], train_in_loop, tmp_path / "moved")
    assert moved["losses"] == pytest.approx(run(tmp_path / "cpu").losses, abs=0.02)
    assert [moved["facts"]["runtime"][key] for key in ("device", "precision")] == [CARDS[card].name, precision]


def state_moves(watch, optimizer, poisoned):
    """Whether `prepare`, and then a step that is poisoned or not, change any weight or any of the optimiser's state."""
    job = make_job(optimizer={"name": optimizer, "weight_decay": 0.1})
    stepper = Stepper(job, Runtime(precision="fp32"), Ranks(device=watch.device))
    stepper.step(0, 1.0, 0)
    before = {name: each.clone() for name, each in (stepper.weights() | stepper.state()).items()}
    stepper.prepare(1, 0)
    job.model.embed.weight.register_hook(lambda gradient: gradient * (torch.nan if poisoned else 1))
    stepper.step(1, 1.0, 0)
    return any(not torch.equal(before[name], each) for name, each in (stepper.weights() | stepper.state()).items())


@pytest.mark.parametrize("optimizer", ["muon", "adamw"])
@pytest.mark.parametrize("card", ["H100", "Mac"])
def test_neither_the_trials_nor_a_skipped_step_leave_a_trace(card, optimizer):
    assert not on_device(CARDS[card], state_moves, optimizer, poisoned=True)
    assert on_device(CARDS[card], state_moves, optimizer, poisoned=False)


@pytest.mark.parametrize("card", [T4, MAC], ids=["T4", "Mac"])
def test_auto_finds_a_micro_batch_that_fits_and_divides_the_batch(tmp_path, card):
    job = {"steps": 2, "decay": 0, "sequences": 90}
    seen = on_device(replace(card, memory=1_000_000), train_in_loop, tmp_path / "card", job, peak_flops=1e12)
    size = seen["facts"]["runtime"]["micro_batch"]
    assert 1 < size < 90 and 90 % size == 0
    assert seen["losses"] == pytest.approx(run(tmp_path / "cpu", make_job(**job)).losses, abs=0.01)


def test_an_optimiser_that_does_not_fit_is_named_before_the_first_step(tmp_path):
    # 31,000 weights and their momenta fit in this. The stacked gradients and Muon's products do not.
    job = {"shape": {"width": 32}, "optimizer": {"name": "muon"}}
    with pytest.raises(LehrError, match=r"the model and its optimiser do not fit.*fsdp"):
        on_device(replace(H100, memory=500_000), train_in_loop, tmp_path, job, peak_flops=1e12)


def claimed(watch, variables):
    with mock.patch.dict(os.environ, variables, clear=True):
        devices.claim(watch.device)
        return watch.memory_fraction, dict(os.environ)


def test_a_job_leaves_a_tenth_of_the_card_free_unless_the_user_has_set_the_allocator():
    assert on_device(T4, claimed, {}) == (pytest.approx(0.9), {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})
    own = {"PYTORCH_ALLOC_CONF": "per_process_memory_fraction:0.5"}
    assert on_device(T4, claimed, own) == (1.0, own)


def claimed_without_growing_segments(watch):
    empty, settings = torch.empty, []

    def allocate(*arguments, **options):
        if "expandable_segments:True" in os.environ.values() and not settings:
            raise RuntimeError("CUDA driver error: operation not supported")
        return empty(*arguments, **options)

    with mock.patch("torch.empty", allocate), mock.patch.object(devices, "set_allocator_settings", settings.append):
        return *claimed(watch, {}), settings


def test_segments_that_grow_are_left_out_where_the_driver_refuses_them():
    assert on_device(T4, claimed_without_growing_segments) == (pytest.approx(0.9), {}, ["expandable_segments:False"])


def used_with_the_default_wheel(watch, function):
    with mock.patch("torch.cuda.get_arch_list", return_value=["sm_75", "sm_90a", "sm_120", "compute_120"]):
        return claimed(watch, {})[0] if function == "claim" else usable_device("cuda").type


@pytest.mark.parametrize("function", ["claim", "load"])
def test_a_gpu_that_torch_has_no_kernels_for_is_told_which_build_has(function):
    assert on_device(T4, used_with_the_default_wheel, function)
    with pytest.raises(LehrError, match=r"V100.*cu126"):
        on_device(replace(T4, name="Tesla V100", capability=(7, 0)), used_with_the_default_wheel, function)
