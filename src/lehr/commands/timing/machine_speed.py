"""This machine's speed, measured once and then remembered in the user's cache folder."""

import json
import os
import platform
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass
from functools import cache
from importlib import metadata
from pathlib import Path

import numpy as np
import psutil

import lehr
from lehr import hardware
from lehr.commands.timing.work import Work
from lehr.console import say
from lehr.disk import cache_folder, digest, read_json, write_json
from lehr.errors import LehrError
from lehr.params.runtime import Runtime

_BUSY_CORES = 0.5  # Other programs that take this much make a measurement too slow to keep.


@dataclass(frozen=True)
class Speed:
    """How fast one process trains here."""

    costs: tuple[float, ...]
    """The seconds of one operation of each kind in `Work`."""
    start_up: float
    """The seconds that a process takes to import torch."""
    busy: bool
    """Whether other programs were running during the measurement."""

    def seconds(self, work: Work) -> float:
        """Return the time that some work takes."""
        return float(np.dot(self.costs, astuple(work)))


class Machine:
    """Gives the speed of each kind of runtime. With `afresh`, it measures each again, once."""

    def __init__(self, afresh: bool = False) -> None:
        self.afresh = afresh
        self.known: dict[str, Speed] = {}

    def speed(self, runtime: Runtime) -> Speed:
        """Return the speed of one of a job's processes."""
        probed = Runtime(
            threads=runtime.threads_each(),
            accelerator=runtime.accelerator,
            precision=runtime.precision,
            compile=False,
        ).model_dump_json(exclude_unset=True)
        if probed not in self.known:
            self.known[probed] = self._remembered_or_measured(probed, runtime)
        return self.known[probed]

    def _remembered_or_measured(self, probed: str, runtime: Runtime) -> Speed:
        gpus = runtime.gpus()[:1]
        # A cluster's machines share a home folder, and so this cache.
        machine = [platform.node(), _processor(), hardware.cores(), gpus, metadata.version("torch"), lehr.__version__]
        file = cache_folder() / f"speed-{digest([machine, probed])}.json"
        if not self.afresh:
            with suppress(LehrError, TypeError):  # There is none, or it is torn.
                speed = Speed(**read_json(file))
                if not speed.busy or _is_busy():
                    return speed
        speed = _measure(probed, runtime.environment)
        with suppress(OSError):  # With a home folder that cannot be written, each command measures for itself.
            write_json(file, asdict(speed))
        return speed


def _measure(probed: str, environment: dict[str, str]) -> Speed:
    say("Measuring this machine's speed, which takes some seconds and is remembered.")
    busy = _is_busy()
    command = [sys.executable, "-m", "lehr.commands.timing.speed_probe", probed]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"it ended with status {done.returncode}"
        raise LehrError(f"this machine's speed could not be measured: {cause}")
    return Speed(**json.loads(done.stdout.splitlines()[-1]), busy=busy)


def _is_busy() -> bool:
    busy_cores = psutil.cpu_percent(interval=0.3) / 100 * psutil.cpu_count()
    cores_of_others = psutil.cpu_count() - hardware.cores()  # As on a cluster's node, of which a job has a part.
    return busy_cores - cores_of_others > _BUSY_CORES


@cache
def _processor() -> str:
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
        return "\n".join(line for line in lines if line.startswith(("model", "cpu family")))
    return platform.processor()
