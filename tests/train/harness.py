"""Running a function on several gloo ranks, cheaply: each is forked from a server that has imported torch once."""

import importlib.util
import inspect
import multiprocessing
import os
import sys
import tempfile
import traceback
from multiprocessing.connection import wait

import torch.distributed as dist

from lehr.errors import LehrError
from lehr.train import ranks as ranks_module

_CONTEXT = multiprocessing.get_context("forkserver")
# What a rank would otherwise import for itself, each time.
_LIBRARIES = ["pytest", "numpy.random", "pandas", "torch._dynamo", "lehr.train.fsdp", "lehr.train.loop"]
_HANG = 900  # Seconds after which a rank counts as hung.


def on_ranks(size, function, *arguments, **options):
    """What `function(ranks, *arguments, **options)` returns on each rank. It must be a module's own function."""
    results = outcomes(size, function, *arguments, **options)
    assert all(kind == "returned" for kind, _ in results), "\n".join(f"{kind}: {value}" for kind, value in results)
    return [value for _, value in results]


def outcomes(size, function, *arguments, **options):
    """How each rank ended: ("returned", value), ("error", message), ("crashed", traceback) or ("exit", status)."""
    # The first call starts the server. By then the tests have been collected, and have imported lehr's modules.
    _CONTEXT.set_forkserver_preload([*_LIBRARIES, *(name for name in sys.modules if name.startswith("lehr."))])
    place = (inspect.getfile(function), function.__name__, function.__module__)
    with tempfile.TemporaryDirectory() as folder:
        pipes = [_CONTEXT.Pipe(duplex=False) for _ in range(size)]
        processes = [
            _CONTEXT.Process(target=_rank, args=(rank, size, folder, place, arguments, options, pipes[rank][1]))
            for rank in range(size)
        ]
        try:
            for process, (_, sender) in zip(processes, pipes, strict=True):
                process.start()
                sender.close()
            return [_outcome(process, receiver) for process, (receiver, _) in zip(processes, pipes, strict=True)]
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()


def _outcome(process, receiver):
    assert wait([receiver], _HANG), "a rank hangs"
    try:
        return receiver.recv()
    except EOFError:
        process.join()
        return "exit", process.exitcode


def _rank(rank, size, folder, place, arguments, options, sender):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(size), "CUDA_VISIBLE_DEVICES": ""}
    if sys.platform == "linux":
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    ranks_module.LAST_WORDS = 0
    try:
        # pytest's test modules cannot always be imported by name.
        spec = importlib.util.spec_from_file_location(place[2], place[0])
        sys.modules[place[2]] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        with ranks_module.join(1, dist.FileStore(f"{folder}/store", size)) as ranks:
            result = "returned", getattr(module, place[1])(ranks, *arguments, **options)
    except LehrError as error:
        result = "error", str(error)
    except SystemExit as stop:
        result = "exit", stop.code
    except BaseException:
        result = "crashed", traceback.format_exc()
    sender.send(result)
    os._exit(0)
