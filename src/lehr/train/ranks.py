"""The processes that torchrun started, how each sets torch up, and what they decide together."""

import ctypes
import json
import os
import platform
import re
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lehr.contention import share_cores
from lehr.disk import digest
from lehr.errors import LehrError
from lehr.hardware import M_MMAP_THRESHOLD, M_TRIM_THRESHOLD
from lehr.model.devices import claim
from lehr.model.kernels.torch_private import default_store

T = TypeVar("T")

# Long enough for one rank to save or fetch a large checkpoint. A rank that dies is noticed at once, not by this.
_TIMEOUT = timedelta(hours=2)
_PEER_GONE = re.compile(r"Connection (closed|reset) by peer|Broken pipe|Socket closed|Read error|remote process exited")
_CONTAINERS: dict[str, Any] = {"dict": dict, "list": list, "tuple": tuple, "set": set}
LAST_WORDS = 5.0  # Seconds that a rank leaves another to explain a failure. torchrun ends the wait as soon as it has.


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks of a job, and the ways in which they exchange values.

    `join` makes one in each process. The default is a job of one rank, on the CPU. Every rank must call `total`, `any`,
    `gather` and `lead` in the same order, as each of those is a collective.
    """

    rank: int = 0
    size: int = 1
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    hosts: Any = None
    """A gloo group, through which hosts agree without waiting for their GPUs."""
    before_collectives: list[Callable[[], None]] = field(default_factory=list, compare=False)
    """Called before each exchange. See `fsdp.in_lockstep`."""

    @property
    def leader(self) -> bool:
        """Whether this is the rank that writes files."""
        return self.rank == 0

    def share(self, items: Sequence[T]) -> Sequence[T]:
        """Return this rank's part of some items. Parts differ by at most one item, and may be empty."""
        start = len(items) * self.rank // self.size
        end = len(items) * (self.rank + 1) // self.size
        return items[start:end]

    def total(self, values: Tensor) -> Tensor:
        """Sum a tensor over the ranks, in place."""
        if self.size > 1:
            for action in self.before_collectives:
                action()
            group = self.hosts if values.device.type == "cpu" else None
            dist.all_reduce(values, group=group)
        return values

    def any(self, *flags: bool) -> list[bool]:
        """Return, for each flag, whether it is true on any rank."""
        if self.size == 1:
            return list(flags)
        counts = self.total(torch.tensor(flags, dtype=torch.int32))
        return [count > 0 for count in counts.tolist()]

    def gather(self, value: T) -> list[T]:
        """Give every rank's value to every rank. It travels as JSON, so it holds only plain values and containers."""
        message = bytearray(json.dumps(_tagged(value)).encode())
        if self.size == 1:
            return [json.loads(message, object_hook=_untagged)]
        # `all_gather` needs tensors of one size, so each message is padded with spaces, which JSON ignores.
        lengths = torch.zeros(self.size, dtype=torch.int64)
        lengths[self.rank] = len(message)
        longest = int(self.total(lengths).max())
        received = [torch.empty(longest, dtype=torch.uint8) for _ in range(self.size)]
        sent = torch.frombuffer(message.ljust(longest), dtype=torch.uint8)
        dist.all_gather(received, sent, group=self.hosts)
        return [json.loads(tensor.numpy().tobytes(), object_hook=_untagged) for tensor in received]

    def lead(self, action: Callable[[], Any]) -> Any:
        """Call `action` on the leader, and give every rank its result, as `gather` would, or its LehrError."""
        result = None
        problem = None
        if self.leader:
            try:
                result = action()
            except LehrError as error:
                problem = str(error)
        result, problem = self.gather((result, problem))[0]
        if problem is not None:
            raise LehrError(problem)
        return result


