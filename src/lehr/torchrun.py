"""`python -m lehr.torchrun ARGUMENTS -m lehr.stage ID` is torchrun, with what a stage needs around it.

It sets the stage's environment, holds its GPUs, starts the launchers of its other nodes, and ends without a
traceback of its own when a rank has already said what went wrong.
"""

import logging
import os
import signal
import subprocess
import sys
import time

from lehr.console import say, warn
from lehr.disk import read_json
from lehr.errors import LehrError
from lehr.params.runtime import Runtime
from lehr.pipeline.machines import LOOPBACK, lease_gpus, node_commands
from lehr.pipeline.project import Project
from lehr.stage import _die_with_launcher

_SAVE_SECONDS = 600  # For the checkpoint that follows a signal. torch 2.11 ignores this, and allows 30.


def main(arguments: list[str]) -> int:
    """Launch a stage, and return the exit status."""
    stage = arguments[-1] if arguments else ""
    try:
        if not (file := Project.here().launch_file(stage)).exists():
            raise LehrError(f"{stage} has not been planned. Run it through `snakemake` or `dvc repro`.")
        runtime = Runtime.model_validate(read_json(file)["runtime"])
        os.environ.update(runtime.environment)
        if runtime.nodes > 1 and "--master-addr" not in arguments:
            return _run_nodes(node_commands(runtime, arguments))
        if runtime.nodes > 1:
            _die_with_launcher()
        if runtime.nodes > 1 and "--node-rank" not in arguments:
            arguments = ["--node-rank", os.environ["SLURM_NODEID"], *arguments]
        return _run_here(stage, runtime, arguments)
    except LehrError as error:
        say(f"error: {error}")
        return 1
    except KeyboardInterrupt:
        return 130


def _run_here(stage: str, runtime: Runtime, arguments: list[str]) -> int:
    processes, visible = int(arguments[arguments.index("--nproc-per-node") + 1]), runtime.gpus()
    if runtime.accelerator == "gpu" and not visible:
        raise LehrError(f"{stage}: runtime.accelerator is gpu, and nvidia-smi shows none here.")
    if runtime.devices not in ("auto", processes):
        warn(f"{stage}: granted {processes} of the {runtime.devices} devices asked for. The batch stays the same.")
    if runtime.accelerator == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Slurm numbers each job's own GPUs from 0, so there the names are shared only within a job.
    held = lease_gpus(visible, processes, stage, os.environ.get("SLURM_JOB_ID", "")) if visible else {}
    if held:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(held)
    if held or processes * runtime.nodes > 1:
        say(f"{stage}: torchrun {' '.join(arguments[:-3])}" + (f", on GPU {', '.join(held)}" if held else ""))
    os.environ.setdefault("OMP_NUM_THREADS", str(runtime.threads_each()))
    os.environ.setdefault("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", str(_SAVE_SECONDS))
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Or DDP warns of each dense model that it has no idle part.
    if sys.platform == "linux" and (runtime.nodes == 1 or (runtime.hosts and set(runtime.hosts) <= LOOPBACK)):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # The machine's own name may not resolve.
    return _torchrun(stage, arguments)


def _torchrun(stage: str, arguments: list[str]) -> int:
    from torch.distributed import DistError
    from torch.distributed import run as torchrun
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    if "LOGLEVEL" not in os.environ:  # torchrun's own switch, for those who want its account.
        logging.disable(logging.ERROR)
    try:
        torchrun.run(torchrun.parse_args(arguments))
    except SignalException as stop:
        return 128 + stop.sigval
    except ChildFailedError as error:
        for rank, failure in sorted(error.failures.items()):
            if failure.exitcode < 0 and failure.exitcode != -signal.SIGTERM:  # It could not speak for itself.
                cause = signal.Signals(-failure.exitcode).name
                hint = ", as when a machine runs out of memory" if cause == "SIGKILL" else ""
                say(f"error: {stage}: rank {rank} was ended by {cause}{hint}. Run the same command to go on.")
                break
        return 1
    except DistError as error:
        raise LehrError(f"{stage}: the nodes lost each other: {str(error).splitlines()[0]}") from None
    return 0


def _run_nodes(commands: list[list[str]]) -> int:
    """Wait for every node's launcher, and stop the others when one fails."""
    try:
        # In sessions of their own, or Ctrl-C would end ssh, and with it ranks that the checkpoint needs.
        launchers = [subprocess.Popen(each, stdin=subprocess.DEVNULL, start_new_session=True) for each in commands]
    except FileNotFoundError as error:
        raise LehrError(f"runtime.nodes needs the command {error.filename}, which is not installed.") from None
    for number in (signal.SIGTERM, signal.SIGINT):
        # One node's ranks are enough to tell, and they stop the rest after the checkpoint.
        signal.signal(number, lambda *_: launchers[0].send_signal(signal.SIGINT))
    while None in (codes := [each.poll() for each in launchers]) and not any(codes):
        time.sleep(0.1)
    for each in launchers:
        each.terminate()
    return int(any([each.wait() for each in launchers]))  # noqa: C419 (each must be waited for)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
