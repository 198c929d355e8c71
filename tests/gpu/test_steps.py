"""What only a real GPU can show of a training step."""

import pytest
import torch
from train.tiny import make_job, run, terminate

from lehr.params.runtime import Runtime
from lehr.train.ranks import Ranks
from lehr.train.step import Stepper

pytestmark = pytest.mark.gpu
GPU = Ranks(device=torch.device("cuda", 0))


@pytest.mark.parametrize("precision", ["auto", "fp16", "fp32"])
@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_a_step_never_makes_the_host_wait(precision, optimizer):
    job = make_job(optimizer={"name": optimizer, "clip": 1, "weight_decay": 0.1})
    stepper = Stepper(job, Runtime(precision=precision, compile=False, micro_batch=2), GPU)
    stepper.prepare(0, 0)
    stepper.step(0, 1.0, 0)
    assert all(batch.inputs.is_pinned() for batch in stepper.prefetcher.next[1].result())
    torch.cuda.set_sync_debug_mode("error")
    try:
        figures = [stepper.step(step, 1.0, 0) for step in range(1, 4)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert figures[-1]["loss"].isfinite()


@pytest.mark.parametrize("runtime", [{"precision": "fp32"}, {"precision": "fp16"}, {"compile": True}])
def test_a_run_moves_from_the_cpu_to_a_gpu(tmp_path, runtime):
    run(tmp_path / "moved", make_job(events={3: terminate}))
    moved = run(tmp_path / "moved", ranks=GPU, **runtime)
    assert moved.losses == pytest.approx(run(tmp_path / "cpu").losses, abs=0.03)
    assert moved.facts["runtime"]["compiled"] == ("compile" in runtime)


def test_auto_finds_a_micro_batch_that_fits(tmp_path):
    job = make_job(2, 0, sequences=16_384, shape={"width": 512, "heads": 8})
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.get_device_properties(0).total_memory)
    try:
        facts = run(tmp_path, job, GPU, compile=False).facts
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert facts["status"] == "done" and 1 < facts["runtime"]["micro_batch"] < 16_384


@pytest.mark.parametrize("parallelism", ["ddp", "fsdp"])
def test_two_gpus_train_as_one_does(sandbox, parallelism):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    runs = {"small": {"eval_every": 1280, "runtime": {"devices": 2}}, "one": {"runtime": {"devices": 1}}}
    sandbox.set(runtime={"parallelism": parallelism, "precision": "fp32"}, runs=runs).snakemake()
    losses = [[row["loss"] for row in sandbox.rows(name)[:10]] for name in runs]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)
