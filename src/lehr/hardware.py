"""What this machine offers, found without importing torch."""

import os
import shutil
import subprocess
from functools import cache
from itertools import takewhile


def cores() -> int:
    """The CPU cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@cache
def gpus() -> list[str]:
    """The visible NVIDIA GPUs, as CUDA_VISIBLE_DEVICES names them."""
    count = sum(line.startswith("GPU ") for line in _output("nvidia-smi", "--list-gpus").splitlines())
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None or count == 0:
        return [str(index) for index in range(count)]
    # CUDA stops reading at the first name that it does not know.
    return list(takewhile(lambda name: name not in ("", "-1"), map(str.strip, visible.split(","))))


@cache
def cluster_has_gpus() -> bool:
    """Whether some node of the Slurm cluster offers GPUs. The machine that submits jobs seldom has any."""
    return "gpu" in _output("sinfo", "--noheader", "--format=%G")


def _output(*command: str) -> str:
    if shutil.which(command[0]) is None:
        return ""
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout
