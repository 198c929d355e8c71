"""The cores, memory and GPUs that this machine offers, and how much work each kind of device takes at once.

Nothing here imports torch, so planning stays quick.
"""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"

TRAINING_TOKENS = {"cpu": 4096, "cuda": 1 << 17, "mps": 1 << 14}
"""Where `micro_batch: auto` starts. A CPU gains nothing from more, and is killed, not told, when memory runs out.
Apple's GPU shares its memory with everything else on the machine."""
SCORING_TOKENS = {"cpu": 2048, "cuda": 16_384, "mps": 8192}
"""The tokens in a pass that scores a model."""
CACHED_VALUES = {"cpu": 1 << 28, "cuda": 1 << 30, "mps": 1 << 28}
"""The keys and values that a batch may hold while it generates: 1 GB in fp32, and on a GPU 2 GB in half precision."""
HUGE_PAGES = ("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")
"""Makes glibc ask for transparent huge pages, which saves a CPU up to a sixth of a step. It is read at start-up."""
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
"""The options of `mallopt`, from glibc's malloc.h."""
_NARROWEST_COPIED = 256  # A narrower model's tokens take the time of Python, and not that of reading its weights.
_LARGEST_COPIED = 2e9  # Parameters.
_STREAM_FLOATS = 1 << 24  # A block keeps some 30 floats for each one of its residual stream.
_LOGITS_AT_ONCE = {"cpu": 1 << 22, "cuda": 1 << 28}  # On a CPU, what stays in cache. On a GPU, what fills it.

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


@dataclass(frozen=True)
class _Device:
    """A line of `nvidia-smi --list-gpus`: a GPU, or a MIG instance, which is a fixed slice of one."""

    uuid: str
    description: str
    gpu: int
    """The index of the GPU that it is, or is part of."""


def decodes_in_bf16(width: int, parameters: int) -> bool:
    """Whether a model on a CPU is worth a copy of its weights in bf16 to generate with, and small enough for one."""
    return width >= _NARROWEST_COPIED and parameters <= _LARGEST_COPIED


def logit_rows(device_type: str, vocab_size: int) -> int:
    """Return the number of tokens whose logits should exist at one time."""
    return max(256, _LOGITS_AT_ONCE.get(device_type, 1 << 24) // vocab_size)


def example_tokens(layers: int, width: int) -> int:
    """Count the tokens of a fine-tune's pass on a CPU, whose activations take about 2 GB. More would be no faster."""
    return max(256, _STREAM_FLOATS // (max(1, layers) * width))


def cores() -> int:
    """Count the CPU cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it.
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def memory() -> int:
    """Return the bytes of RAM that this process may use: the machine's, or less in a container or a Slurm job."""
    return min([psutil.virtual_memory().total, *_cgroup_limits()])


def swap() -> int:
    """Return the bytes of swap space."""
    return psutil.swap_memory().total


def gpus(visible: str | None = None) -> list[str]:
    """List the NVIDIA GPUs that CUDA would find, by their names in CUDA_VISIBLE_DEVICES.

    `visible` is a value of that variable, to use in place of this process's own.
    """
    if visible is None:
        visible = os.environ.get(VISIBLE_GPUS)
    if visible is None:
        return all_gpus()
    names: dict[_Device, str] = {}
    for name in map(str.strip, visible.split(",")):
        device = _find(name)
        if device is None:  # CUDA stops reading at the first name that it does not know.
            break
        if device in names:  # And it takes a list that repeats a device for an empty one.
            return []
        names[device] = name
    return list(names.values())


def all_gpus() -> list[str]:
    """List the index of each NVIDIA GPU, be it visible or not."""
    return [str(device.gpu) for device in _devices() if not is_mig(device.uuid)]


def is_mig(name: str) -> bool:
    """Whether a name in CUDA_VISIBLE_DEVICES stands for a MIG instance."""
    return name.startswith("MIG-")


def gpu_memory(name: str) -> int | None:
    """Return the bytes of memory of one of `gpus`, or None if nvidia-smi does not say."""
    device = _find(name)
    if device is None:
        return None
    if is_mig(device.uuid):
        profile = re.search(r"\.(\d+)gb", device.description)  # Such as 1g.10gb.
        return int(profile[1]) * 2**30 if profile else None
    return _memory_by_uuid().get(device.uuid)


@cache
def has_gpu_without_bf16() -> bool:
    """Whether some GPU here is older than Ampere, as a T4 is."""
    capabilities = _output("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    return any(int(major) < 8 for major in re.findall(r"(?m)^(\d+)\.\d+\s*$", capabilities))


def cluster_hosts() -> list[str]:
    """List the machines of the Slurm job that this process is a part of."""
    return _output("scontrol", "show", "hostnames").split()


@cache
def cluster_has_gpus() -> bool:
    """Whether some node of the Slurm cluster offers GPUs. The machine that submits jobs seldom has any."""
    return "gpu" in _output("sinfo", "--noheader", "--format=%G")


def _find(name: str) -> _Device | None:
    """Find the device that an index or a UUID names. The start of a UUID is enough, if no other starts so."""
    if name.isdecimal():
        matches = [device for device in _devices() if device.gpu == int(name) and not is_mig(device.uuid)]
    elif name.startswith(("GPU-", "MIG-")):
        matches = [device for device in _devices() if device.uuid.startswith(name)]
    else:
        matches = []
    return matches[0] if len(matches) == 1 else None


@cache
def _devices() -> list[_Device]:
    devices = []
    gpu = -1  # A GPU's MIG instances follow its own line.
    for line in _output("nvidia-smi", "--list-gpus").splitlines():
        if line.startswith("GPU "):
            gpu += 1
        elif not line.lstrip().startswith("MIG "):
            continue
        description, _, uuid = line.partition("(UUID:")
        devices.append(_Device(uuid.strip(" )"), description, gpu))
    return devices


@cache
def _memory_by_uuid() -> dict[str, int]:
    table = _output("nvidia-smi", "--query-gpu=uuid,memory.total", "--format=csv,noheader,nounits")
    # A GPU that shares the host's memory has [N/A] in place of a number.
    rows = re.findall(r"(?m)^(\S+), *(\d+)\s*$", table)
    return {uuid: int(mebibytes) * 2**20 for uuid, mebibytes in rows}


@cache
def _cgroup_limits() -> list[int]:
    """List the memory limits of this process's control group and of those above it, in either version of cgroups."""
    if not _OWN_CGROUPS.exists():
        return []
    files = []
    for line in _OWN_CGROUPS.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:  # Version 2 has one hierarchy, and names no controllers.
                files.append(_CGROUPS / folder / "memory.max")
            elif "memory" in controllers.split(","):
                files.append(_CGROUPS / "memory" / folder / "memory.limit_in_bytes")
    limits = [file.read_text().strip() for file in files if os.access(file, os.R_OK)]
    return [int(limit) for limit in limits if limit.isdecimal()]  # No limit reads `max`.


def _output(*command: str) -> str:
    """Run a command, and return what it prints. One that is not installed prints nothing."""
    if shutil.which(command[0]) is None:
        return ""
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout
