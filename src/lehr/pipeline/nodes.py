"""Leasing a machine's GPUs to a job, and starting a job's launchers on its other nodes."""

import os
import shlex
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from lehr.console import say
from lehr.errors import LehrError
from lehr.params.runtime import Runtime
from lehr.pipeline.store.locks import try_lock, wait_for_lock

LOOPBACK = {"localhost", "127.0.0.1"}


def lease_gpus(visible: Sequence[str], count: int, label: str, scope: str = "") -> dict[str, IO[str]]:
    """Wait until `count` GPUs are free of this user's other lehr jobs, and lock them.

    Returns an open lock file for each GPU, which holds that GPU until it is closed. The locks are needed because
    neither engine tells a job which GPUs are its own, and two projects know nothing of each other.
    """
    if count > len(visible):
        raise LehrError(f"{label}: runtime.devices asks for {count} GPUs, and this machine shows {len(visible)}.")
    folder = Path(tempfile.gettempdir()) / f"lehr-gpus-{os.getuid()}" / scope
    told = False
    while True:
        held: dict[str, IO[str]] = {}
        with wait_for_lock(folder / "turn"):  # Jobs take turns to pick their GPUs.
            for name in visible:
                if len(held) >= count:
                    break
                lock = try_lock(folder / f"gpu-{name.replace('/', '-')}")  # A MIG device's name may have slashes.
                if lock:
                    held[name] = lock
            if len(held) == count:
                return held
            for lock in held.values():  # Two jobs that each kept half would wait for ever.
                lock.close()
        if not told:
            say(f"{label}: waiting for {count} of the {len(visible)} GPUs, which other jobs hold")
            told = True
        time.sleep(0.5)


def loopback_interface() -> str | None:
    """Return the name of the loopback network interface: `lo` on Linux, and `lo0` on macOS."""
    for _, name in socket.if_nameindex():
        if name in ("lo", "lo0"):
            return name
    return None


def interface_towards(hosts: Sequence[str]) -> str | None:
    """Return the network interface by which this machine reaches the first of some hosts that is not on loopback.

    Ubuntu resolves a machine's own name to loopback. So the first node goes by its way to the second.
    """
    names = {each.address: name for name, addresses in psutil.net_if_addrs().items() for each in addresses}
    for host in hosts:
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
            probe.connect((host, 1))  # This only looks up the route, and sends nothing.
            own_address = probe.getsockname()[0]
            if not own_address.startswith("127."):
                return names.get(own_address)
    return None


def node_commands(runtime: Runtime, arguments: Sequence[str]) -> list[list[str]]:
    """Return the commands that start a launcher on every node. This machine is the first node.

    With `runtime.hosts` there is a command for each host. Without, one `srun` starts them all.
    """
    # The first node's address completes this.
    launcher = [sys.executable, "-m", "lehr.launch", "torchrun", "--master-port", str(_free_port()), "--master-addr"]
    if not runtime.hosts:
        if "SLURM_JOB_ID" not in os.environ:
            raise LehrError(
                f"params.yaml: runtime.nodes is {runtime.nodes}, so name the machines in runtime.hosts, or run "
                "`snakemake --profile profiles/slurm`."
            )
        srun = ["srun", f"--nodes={runtime.nodes}", f"--ntasks={runtime.nodes}", "--ntasks-per-node=1"]
        srun += ["--cpu-bind=none", "--kill-on-bad-exit", "--disable-status"]  # The last passes Ctrl-C on at once.
        return [[*srun, *launcher, socket.gethostname(), *arguments]]
    commands = []
    for rank, host in enumerate(runtime.hosts):
        command = [*launcher, runtime.hosts[0], "--node-rank", str(rank), *arguments]
        if rank > 0 and host not in LOOPBACK:
            command = _over_ssh(host, command)
        commands.append(command)
    return commands


def _over_ssh(host: str, command: list[str]) -> list[str]:
    """Return the command that runs `command` on another machine, in the folder with the same path as this one."""
    variables = [f"{name}={os.environ[name]}" for name in ("PYTHONPATH", "DVC_ROOT") if name in os.environ]
    folder = shlex.quote(str(Path.cwd()))
    remote_command = shlex.join(["env", *variables, *command])
    script = f"cd {folder} && exec {remote_command}"
    # -tt gives the remote command a terminal, so that it gets SIGHUP when this side ends.
    return ["ssh", "-tt", "-o", "BatchMode=yes", "-o", "LogLevel=ERROR", host, script]


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
