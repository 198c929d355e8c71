"""CUDA graphs: a function's kernels are recorded once, and then launched by one call.

Python takes longer to launch a small model's kernels than a GPU takes to run them. A graph has fixed shapes and
addresses, so it reads its inputs from tensors that the caller refills, and writes its output to the same one each time.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

Replay = Callable[[], Tensor]


class Recorder:
    """Records graphs that share their memory. So each replay may overwrite what another has left."""

    def __init__(self) -> None:
        self.last: dict[torch.device, torch.cuda.CUDAGraph] = {}
        """Keeps that memory for the next graph. torch would else free it only when the GPU is full."""

    def record(self, function: Callable[[], Tensor], device: torch.device) -> Replay:
        """Record a function, without running its kernels.

        It must have run before, so that the libraries are set up, and must not have made the host wait.
        """
        graph = torch.cuda.CUDAGraph()
        pool = self.last[device].pool() if device in self.last else None
        # A graph cannot take the allocator's cached blocks, nor free them. Freeing them each time would be slow.
        free, total = torch.cuda.mem_get_info(device)
        if free < total / 2:
            torch.cuda.empty_cache()
        with torch.cuda.stream(_recording_stream(device)), uncached_autocast():
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                output = function().detach()
            finally:
                graph.capture_end()
        self.last[device] = graph

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


def uncached_autocast() -> torch.autocast:
    """Return the present autocast without its cached copies of the weights, which would go stale between replays."""
    return torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)


@cache
def _recording_stream(device: torch.device) -> torch.cuda.Stream:
    """CUDA cannot record the default stream. Each new one would get a workspace of cuBLAS's, for good."""
    return torch.cuda.Stream(device)


@contextmanager
def noting_host_waits(device: torch.device) -> Iterator[list[str]]:
    """Gives a list that afterwards holds the file and line of each wait. Only CUDA can tell of them."""
    waits: list[str] = []
    if device.type != "cuda":
        yield waits
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    for warning in caught:
        if "called a synchronizing CUDA operation" in str(warning.message):
            waits.append(f"{Path(warning.filename).name}:{warning.lineno}")
