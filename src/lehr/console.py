"""Messages and progress, as plain lines: they read the same in a terminal, a log and beside parallel jobs."""

import os
import re
import sys
import time
from collections.abc import Mapping
from contextlib import suppress

# Control characters but for the tab and the newline, and those that change the direction of the text around them.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def say(message: str) -> None:
    """Print a message to stderr. Only rank 0 does, so a job with many ranks says it once."""
    if os.environ.get("RANK", "0") == "0":
        with suppress(OSError):  # A closed pipe must not stop the checkpoint that follows Ctrl-C.
            print(message, file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """Print a warning, as `say` does."""
    say(f"warning: {message}")


def printable(text: str) -> str:
    """Return a user's text with each character that a terminal would obey written as its Python escape."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def short(count: float) -> str:
    """Format a count as people write it: 1.5M."""
    for unit, size in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3)):
        if size * 0.9995 <= abs(count) < 1e15:  # 999,500 rounds to 1M, and must not come out as 1e+03k.
            return f"{count / size:.3g}{unit}"
    return f"{count:.3g}"


def counted(count: int, noun: str) -> str:
    """Format a count with its noun: 1 file, or 1,200 files."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def duration(seconds: float) -> str:
    """Format seconds as H:MM:SS, or as M:SS under an hour."""
    total_minutes, whole_seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(total_minutes, 60)
    if hours > 0:
        return f"{hours}:{minutes:02}:{whole_seconds:02}"
    return f"{total_minutes}:{whole_seconds:02}"


def rough_duration(seconds: float) -> str:
    """Format an estimate in the unit that suits it: 40 s, 2.5 min, 3 h or 12 days."""
    for unit, size, limit in (("s", 1, 90), ("min", 60, 100), ("h", 3600, 72)):
        if seconds / size < limit:
            return f"{float(f'{seconds / size:.2g}'):g} {unit}"
    return f"{seconds / 86_400:,.0f} days"


def named_scores(scores: Mapping[str, float | None]) -> str:
    """Format validation scores. A lone one goes without its name, and None is one that was not finite."""
    figures = {name: "not finite" if score is None else f"{score:.3f}" for name, score in scores.items()}
    if len(figures) == 1:
        return next(iter(figures.values()))
    return ", ".join(f"{name} {figure}" for name, figure in figures.items())


class Progress:
    """Prints a job's progress bar and its ETA, every few seconds at first and every minute later on."""

    def __init__(self, label: str, total: float, done: float = 0) -> None:
        """`done` is the work that an earlier attempt finished. It counts in the bar, and not in the speed."""
        self.label = label
        self.total = total
        self.done_at_start = done
        self.started_at = time.monotonic()
        self.printed_at = self.started_at

    def update(self, done: float, detail: str = "") -> None:
        """Report that `done` of the total is finished."""
        now = time.monotonic()
        elapsed = now - self.started_at
        interval = min(60, 5 + elapsed / 60)
        if now - self.printed_at < interval or done <= self.done_at_start:
            return
        self.printed_at = now

        seconds_left = elapsed * max(0, self.total - done) / (done - self.done_at_start)
        if seconds_left < 1 and done <= self.total:  # Its result is about to follow.
            return
        fraction = min(1, done / max(self.total, 1))
        bar = ("#" * round(10 * fraction)).ljust(10, ".")
        fields = [f"{self.label}: [{bar}] {fraction:4.0%}"]
        if detail:
            fields.append(detail)
        fields.append(f"ETA {duration(seconds_left)}")
        say("  ".join(fields))
