"""`python -m lehr.launch torchrun ARGUMENTS -m lehr.stage ID` runs that torchrun command, as `srun` or `nice` would.

First it sets the stage's environment, checks that it can fit in memory, waits for its GPUs and starts torchrun on its
other nodes. Afterwards it spares the user torchrun's traceback when a rank has already said what went wrong.
"""

import fcntl
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from typing import IO, Any

import psutil

from lehr.console import say, warn
from lehr.disk import read_json
from lehr.errors import LehrError, explaining_disk_errors
from lehr.hardware import HUGE_PAGES, cluster_hosts
from lehr.params.runtime import Runtime
from lehr.pipeline.memory_limits import require_memory
from lehr.pipeline.nodes import LOOPBACK, interface_towards, lease_gpus, loopback_interface, node_commands
from lehr.pipeline.project import WITH_NEEDS, Project
from lehr.pipeline.runner import publish_if_cached
from lehr.stage import EXPLAINED, LIFELINE, die_with_parent

_SAVE_SECONDS = 600  # For the checkpoint when a scheduler signals torchrun too. torch 2.11 ignores it, and allows 30.
_QUIET_SECONDS = 30.0  # For the ranks to start, before the user is shown what torchrun says.
_STAGE_ARGUMENTS = 3  # The command ends in `-m lehr.stage ID`. The arguments before that are torchrun's own.
_SIGNAL_NAMES = {number.value: number.name for number in signal.Signals}  # Most real-time signals have none.
_FORK = "--start-method=fork"


def main(command: list[str]) -> int:
    """Launch a stage, and return the exit status."""
    with_needs = command[:1] == [WITH_NEEDS]
    command = command[with_needs:]
    try:
        runs_a_stage = command[:1] == ["torchrun"] and command[-_STAGE_ARGUMENTS:-1] == ["-m", "lehr.stage"]
        if not runs_a_stage or "--nproc-per-node" not in command:
            raise LehrError("usage: python -m lehr.launch torchrun --nproc-per-node N [OPTIONS] -m lehr.stage ID")
        with explaining_disk_errors():
            if with_needs:
                _build_needs(Project.here(), command[-1], built=set())
            return _launch(stage=command[-1], arguments=command[1:])
    except LehrError as error:
        say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def _build_needs(project: Project, stage: str, built: set[str]) -> None:
    """Bring all that a stage needs up to date, ahead of DVC, which then finds it in the store."""
    for need in [each["stage"] for each in read_json(project.spec_file(stage))["needs"].values()]:
        if need in built:
            continue
        built.add(need)
        _build_needs(project, need, built)
        if publish_if_cached(project, need):
            continue
        command = ["-m", "lehr.stage", need]
        if (arguments := project.launch_file(need).with_suffix(".args")).exists():
            command = ["-m", "lehr.launch", "torchrun", *arguments.read_text().split(), *command]
        if subprocess.run([sys.executable, *command], check=False).returncode:
            raise LehrError(f"{need} has failed, and {stage} needs it.")


def _launch(stage: str, arguments: list[str]) -> int:
    """Run the stage on this machine or, if it has several nodes, start this module again on each of them."""
    project = Project.here()
    is_node_launcher = "--master-addr" in arguments  # `node_commands` adds that option.
    # A result in the store needs no torch and no GPU.
    if not is_node_launcher and publish_if_cached(project, stage):
        return 0
    launch = read_json(project.launch_file(stage))
    runtime = Runtime.model_validate(launch["runtime"])
    os.environ.update(runtime.environment)
    if runtime.nodes > 1:
        if not is_node_launcher:
            return _run_nodes(node_commands(runtime, arguments))
        die_with_parent()
        if "--node-rank" not in arguments:  # srun gives every node the same command.
            arguments = ["--node-rank", os.environ["SLURM_NODEID"], *arguments]
    return _run_here(stage, runtime, launch, arguments)


