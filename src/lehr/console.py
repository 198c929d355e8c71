"""Messages and progress, as plain lines: they read the same in a terminal, a log and beside parallel jobs."""

import os
import sys
import time
from contextlib import suppress


def say(message: str) -> None:
    """Print once a job, however many ranks it has."""
    if os.environ.get("RANK", "0") == "0":
        with suppress(OSError):  # A closed pipe must not stop the checkpoint that follows Ctrl-C.
            print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Print a warning once a job."""
    say(f"warning: {message}")


def short(count: float) -> str:
    """A count as people write it: 1.5M."""
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if size * 0.9995 <= abs(count) < 1e15:
            return f"{count / size:.3g}{unit}"
    return f"{count:.3g}"


def duration(seconds: float) -> str:
    """Seconds as H:MM:SS, or M:SS under an hour."""
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


class Progress:
    """Prints a job's bar and its ETA, every few seconds at first and every minute later on."""

    def __init__(self, label: str, total: float, done: float = 0) -> None:
        self.label, self.total, self.first = label, total, done
        self.started = self.printed = time.monotonic()

    def update(self, done: float, detail: str = "") -> None:
        """Report that `done` of the total is finished."""
        now = time.monotonic()
        elapsed = now - self.started
        if now - self.printed < min(60, 5 + elapsed / 60) or done <= self.first:
            return
        self.printed = now
        left = elapsed * max(0, self.total - done) / (done - self.first)
        share = min(1, done / max(self.total, 1))
        parts = (f"{self.label}: [{'#' * round(10 * share):.<10}] {share:4.0%}", detail, f"ETA {duration(left)}")
        say("  ".join(part for part in parts if part))
