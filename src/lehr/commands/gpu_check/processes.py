"""Running each part in a process of its own, so that no CUDA error, crash or hang can end the whole check."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from multiprocessing import Pipe
from pathlib import Path
from queue import SimpleQueue
from typing import Any, Literal

import psutil

WORKER = [sys.executable, "-u", "-m", "lehr.commands.gpu_check.worker"]
_LOG_LINES = 60
_SECONDS_TO_DIE = 3  # A process that hangs in the driver may never do so.


@dataclass(frozen=True)
class Options:
    """What the user asked for."""

    device: str | None = None
    """None is the first NVIDIA GPU, else Apple's."""
    micro_batch: int | None = None
    compile: bool = True
    profile: bool = False
    small: bool = False
    only: tuple[str, ...] = ()
    minutes: float = 7.5


@dataclass(frozen=True)
class Result:
    """A row of the table. A check gives the first three fields, and its `Part` adds the others."""

    status: Literal["ok", "skipped", "too large", "failed", "timed out"]
    detail: str
    figures: dict[str, Any] = field(default_factory=dict)
    part: str = ""
    check: str = ""
    seconds: float = 0.0
    log: list[str] = field(default_factory=list)
    """The last lines that were printed during the check."""

    @property
    def is_failure(self) -> bool:
        """Whether it makes the command fail."""
        return self.status in ("failed", "timed out")


class Part:
    """Some checks that share a worker. The worker starts at once, and imports torch while it waits for its turn."""

    def __init__(self, name: str, options: Options, scratch: Path) -> None:
        self.name, self.options, self.scratch = name, options, scratch
        # It stays open, since after Ctrl-C a part's thread may still read it while `scratch` is being deleted.
        self.log = (scratch / f"{name}.log").open("a+", errors="replace")
        self.closed = False
        self._start()

    def run(self, deadline: float, share: float = 1.0) -> Iterator[Result]:
        """Yield a result for each check, by the deadline. No single check gets more than a `share` of the time."""
        longest = share * (deadline - time.monotonic())
        listing = self._ask("", deadline)
        if listing.is_failure:
            yield replace(listing, check=self.name)
        is_spoilt = False
        for check in listing.figures.get("checks", ()):
            if self.closed or time.monotonic() >= deadline:
                yield Result("timed out", "no time was left for it", part=self.name, check=check)
                continue
            if is_spoilt:
                self._kill()
                self._start()
            result = self._ask(check, min(deadline, time.monotonic() + longest))
            # A failure without figures is an error, a crash or a hang. After those, CUDA may refuse all further work.
            is_spoilt = result.is_failure and not result.figures
            yield result
        self.close()

    def close(self) -> None:
        """End the worker, which frees its share of the GPU."""
        self.closed = True
        self._kill()

    def _start(self) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self.worker = subprocess.Popen(
                [*WORKER, self.name, json.dumps(asdict(self.options)), self.scratch, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"HF_HUB_OFFLINE": "1", "LEHR_CACHE": str(self.scratch / "cache")},
                start_new_session=True,  # Ctrl-C is for the command, which then ends its workers.
            )

    def _ask(self, check: str, deadline: float) -> Result:
        """Have the worker run a check or, given no name, list its checks."""
        started = time.monotonic()
        try:
            self.connection.send_bytes(check.encode())
            if self.connection.poll(max(0, deadline - started)):
                # Strict JSON has no NaN, and a broken path may well give one.
                result = Result(**json.loads(self.connection.recv_bytes(), parse_constant=lambda _: None))
            else:
                self.worker.send_signal(signal.SIGUSR1)  # The worker prints where it stands.
                time.sleep(0.3)
                result = Result("timed out", "it hangs, or needs more than its share of --minutes")
        except (EOFError, ConnectionError):
            self._kill()
            code = self.worker.returncode or 0
            cause = f"signal {-code}: {signal.strsignal(-code)}" if code < 0 else f"status {code}"
            result = Result("failed", f"its process ended with {cause}")
        self.log.seek(0)
        lines = self.log.read().splitlines()
        self.log.truncate(0)
        seconds = round(time.monotonic() - started, 1)
        return replace(result, part=self.name, check=check, seconds=seconds, log=lines[-_LOG_LINES:])

    def _kill(self) -> None:
        if self.worker.poll() is None:
            kill_tree(self.worker.pid)
        with suppress(subprocess.TimeoutExpired):
            self.worker.wait(_SECONDS_TO_DIE)


def kill_tree(pid: int) -> None:
    """Kill a process and all that it started. Its group would not do: torchrun's ranks may leave that."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (*root.children(recursive=True), root):
            with suppress(psutil.NoSuchProcess):
                process.kill()


def side_by_side(runs: Sequence[Iterator[Result]]) -> Iterator[Result]:
    """Follow the runs of several parts at once, and yield their results as they come."""
    results: SimpleQueue[Result | None] = SimpleQueue()

    def collect(run: Iterator[Result]) -> None:
        try:
            for result in run:
                results.put(result)
        finally:
            results.put(None)

    for run in runs:
        threading.Thread(target=collect, args=[run], daemon=True).start()
    for _ in runs:
        yield from iter(results.get, None)


def in_turn(parts: Sequence[Part], deadline: float) -> Iterator[Result]:
    """Run parts one after another. Time that a part does not use goes to the later ones."""
    for index, part in enumerate(parts):
        # Parts differ in length, so each may take about twice an even share. A hang still leaves the others some.
        share = max(1 / 3, 2 / (len(parts) - index + 1))
        yield from part.run(after_share(share, deadline))


def after_share(share: float, deadline: float) -> float:
    """Return the moment at which a share of the time until the deadline has passed."""
    now = time.monotonic()
    return now + share * (deadline - now)