def _run_here(stage: str, runtime: Runtime, launch: dict[str, Any], arguments: list[str]) -> int:
    """Check this machine, wait for its GPUs, and run torchrun on it."""
    processes = int(arguments[arguments.index("--nproc-per-node") + 1])
    visible_gpus = runtime.gpus()
    _check_devices(stage, runtime, processes, visible_gpus)
    require_memory(stage, launch, processes, visible_gpus)

    if runtime.nodes == 1:
        # Or torchrun connects to the machine's own name, which may not resolve. An address that the user gives wins.
        arguments = ["--local-addr", "127.0.0.1", *arguments]
    announcement = f"{stage}: torchrun {' '.join(arguments[:-_STAGE_ARGUMENTS])}"

    # A lease is an open file. It lasts as long as this variable does, and so until torchrun has ended.
    if visible_gpus:
        # Slurm numbers each job's own GPUs from 0, so there the names are shared only within a job.
        leases = lease_gpus(visible_gpus, processes, stage, os.environ.get("SLURM_JOB_ID", ""))
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["LEHR_GPUS"] = ",".join(leases)
        say(f"{announcement}, on GPU {', '.join(leases)}")
    elif runtime.accelerator == "mps":  # Each job on Apple's GPU takes all of its memory for its own.
        leases = lease_gpus(["mps"], 1, stage)
    elif processes * runtime.nodes > 1:
        say(announcement)
    elif sys.platform == "linux" and os.access("/dev/shm", os.W_OK):
        arguments = [_FORK, *arguments]  # macOS's libraries do not survive a fork, and Python needs semaphores.
    _set_environment(runtime)
    return _torchrun(stage, arguments)


def _check_devices(stage: str, runtime: Runtime, processes: int, visible_gpus: list[str]) -> None:
    if runtime.accelerator == "gpu" and not visible_gpus:
        cause = "nvidia-smi shows none here"
        if "CUDA_VISIBLE_DEVICES" in os.environ:
            cause += f" that CUDA_VISIBLE_DEVICES={os.environ['CUDA_VISIBLE_DEVICES']!r} lets CUDA see"
        raise LehrError(f"{stage}: runtime.accelerator is gpu, and {cause}.")
    if runtime.devices not in ("auto", processes):
        warn(f"{stage}: granted {processes} of the {runtime.devices} devices asked for. The batch stays the same.")


def _set_environment(runtime: Runtime) -> None:
    """Set the variables that torchrun and the ranks need. Most give way to those that the user has set."""
    if runtime.accelerator in ("cpu", "mps"):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ.setdefault(*HUGE_PAGES)
    os.environ.setdefault("OMP_NUM_THREADS", str(runtime.threads_each()))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SAVE_SECONDS))
    all_hosts_are_local = runtime.hosts and set(runtime.hosts) <= LOOPBACK
    if runtime.nodes == 1 or all_hosts_are_local:
        interface = loopback_interface()
    else:
        interface = interface_towards(runtime.hosts or cluster_hosts())
    if interface:  # Or gloo looks up the machine's own name, which may give loopback, or nothing.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)


def _torchrun(stage: str, arguments: list[str]) -> int:
    """Run torchrun. Its stderr is held back, and shown only if no rank starts or none explains a failure."""
    with (
        tempfile.NamedTemporaryFile() as lifeline,
        tempfile.NamedTemporaryFile() as stderr,
        open(stderr.name, errors="replace") as stderr_reader,  # Opened anew, so that reading moves no write position.
    ):
        # The ranks wait for this lock, and end when they get it. So they cannot outlive this process.
        fcntl.flock(lifeline, fcntl.LOCK_EX)
        path = os.pathsep.join([os.environ.get("PATH", ""), os.path.dirname(sys.executable)])
        environment = os.environ | {LIFELINE: lifeline.name, "PATH": path}
        if _FORK in arguments:
            environment.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # torch reads it on import, so before the fork.
            command = [sys.executable, "-u", "-m", "lehr.forking_torchrun", *arguments]
        else:
            command = ["torchrun", *_with_quiet_ranks(arguments)]
        # In a session of its own: told of a signal itself, torchrun 2.11 would give a checkpoint only 30 seconds.
        torchrun = psutil.Popen(command, stderr=stderr, env=environment, start_new_session=True)
        signals = _forward_signals(torchrun)

        stalled = not _ranks_start(torchrun)
        if stalled:
            warn(f"{stage}: torchrun has started no rank in {_QUIET_SECONDS:.0f} s. Whatever it says follows.")
            _relay(torchrun, stderr_reader)
        if torchrun.wait() == 0:
            return 0
        stderr_reader.seek(0)
        report = stderr_reader.read()
    if signals:
        return 128 + signals[0]
    _explain_failure(stage, report, already_shown=stalled)
    return 1


