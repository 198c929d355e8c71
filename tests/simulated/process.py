"""Running code on a simulated GPU. It takes a process of its own, since the guard must be loaded before torch is.

    def count_waits(watch, shape):  # A function of a test module. `watch.device` is the card.
        ...
        return dict(watch.waits)

    assert on_device(T4, count_waits, {"layers": 2}) == {}

`environment` does the same for whole commands. Both skip the test where the simulation cannot be built.
"""

import ctypes
import fcntl
import hashlib
import importlib.util
import inspect
import json
import multiprocessing
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import cache
from pathlib import Path

import pytest

FOLDER = Path(__file__).parent
ONE_WORKER = pytest.mark.xdist_group("simulated")
"""For short tests, or each of pytest's workers would start simulations of its own for them."""


def on_device(card, function, *arguments, **options):
    """What `function(watch, *arguments, **options)` returns while `card` is simulated. It must return no tensor."""
    place = (inspect.getfile(function), function.__module__, function.__name__)
    return _worker(card.type, card.bitsandbytes).submit(_call, card, place, arguments, options).result()


def environment(card, folder):
    """Variables under which nvidia-smi shows the card, and so does torch in every process that imports it.

    Each of those processes leaves its counts in `folder` as it ends. `reports` reads them.
    """
    (folder / "bin").mkdir(parents=True, exist_ok=True)
    if card.type == "cuda":
        program = folder / "bin/nvidia-smi"
        program.write_text(f"#!{sys.executable}\n{(FOLDER / 'startup/nvidia_smi.py').read_text()}")
        program.chmod(0o755)
    return {
        "PATH": os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(FOLDER / "startup"), str(FOLDER.parent), os.environ["PYTHONPATH"]]),
        "TMPDIR": str(folder),  # Where lehr locks GPUs. Tests that run side by side each have their own card.
        "SIMULATED_CARD": json.dumps(asdict(card)),
        "SIMULATED_DEVICE_TYPE": card.type,
        "SIMULATED_GUARD": str(_guard()),
        "SIMULATED_REPORTS": str(folder),
    }


def reports(folder):
    """For each process that ran under `environment`: its `command`, and the counts of its `Watch`."""
    return [json.loads(file.read_text()) for file in folder.glob("report-*.json")]


@cache
def _worker(device_type, bitsandbytes):
    """A process that lasts for all tests, since importing torch takes longer than most of them.

    transformers and peft remember whether bitsandbytes is installed, so a card with it has a process of its own.
    """
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(1, context, initializer=_load_guard, initargs=(str(_guard()), device_type))


def _load_guard(library, device_type):
    os.environ["SIMULATED_DEVICE_TYPE"] = device_type
    os.environ["OMP_NUM_THREADS"] = "1"
    ctypes.CDLL(library)


def _call(card, place, arguments, options):
    from simulated.device import simulate

    file, module, name = place
    if module not in sys.modules:  # pytest's test modules cannot always be imported by name.
        spec = importlib.util.spec_from_file_location(module, file)
        sys.modules[module] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[module])
    with simulate(card) as watch:
        return getattr(sys.modules[module], name)(watch, *arguments, **options)


@cache
def _guard():
    """guard.cpp, compiled once for each build of torch."""
    import torch

    if sys.platform != "linux" or torch.version.cuda or torch.version.hip:
        pytest.skip("the simulated GPU needs Linux and a CPU build of torch")
    if not shutil.which("g++"):
        pytest.skip("the simulated GPU needs g++")
    source, root = FOLDER / "guard.cpp", Path(torch.__path__[0])
    key = hashlib.sha256(source.read_bytes() + f"{root}{torch.__version__}".encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir()) / f"lehr-simulated-{os.getuid()}"
    folder.mkdir(mode=0o700, exist_ok=True)
    library, partial = folder / f"{key}.so", folder / f"{key}.partial"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
            subprocess.run(["g++", source, *flags, "-lc10", "-ltorch_cpu", "-o", partial], check=True)
            partial.rename(library)
    return library
