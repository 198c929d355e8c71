"""What jobs ask for, and the real launcher."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from types import SimpleNamespace
from unittest import mock

import pytest
from helpers import HANG_SECONDS, REPOSITORY
from pydantic import ValidationError

from lehr import hardware
from lehr import launch as launcher
from lehr.errors import LehrError
from lehr.params.runtime import Runtime
from lehr.pipeline.engines import check
from lehr.pipeline.launch import Launches, cluster_resources
from lehr.pipeline.nodes import lease_gpus, loopback_interface, node_commands

SMALL = SimpleNamespace(stage="models/small")


@pytest.fixture
def four_gpus(monkeypatch, tmp_path):
    monkeypatch.setattr(hardware, "gpus", lambda: list("0123"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))


@pytest.mark.parametrize(("written", "minutes"), [(90, 90), ("12h", 720), ("1d12h", 2160), ("2-01:00:30", 2941)])
def test_time_reads_as_people_write_it(written, minutes):
    assert Runtime(time=written).time == Runtime.model_validate(Runtime(time=written).chosen()).time == minutes


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"time": "soon"}, "is not a time"),
        ({"environment": {"HF_TOKEN": "x"}}, "is a secret"),
        ({"mirror": "ftp://me:word@host/runs"}, "seems to hold a secret"),
        ({"mirror": "hf://runs"}, "hf://OWNER/NAME"),
        ({"nodes": 3, "hosts": ["a", "b"]}, "names 2 machines"),
    ],
)
def test_bad_runtime_settings_are_named(values, message):
    with pytest.raises(ValidationError, match=message):
        Runtime.model_validate(values)


def test_the_plan_warns_of_more_than_four_epochs(sandbox):
    sandbox.build("gates/models/small")
    assert not check(sandbox.project)[0].warnings
    assert "small will repeat notes" in check(sandbox.set(defaults={"tokens": "1M"}).project)[0].warnings[0]


def test_a_cluster_job_asks_for_its_runs_nodes_gpus_memory_and_time():
    asked = cluster_resources(Runtime(accelerator="gpu", devices=8, nodes=2, memory="64GiB", time="12h"))
    assert asked.items() >= {"gres": "gpu:8", "nodes": 2, "tasks": 2, "mem_mb": 65536, "runtime": 720}.items()
    assert cluster_resources(Runtime(accelerator="cpu", devices=2)).keys() == {"mem_mb", "runtime"}


def test_torchrun_starts_as_many_ranks_as_gpus_were_granted(sandbox, four_gpus):
    launches = Launches(check(sandbox.project)[0], on_cluster=lambda: False)
    assert launches.resources()["gpu"](SMALL) == 4
    assert launches.arguments(SMALL, {"gpu": 1}) == "--standalone --nproc-per-node 1"


def test_parallel_jobs_never_share_a_gpu(four_gpus, monkeypatch):
    refused = threading.Event()
    monkeypatch.setattr("lehr.pipeline.nodes.say", lambda message: refused.set())
    first, second, third = lease_gpus("0123", 2, "a"), lease_gpus("0123", 1, "b"), {}
    waiting = threading.Thread(target=lambda: third.update(lease_gpus("0123", 2, "c")), daemon=True)
    waiting.start()
    assert refused.wait(HANG_SECONDS)
    assert (list(first), list(second), third) == (["0", "1"], ["2"], {})
    second["2"].close()
    waiting.join(HANG_SECONDS)
    assert list(third) == ["2", "3"]
    with pytest.raises(LehrError, match="asks for 5 GPUs"):
        lease_gpus("0123", 5, "d")


def test_the_ranks_get_their_variables_and_only_their_own_gpus(sandbox, four_gpus, monkeypatch):
    sandbox.set(runtime={"devices": 2, "environment": {"NCCL_P2P_DISABLE": True, "TOKENIZERS_PARALLELISM": "false"}})
    monkeypatch.chdir(sandbox.root)
    sandbox.build("gates/models/small")
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(launcher, "_torchrun", lambda *_: list(lease_gpus("0123", 1, "next")))
    with lease_gpus("0123", 1, "other")["0"]:
        assert launcher.main(
            ["torchrun", "--standalone", "--nproc-per-node", "2", "-m", "lehr.stage", "models/small"]
        ) == ["3"]
    assert os.environ.items() >= {"CUDA_VISIBLE_DEVICES": "1,2", "NCCL_P2P_DISABLE": "1"}.items()


@pytest.mark.parametrize(
    "command", ["python -m lehr.stage a", "torchrun -m lehr.stage a", "torchrun --nproc-per-node 1 a"]
)
def test_another_command_than_a_stage_under_torchrun_gets_the_usage(capsys, command):
    assert launcher.main(command.split()) == 1
    assert capsys.readouterr().err.startswith("error: usage:")


def test_other_nodes_are_started_by_ssh_or_srun(monkeypatch):
    here, there = node_commands(Runtime(nodes=2, hosts=["first", "second"]), ["models/small"])
    assert here[0] == sys.executable and here[-4:] == ["first", "--node-rank", "0", "models/small"]
    assert (there[0], there[-2]) == ("ssh", "second") and there[-1].endswith("first --node-rank 1 models/small")
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)
    with pytest.raises(LehrError, match=r"runtime\.hosts"):
        node_commands(Runtime(nodes=2), [])
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    assert node_commands(Runtime(nodes=2), [])[0][:2] == ["srun", "--nodes=2"]


@pytest.mark.parametrize("hosts", [["first", "second"], []], ids=["hosts", "slurm"])
@pytest.mark.parametrize(
    "routes", [{"first": "127.0.0.1", "second": "10.0.0.5"}, {"first": "10.0.0.5"}], ids=["first", "second"]
)
def test_gloo_gets_the_interface_towards_the_other_nodes(monkeypatch, hosts, routes):
    """As on Ubuntu, a machine's own name leads to loopback. The sockets are made up, and nothing is looked up."""
    probe = mock.MagicMock()
    probe.__enter__.return_value = probe
    probe.getsockname = lambda: (routes[probe.connect.call_args.args[0][0]], 0)
    addresses = {"lo": "127.0.0.1", "docker0": "172.17.0.1", "eth1": "10.0.0.5"}
    interfaces = {name: [SimpleNamespace(address=address)] for name, address in addresses.items()}
    monkeypatch.setattr("socket.socket", lambda **_: probe)
    monkeypatch.setattr("psutil.net_if_addrs", lambda: interfaces)
    monkeypatch.setattr(launcher, "cluster_hosts", lambda: ["first", "second"])
    for own in ({}, {"GLOO_SOCKET_IFNAME": "ib0"}):
        monkeypatch.setattr(os, "environ", dict(own))
        launcher._set_environment(Runtime(nodes=2, hosts=hosts, accelerator="cpu"))
        assert os.environ["GLOO_SOCKET_IFNAME"] == ("ib0" if own else "eth1")