def _tagged(value: Any) -> Any:
    """Wrap each container as {kind: items}, because JSON would turn tuples into lists and keys into strings."""
    if isinstance(value, dict):
        return {"dict": [[_tagged(key), _tagged(item)] for key, item in value.items()]}
    for kind, container in _CONTAINERS.items():
        if isinstance(value, container):
            return {kind: [_tagged(item) for item in value]}
    if hasattr(value, "tolist"):  # A tensor, or one of NumPy's values.
        return value.tolist()
    return value


def _untagged(tagged: dict[str, Any]) -> Any:
    ((kind, items),) = tagged.items()
    return _CONTAINERS[kind](items)


@contextmanager
def join(threads: int, store: Any = None, accelerator: str = "auto") -> Iterator[Ranks]:
    """Set torch up in a process of a torchrun job, or in a lone one, and yield its `Ranks`.

    When several ranks fail alike, only one reports it. `store` stands in for torchrun's key-value store.
    """
    tune_cpu(threads)
    device = _choose_device(accelerator)
    claim(device)
    size = int(os.environ.get("WORLD_SIZE", 1))
    if size == 1:
        yield Ranks(device=device)
        return

    rank = int(os.environ["RANK"])
    gpu = device if device.type == "cuda" else None
    backend = "nccl" if gpu else "gloo"
    dist.init_process_group(backend, timeout=_TIMEOUT, device_id=gpu, store=store, rank=rank, world_size=size)
    hosts = dist.new_group(backend="gloo", timeout=_TIMEOUT)
    try:
        yield Ranks(rank, size, device, hosts)
        dist.barrier(group=hosts)
    except LehrError as error:
        if _first_to_say(str(error)):
            raise
        time.sleep(LAST_WORDS)
        raise SystemExit(1) from None
    except RuntimeError as error:
        if not _PEER_GONE.search(str(error)):
            raise
        time.sleep(LAST_WORDS)
        raise LehrError(f"rank {rank} lost touch with another rank. Run the same command to go on.") from None
    dist.destroy_process_group()


def _choose_device(accelerator: str) -> torch.device:
    """Return this rank's device, for the setting `runtime.accelerator`."""
    if accelerator == "mps":
        if not torch.backends.mps.is_available():
            raise LehrError(
                f"runtime.accelerator is mps, and torch {torch.__version__} finds no Apple GPU here. It needs a Mac "
                "with Apple silicon, and an arm64 Python."
            )
        return torch.device("mps")
    if accelerator == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if os.environ.get("LEHR_GPUS"):  # `lehr.launch` sets it when it has leased GPUs for this job.
            raise LehrError(
                f"nvidia-smi shows GPUs, and torch {torch.__version__} cannot use them. Install a torch that fits the "
                "driver, or set runtime.accelerator: cpu."
            )
        return torch.device("cpu")
    wanted = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if wanted > torch.cuda.device_count():
        raise LehrError(f"runtime.devices is {wanted}, and this job sees {torch.cuda.device_count()} GPUs.")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def _first_to_say(message: str) -> bool:
    """Whether no other rank has failed with these words. It needs no collective, since the others may never fail."""
    with suppress(RuntimeError):
        ranks_that_said_it = default_store().add(f"lehr/error/{digest(message)}", 1)
        return ranks_that_said_it == 1
    return True


def tune_cpu(threads: int) -> None:
    """Set the threads, flush denormals and keep freed memory. Call it before torch starts its threads."""
    torch.set_flush_denormal(True)  # Small probabilities and moments otherwise slow a CPU many times over.
    torch.set_num_threads(threads)
    share_cores(threads)
    user_tuned_malloc = any(name.startswith("MALLOC_") and name.endswith("THRESHOLD_") for name in os.environ)
    has_glibc = platform.libc_ver()[0] == "glibc"
    if has_glibc and not user_tuned_malloc and not torch.cuda.is_available():
        # Or glibc hands freed activations back to the kernel, which costs a page fault for each 4 kB of them.
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_TRIM_THRESHOLD, 2**31 - 1)
        mallopt(M_MMAP_THRESHOLD, 32 << 20)  # Larger blocks still go back, so that they cannot fragment the heap.