def _forward_signals(torchrun: psutil.Popen) -> list[int]:
    """Have SIGTERM and Ctrl-C stop the ranks, which save first. Return the list that those signals get added to."""
    received: list[int] = []

    def stop_ranks(number: int, frame: object) -> None:
        received.append(number)
        with suppress(psutil.NoSuchProcess):
            processes = torchrun.children() or [torchrun]  # Before any rank has started, torchrun itself must stop.
            for process in processes:
                process.terminate()

    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, stop_ranks)
    return received


def _explain_failure(stage: str, report: str, already_shown: bool) -> None:
    """Say why the ranks ended, unless one of them has. `report` is what torchrun wrote to stderr."""
    exit_codes = {int(code) for code in re.findall(r"exitcode\s*: (-?\d+)", report)}
    # A negative code is a signal. SIGTERM is no cause: with it, torchrun ends the other ranks once one has failed.
    fatal_signals = [-code for code in exit_codes if code < 0 and code != -signal.SIGTERM]
    if fatal_signals:
        cause = _SIGNAL_NAMES.get(fatal_signals[0], f"signal {fatal_signals[0]}")
        hint = ", as when a machine runs out of memory" if cause == "SIGKILL" else ""
        say(f"error: {stage}: a rank was ended by {cause}{hint}. Run the same command to go on.")
    elif EXPLAINED not in exit_codes and not already_shown:
        say(report.strip())


def _with_quiet_ranks(arguments: list[str]) -> list[str]:
    """Silence torch's C++ warnings in the ranks, where DDP says of each dense model that it has no idle part.

    torchrun itself must keep them, since they are all that it says of an address that it cannot reach.
    """
    if "TORCH_CPP_LOG_LEVEL" in os.environ:
        return arguments
    quiet_python = ["--no-python", "env", "TORCH_CPP_LOG_LEVEL=ERROR", sys.executable, "-u"]
    return [*arguments[:-_STAGE_ARGUMENTS], *quiet_python, *arguments[-_STAGE_ARGUMENTS:]]


def _ranks_start(torchrun: psutil.Popen) -> bool:
    """Wait until torchrun has started a rank or has ended. Return False if it does neither in time."""
    deadline = time.monotonic() + _QUIET_SECONDS
    while torchrun.poll() is None:
        with suppress(psutil.Error):  # A process may end while it is looked at.
            # Not every child is a rank: importing torch runs tools such as ldconfig.
            if any("lehr.stage" in child.cmdline() for child in torchrun.children()):
                return True
        if time.monotonic() > deadline:
            return False
        time.sleep(0.2)
    return True


def _relay(torchrun: psutil.Popen, stderr_reader: IO[str]) -> None:
    """Show what torchrun has said, and all that it says until it ends."""
    running = True
    while running:
        time.sleep(0.2)
        running = torchrun.poll() is None
        text = stderr_reader.read().rstrip("\n")
        if text:
            say(text)


def _run_nodes(commands: list[list[str]]) -> int:
    """Start every node's launcher and wait for them. When one fails, stop the others."""
    try:
        # In sessions of their own, or Ctrl-C would end ssh, and with it ranks that the checkpoint needs.
        launchers = [
            subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True) for command in commands
        ]
    except FileNotFoundError as error:
        raise LehrError(f"runtime.nodes needs the command {error.filename}, which is not installed.") from None
    for number in (signal.SIGTERM, signal.SIGINT):
        # One node's ranks are enough to tell, and they stop the rest after the checkpoint.
        signal.signal(number, lambda *_: launchers[0].send_signal(signal.SIGINT))

    statuses: list[int | None] = [None]
    while None in statuses and not any(statuses):  # Some still run, and none has failed.
        time.sleep(0.1)
        statuses = [launcher.poll() for launcher in launchers]
    for launcher in launchers:
        launcher.terminate()
    exit_codes = [launcher.wait() for launcher in launchers]
    return 1 if any(exit_codes) else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
