"""The errors that users see without a traceback."""

import errno
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from difflib import get_close_matches

from lehr.url_secrets import masked_text

# Only torch's CUDA allocator raises OutOfMemoryError. The driver, cuBLAS, cuDNN, cuFFT, Triton, MPS and the CPU's
# allocator each say it in their own words.
_OUT_OF_MEMORY = re.compile(
    r"OutOfMemoryError|out of memory|_ALLOC_FAILED|ALLOCATION_FAILED|can't allocate memory|Invalid buffer size"
)
_MOST_CHOICES = 60
# The last is how NumPy reports a short write.
_DISK_FULL = re.compile(
    r"No space left on device|[Dd]is[kc] quota exceeded|File too large|\d+ requested and \d+ written"
)


class LehrError(Exception):
    """An error that the user can fix. The message names the file, line or key, and the cause."""

    def __str__(self) -> str:
        return masked_text(super().__str__())  # Errors end up in logs, and in reports of bugs.


class MissingFiles(LehrError):
    """Nothing is at a path, as when a clone lacks the data. That differs from files that are there and unreadable."""


@contextmanager
def about(subject: str) -> Iterator[None]:
    """Put what a block works on, such as `params.yaml: sources.web`, in front of the errors that it raises."""
    try:
        yield
    except LehrError as error:
        kind = type(error) if isinstance(error, ConnectionError) else LehrError  # Planning goes on through an outage.
        raise kind(f"{subject}: {error}") from None


def nearest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that points from a wrong word to the valid ones."""
    options = [str(choice) for choice in choices]
    if not options:
        return "There are none."
    meant = _probably_meant(str(word).lower(), options)
    if meant is not None:
        return f"Did you mean '{meant}'?"
    listed = ", ".join(options[:_MOST_CHOICES])
    if len(options) > _MOST_CHOICES:
        listed += f", and {len(options) - _MOST_CHOICES:,} more"
    return f"Choose from: {listed}."


def _probably_meant(word: str, options: list[str]) -> str | None:
    """Return the option that a word misspells, or else the only one of which it is a whole part."""
    by_lower_case = {option.lower(): option for option in options}
    cutoff = 0.65 if len(word) <= 3 else 0.75  # One wrong letter of three still counts as a slip.
    matches = get_close_matches(word, by_lower_case, n=1, cutoff=cutoff)
    if matches:
        return by_lower_case[matches[0]]
    containing = [option for option in options if word in re.split(r"[/._]", option.lower())]
    return containing[0] if len(containing) == 1 else None


def missing_extra(extra: str, purpose: str) -> LehrError:
    """Build the error for an optional dependency that is not installed."""
    return LehrError(f"{purpose} needs lehr's '{extra}' extra. In lehr's source folder, run: pip install '.[{extra}]'")


def is_out_of_memory(error: BaseException | None) -> bool:
    """Whether an error comes of a lack of memory, even if torch's compiler has wrapped it in one of its own."""
    while error is not None:
        if isinstance(error, MemoryError):
            return True
        if isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(f"{type(error).__name__}: {error}"):
            return True
        error = getattr(error, "inner_exception", error.__cause__)
    return False


@contextmanager
def explaining_disk_errors() -> Iterator[None]:
    """Turn a full disk, or a file system's other refusals, into an error without a traceback."""
    try:
        yield
    except LehrError:
        raise
    except Exception as error:
        is_full = _DISK_FULL.search(str(error)) is not None  # Libraries in Rust and C++ give only the system's words.
        is_refused = isinstance(error, OSError) and error.errno in (errno.EACCES, errno.EROFS)
        if is_full:
            raise LehrError(
                f"a file could not be written: {error}. Make room, and run the same command to go on."
            ) from None
        if is_refused:
            raise LehrError(f"a file could not be opened: {error}.") from None
        raise


@contextmanager
def exiting_on_errors(status: int = 1) -> Iterator[None]:
    """End a command at an error that the user can fix, with its message and no traceback."""
    try:
        with explaining_disk_errors():
            yield
    except LehrError as error:
        with suppress(OSError):  # The log may be on the disk that is full.
            print(f"error: {error}", file=sys.stderr, flush=True)
        sys.exit(status)


def check_format(found: object, known: int, what: object) -> None:
    """Refuse a stored file that a later release wrote."""
    if not isinstance(found, int):
        raise LehrError(f"{what} has no format number, so lehr did not write it.")
    if found > known:
        raise LehrError(f"{what} has format {found}, and this lehr reads up to format {known}. Upgrade lehr.")