def launch(sandbox, stage, **options):
    arguments = (sandbox.root / f".plan/launch/{stage}.args").read_text().split()
    return sandbox.run(
        sys.executable, "-m", "lehr.launch", "torchrun", *arguments, "-m", "lehr.stage", stage, **options
    )


@pytest.fixture
def nameless(tmp_path):
    """The variables that give each Python process a machine whose own name does not resolve."""
    (tmp_path / "sitecustomize.py").write_text(
        "import socket\nsocket.gethostname = socket.getfqdn = lambda *_: 'this-machine.invalid'\n"
    )
    return {"PYTHONPATH": f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}"}


@pytest.mark.slow
def test_both_engines_run_on_a_machine_whose_name_does_not_resolve(sandbox, nameless):
    sandbox.build("gates/models/small")
    sandbox.snakemake("results/models/small/manifest.json", **nameless)
    assert not (sandbox.results / "evals/small/scores.json").exists()
    sandbox.dvc("repro", "evaluate_run@small", **nameless)
    assert sandbox.read("evals/small/scores.json")["evals"].keys() == {"notes"}


def test_the_loopback_interface_is_found_on_linux_and_macos(monkeypatch):
    for names, loopback in ((["eth0", "lo"], "lo"), (["lo0", "gif0", "en0"], "lo0")):
        monkeypatch.setattr(socket, "if_nameindex", lambda names=names: list(enumerate(names, 1)))
        assert loopback_interface() == loopback


