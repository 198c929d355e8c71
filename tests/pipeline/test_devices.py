"""The devices that the plan sees, and how many of them a job takes."""

import os
from types import SimpleNamespace

import pytest
from fake_gpus import MIGS, UUIDS, four_gpus
from helpers import write_jsonl

from lehr import hardware
from lehr import launch as launcher
from lehr.errors import LehrError
from lehr.params.load import check_params
from lehr.params.runtime import Runtime
from lehr.pipeline.launch import Launches, cluster_resources
from lehr.pipeline.nodes import lease_gpus
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.store.locks import try_lock

SMALL = SimpleNamespace(stage="models/small")


@pytest.fixture(autouse=True)
def gpus(tmp_path, monkeypatch):
    with four_gpus(tmp_path, monkeypatch):
        yield


def launch(sandbox, monkeypatch, in_place_of_torchrun):
    """Launch the small run as DVC does, with the arguments that the plan wrote."""
    sandbox.build("gates/models/small")
    monkeypatch.chdir(sandbox.root)
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(launcher, "_torchrun", in_place_of_torchrun)
    arguments = (sandbox.root / ".plan/launch/models/small.args").read_text().split()
    return launcher.main(["torchrun", *arguments, "-m", "lehr.stage", "models/small"])


@pytest.mark.parametrize(
    ("visible", "found"),
    [
        ("2, 0", ["2", "0"]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("0,2,-1,1", ["0", "2"]),  # The example in CUDA's programming guide.
        ("3,4,0", ["3"]),
        ("7", []),
        ("0,1,0", []),
        (f"{UUIDS[2]},GPU-aa11", [UUIDS[2], "GPU-aa11"]),
        ("GPU-bb,GPU-aa,GPU-cc", ["GPU-bb"]),  # Two UUIDs start with aa.
        (f"GPU-bb,{UUIDS[2]}", []),
        (f"{MIGS[1]},MIG-ff", [MIGS[1]]),
    ],
)
def test_visible_devices_are_read_as_cuda_reads_them(monkeypatch, visible, found):
    assert hardware.gpus() == ["0", "1", "2", "3"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert Runtime().gpus() == found
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    assert Runtime(environment={"CUDA_VISIBLE_DEVICES": visible}).gpus() == found


def test_a_gpus_memory_is_found_by_any_of_its_names():
    sizes = [hardware.gpu_memory(name) for name in ("0", "3", "GPU-cc", MIGS[0], "9")]
    assert sizes == [16 << 30, 40 << 30, 40 << 30, 20 << 30, None]


@pytest.mark.parametrize(("visible", "ranks", "used"), [("3,1,8", 2, "3,1"), ("", 1, ""), (",".join(MIGS), 1, MIGS[0])])
def test_a_job_runs_on_the_gpus_that_its_environment_names(sandbox, monkeypatch, visible, ranks, used):
    sandbox.set(runtime={"environment": {"CUDA_VISIBLE_DEVICES": visible}})
    arguments = launch(sandbox, monkeypatch, lambda stage, arguments: arguments)
    assert (arguments[-4], os.environ["CUDA_VISIBLE_DEVICES"]) == (str(ranks), used)
    launches = Launches(make_plan(sandbox.project), on_cluster=lambda: False)
    assert launches.resources()["gpu"](SMALL) == (ranks if used else None)


def test_a_cluster_job_that_hides_its_gpus_asks_for_none(monkeypatch):
    monkeypatch.setattr(hardware, "cluster_has_gpus", lambda: True)
    assert "gres" in cluster_resources(Runtime())
    assert "gres" not in cluster_resources(Runtime(environment={"CUDA_VISIBLE_DEVICES": ""}))


@pytest.mark.parametrize(("key", "value"), [("devices", 2), ("nodes", 2), ("parallelism", "fsdp")])
def test_mps_is_one_rank(key, value):
    with pytest.raises(LehrError, match=rf"runs\.small\.runtime\.{key}: .*`accelerator: mps`"):
        check_params({"runtime": {"accelerator": "mps"}, "runs": {"small": {"runtime": {key: value}}}})


def test_a_job_on_mps_runs_alone_and_holds_no_nvidia_gpu(sandbox, monkeypatch, tmp_path):
    def while_it_runs(stage, arguments):
        lease = tmp_path / f"lehr-gpus-{os.getuid()}" / "gpu-mps"
        return arguments[-4], try_lock(lease), list(lease_gpus("0123", 4, "another"))

    monkeypatch.setattr(hardware, "cores", lambda: 10)
    sandbox.set(runtime={"accelerator": "mps"})
    assert launch(sandbox, monkeypatch, while_it_runs) == ("1", None, list("0123"))
    assert "LEHR_GPUS" not in os.environ
    launches = Launches(make_plan(sandbox.project), on_cluster=lambda: False)
    assert (launches.threads(SMALL), launches.resources()["gpu"](SMALL)) == (10, None)


@pytest.mark.parametrize("runtime", [{}, {"devices": 4}, {"devices": 4, "nodes": 2, "hosts": ["a", "b"]}])
def test_a_brief_evaluation_takes_one_gpu(sandbox, runtime):
    specs = make_plan(sandbox.set(runtime=runtime).project).specs
    training, scoring = specs["models/small"].runtime, specs["evals/small"].runtime
    assert (training.processes(), scoring.processes(), scoring.nodes) == (4, 1, 1)


def test_an_evaluation_takes_more_gpus_for_more_work(sandbox):
    def gpus(layers):
        sandbox.set(runs={"small": {"model": {"layers": layers, "width": 2048}}})
        return make_plan(sandbox.project).specs["evals/small"].runtime.processes()

    write_jsonl(sandbox.root / "data/held.jsonl", [{"text": "word " * 360_000}])
    sandbox.set(sources={"notes": {"validation": "data/held.jsonl"}})
    assert [gpus(layers) for layers in (4, 16, 64)] == [1, 2, 4]
    write_jsonl(sandbox.root / "data/questions.jsonl", [{"question": "Why? " * 100, "answer": "So."}] * 1000)
    sandbox.set(evals={"why": {"task": "generate", "path": "data/questions.jsonl", "prompt": "{question}"}})
    assert gpus(4) == 4


def test_an_evaluation_keeps_its_ranks_on_a_cpu(sandbox):
    sandbox.set(runtime={"accelerator": "cpu", "devices": 2})
    assert make_plan(sandbox.project).specs["evals/small"].runtime.processes() == 2


@pytest.mark.parametrize(
    ("runtime", "run", "takes_gpus"),
    [
        ({}, {}, False),
        ({}, {"tokens": "1B"}, True),
        ({}, {"model": {"width": 512}}, True),
        ({"devices": 1}, {}, True),
        ({"precision": "fp16"}, {}, True),
        ({"accelerator": "gpu"}, {}, True),
        ({"threads": "auto"}, {}, True),
    ],
)
def test_small_models_that_train_briefly_stay_on_the_cpu(sandbox, runtime, run, takes_gpus):
    sandbox.set(runtime={"threads": "by_size"} | runtime, runs={"small": run})
    sandbox.set(sft={"tuned": {"from": "small", "pairs": "data/pairs.jsonl"}})
    launches = Launches(make_plan(sandbox.project), lambda: False)
    assert launches.resources()["gpu"](SimpleNamespace(stage="models/tuned"))  # Its examples are not counted yet.
    for stage in ("models/small", "evals/small"):
        assert bool(launches.resources()["gpu"](SimpleNamespace(stage=stage))) == takes_gpus
