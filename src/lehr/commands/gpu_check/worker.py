"""The process of one part. It takes the name of a check from its `Part`, and answers with the result, as JSON."""

import faulthandler
import json
import os
import platform
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict
from functools import cache, partial
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil
import torch

import lehr
from lehr import hardware
from lehr.commands.gpu_check import paths, study, timing
from lehr.commands.gpu_check.command import TIMINGS
from lehr.commands.gpu_check.processes import Options, Result, kill_tree
from lehr.model.devices import claim, device_name, total_memory
from lehr.train.precision import choose_precision
from lehr.train.ranks import tune_cpu

_MOST_THREADS = 8  # As a stage takes on a GPU.
_LIBRARIES = ("triton", "transformers", "peft", "tokenizers", "numpy", "pydantic")


def serve(part: str, options: Options, scratch: Path, connection: Connection) -> None:
    """Run checks as they are asked for, until the command kills this process."""
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR1, all_threads=False)
    threading.Thread(target=_die_with, args=[os.getppid()], daemon=True).start()
    if part in TIMINGS:
        torch.compile(abs)  # Imports the compiler, while there is time to spare.
    checks = cache(partial(_checks, part, options, scratch))  # The device stays untouched until the part's turn.
    while True:
        name = connection.recv_bytes().decode()
        try:
            result = checks()[name]() if name else Result("ok", "", {"checks": list(checks())})
        except Exception as error:  # Whatever it is, the other checks are still worth a look.
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            result = Result("failed", f"{type(error).__name__}: {first_line}")
        connection.send_bytes(json.dumps(asdict(result)).encode())


def _checks(part: str, options: Options, scratch: Path) -> dict[str, Callable[[], Result]]:
    """Set this process up for a part, and return its checks by name, in the order in which they run."""
    if part == "machine":
        return {"device": partial(describe, options.device)}
    device = torch.device(str(options.device))
    if part == "parallel":  # Its ranks claim their own devices.
        return {kind.upper(): partial(paths.check_two_ranks, kind, device, scratch) for kind in ("ddp", "fsdp")}
    if part == "study":  # And so do its stages.
        return {"train, stop, resume and score": partial(study.check, device, options.small, scratch / part)}
    device = _claimed(device)
    if part in TIMINGS:
        tune_cpu(min(torch.get_num_threads(), _MOST_THREADS))
        timed = timing.Timing(part, device, options)
        return {"speed": timed.speed, "profile": timed.profile} if options.profile else {"speed": timed.speed}
    tune_cpu(1)  # The other parts run beside this one.
    return paths.checks(device, compiled=part == "compiled")


def describe(asked: str | None) -> Result:
    """Find the device, and give its figures and the versions that a bug report needs."""
    name = asked or ("cuda" if torch.cuda.is_available() else "mps")
    obstacle = _obstacle(torch.device(name))
    if obstacle and asked:
        return Result("failed", f"--device is {asked}, and torch {torch.__version__} {obstacle}.")
    if obstacle:
        advice = "To try the check itself, run it with --device cpu --small."
        return Result("failed", f"torch {torch.__version__} sees no NVIDIA GPU and no Apple GPU. {advice}")

    device = _claimed(torch.device(name))  # So that the memory is what the other parts will get.
    versions = {each: next((found.version for found in metadata.distributions(name=each)), None) for each in _LIBRARIES}
    versions |= {"lehr": lehr.__version__, "python": platform.python_version(), "torch": torch.__version__}
    figures: dict[str, Any] = {
        "device": name,
        "name": device_name(device),
        "memory": total_memory(device),
        "precision": choose_precision("auto", device, width=1024),
        "system": f"{platform.system()} {platform.machine()}",
        "cores": hardware.cores(),
        "host_memory": psutil.virtual_memory().total,
        "versions": versions,
        "driver": f"macOS {platform.mac_ver()[0]}" if device.type == "mps" else None,
    }
    if device.type == "cuda":
        figures["gpus"] = torch.cuda.device_count()
        figures["capability"] = "{}.{}".format(*torch.cuda.get_device_capability(device))
        figures["versions"] |= {"cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
        with suppress(OSError, subprocess.SubprocessError):
            query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
            figures["driver"] = subprocess.check_output(query, text=True, timeout=10).partition("\n")[0]
    summary = f"{figures['name']}, {figures['memory'] / 2**30:.0f} GiB usable, torch {torch.__version__}"
    return Result("ok", f"{summary}, {figures['precision']}", figures)


def _obstacle(device: torch.device) -> str | None:
    if device.type == "mps" and not torch.backends.mps.is_available():
        return "sees no Apple GPU"
    if device.type == "cuda" and not torch.cuda.is_available():
        return "sees no NVIDIA GPU"
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        return f"sees GPUs only up to cuda:{torch.cuda.device_count() - 1}"
    return None


def _claimed(device: torch.device) -> torch.device:
    if device.type == "cuda":  # Some of torch's functions insist on an index.
        device = torch.device("cuda", device.index or 0)
    claim(device)
    return device


def _die_with(command: int) -> None:
    while os.getppid() == command:
        time.sleep(0.2)
    kill_tree(os.getpid())


if __name__ == "__main__":
    serve(sys.argv[1], Options(**json.loads(sys.argv[2])), Path(sys.argv[3]), Connection(int(sys.argv[4])))