def test_a_torchrun_that_starts_no_rank_is_heard_while_it_waits(tmp_path, monkeypatch):
    # This one goes on only once each of its lines has been shown.
    (tmp_path / "torchrun").write_text(
        f"#!/bin/sh\ncd '{tmp_path}'\n"
        "for word in first second; do echo $word >&2; until [ -e $word ]; do sleep 0.05; done; done\n"
        "echo last >&2; exit 1\n"
    )
    (tmp_path / "torchrun").chmod(0o755)
    said = []

    def say(text):
        said.append(text)
        (tmp_path / text).touch()

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.setattr(launcher, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(launcher, "say", say)
    assert launcher._torchrun("models/small", []) == 1
    assert said == ["first", "second", "last"]


@pytest.mark.slow
def test_two_launchers_on_loopback_train_as_one_process_does_and_say_little(sandbox):
    nodes = {"runtime": {"nodes": 2, "devices": 1, "accelerator": "cpu", "hosts": ["localhost", "localhost"]}}
    sandbox.set(runs={"spread": nodes}).build("gates/models/spread")
    lines = launch(sandbox, "models/spread").splitlines()
    assert all(line.startswith(("models/spread: torchrun", "spread: ")) for line in lines), lines
    assert sandbox.facts("models/spread")["runtime"]["ranks"] == 2
    sandbox.set(runs={"small": {"eval_tokens": 999}}).build("models/small")  # Another identity, so it borrows nothing.
    losses = [[row["loss"] for row in sandbox.rows(name)[:10]] for name in ("small", "spread")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


@pytest.mark.slow
def test_two_ranks_meet_where_the_machines_name_does_not_resolve_and_their_error_is_one_line(sandbox, nameless):
    phase = {"from": "small", "freeze": ["blocks.0.mixr"], "runtime": {"devices": 2, "accelerator": "cpu"}}
    sandbox.set(phases={"later": phase}).build("models/small", "gates/models/later")
    _, error = launch(sandbox, "models/later", ok=False, **nameless).splitlines()
    assert error.startswith("error: params.yaml: phases.later.freeze") and error.endswith("?")


@pytest.mark.slow
def test_a_short_soak():
    command = [sys.executable, REPOSITORY / "scripts/soak.py", "--kills", "3"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0 and "tracebacks: 0" in result.stdout, result.stdout + result.stderr


@pytest.mark.slow
def test_ctrl_c_saves_a_checkpoint_and_prints_no_traceback(sandbox):
    sandbox.set(defaults={"tokens": "100M"}).build("gates/models/small")
    command = [sys.executable, "-m", "lehr.launch", "torchrun", "--standalone", "--nproc-per-node", "1"]
    job = subprocess.Popen(
        [*command, "-m", "lehr.stage", "models/small"],
        cwd=sandbox.root,
        env=sandbox.environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    while not any(log.stat().st_size for log in sandbox.root.glob(".work/*/partial/train.jsonl")):
        assert job.poll() is None, job.stdout.read()
        time.sleep(0.05)
    os.killpg(job.pid, signal.SIGINT)
    output = job.communicate(timeout=HANG_SECONDS)[0]
    assert job.returncode == 130
    assert "Run the same command to go on" in output and "Traceback" not in output
    assert sandbox.statuses()["models/small"].state == "resumable"
