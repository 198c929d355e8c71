"""The kinds of operation that training consists of, and what each takes on this machine.

`speed_probe` measures that once, and the user's cache folder remembers it.
"""

import json
import os
import platform
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import asdict, astuple, dataclass
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Self

import numpy as np
import psutil

import lehr
from lehr import hardware
from lehr.console import say
from lehr.disk import cache_folder, digest, file_digest, read_json, write_json
from lehr.errors import LehrError
from lehr.params.runtime import Runtime
from lehr.pipeline.workload import Workload

_BUSY_CORES = 0.5  # Other programs that take this much make a measurement too slow to keep.
_LORA_PRODUCTS = 2 / 3  # Frozen weights get no gradient.


@dataclass(frozen=True)
class Operations:
    """Counts of operations. The time of some training is the sum of each count times its cost on a machine."""

    calls: float = 0
    """Passes through a block, and steps of the optimiser, which each cost some time in Python whatever their size."""
    activations: float = 0
    """Numbers that go through norms, rotations and gates."""
    products: float = 0
    """FLOPs in matrix products."""
    attention: float = 0
    """FLOPs in attending to other positions."""
    logits: float = 0
    updates: float = 0
    """Parameters times steps."""

    def __add__(self, other: Self) -> "Operations":
        return Operations(*np.add(astuple(self), astuple(other)))

    def __mul__(self, factor: float) -> "Operations":
        return Operations(*np.multiply(astuple(self), factor))


def passes(work: Workload, tokens: float, length: int, logits: float, count: float) -> Operations:
    """Count `count` forward and backward passes, over so many tokens in all. Each token gets so many `logits`."""
    model = work.model
    calls = count * (model.layers + 1)
    activations = tokens * (model.activations + model.fp32_activations + 4 * model.width)
    products = tokens * (model.flops + 6 * logits * model.width)
    if work.lora_rank:
        calls *= 2
        products *= _LORA_PRODUCTS
    return Operations(calls, activations, products, tokens * model.attention_flops(length), tokens * logits)


def updates(work: Workload, steps: float, orthogonal_steps: int = 0) -> Operations:
    """Count the optimiser's steps."""
    products = 0
    for each in work.model.matrices if work.optimizer == "muon" else ():
        # Each of Muon's iterations has two products of the matrix, and one of two squares of its shorter side.
        shorter, longer = sorted((each.rows, each.columns))
        products += orthogonal_steps * each.stored * 2 * shorter**2 * (2 * longer + shorter)
    return Operations(calls=1, products=products, updates=work.trained_parameters) * steps


@dataclass(frozen=True)
class Speed:
    """How fast one process trains here."""

    costs: tuple[float, ...]
    """The seconds of one operation of each kind in `Operations`."""
    start_up: float
    """The seconds that a process takes to import torch."""
    busy: bool
    """Whether other programs were running during the measurement."""

    def seconds(self, operations: Operations) -> float:
        """Return the time that some operations take."""
        return float(np.dot(self.costs, astuple(operations)))


_known: dict[Path, Speed] = {}


def speed_of(runtime: Runtime) -> Speed:
    """Return the speed of one of a job's processes."""
    probed = Runtime(
        threads=runtime.threads_each(), accelerator=runtime.accelerator, precision=runtime.precision, compile=False
    ).model_dump_json(exclude_unset=True)
    file = cache_folder() / _machine() / f"{digest([probed, runtime.gpus()[:1]])}.json"
    if file in _known:
        return _known[file]
    try:
        speed = Speed(**read_json(file))
    except (LehrError, TypeError):  # There is none, or it is torn.
        speed = None
    if speed is None or (speed.busy and not _is_busy()):
        speed = _measure(probed, runtime.environment)
        with suppress(OSError):  # With a full disk, each command measures for itself.
            write_json(file, asdict(speed))
    _known[file] = speed
    return speed


def forget_speeds() -> None:
    """Make `speed_of` measure this machine again."""
    _known.clear()
    shutil.rmtree(cache_folder() / _machine(), ignore_errors=True)


def _measure(probed: str, environment: dict[str, str]) -> Speed:
    say("Measuring this machine's speed, which takes some seconds and is remembered.")
    busy = _is_busy()
    command = [sys.executable, "-m", "lehr.commands.speed_probe", probed]
    environment = dict([hardware.HUGE_PAGES]) | os.environ | environment
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = done.stderr.strip().rpartition("\n")[2] or f"it ended with status {done.returncode}"
        raise LehrError(f"this machine's speed could not be measured: {cause}")
    return Speed(**json.loads(done.stdout.splitlines()[-1]), busy=busy)


def _is_busy() -> bool:
    busy_cores = psutil.cpu_percent(interval=0.3) / 100 * psutil.cpu_count()
    cores_of_others = psutil.cpu_count() - hardware.cores()  # As on a cluster's node, of which a job has a part.
    return busy_cores - cores_of_others > _BUSY_CORES


@cache
def _machine() -> str:
    """Name this machine's folder in the cache, which the machines of a cluster share."""
    processor = [platform.processor()]
    with suppress(OSError):
        processor = re.findall(r"(?m)^(?:model|cpu family).*", Path("/proc/cpuinfo").read_text())[:3]
    software = [metadata.version("torch"), lehr.__version__, file_digest(__file__)]  # This file defines the counts.
    return f"speeds-{digest([platform.node(), processor, hardware.cores(), software])}"
