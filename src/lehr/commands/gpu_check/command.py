"""The parts of the check, their share of the time, and a file of results that is safe to publish.

This process never imports torch.
"""

import getpass
import os
import re
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict, replace
from itertools import chain
from pathlib import Path
from typing import Any

from lehr.commands.gpu_check.processes import Options, Part, Result, after_share, in_turn, side_by_side
from lehr.console import duration
from lehr.disk import write_json
from lehr.errors import LehrError, nearest

FORMAT = 1
CHECKS = {"paths": 0.4, "compiled": 0.7, "parallel": 0.5, "study": 1.0}
"""The parts that time nothing, and so run side by side. With each, the share of its time that one check may take."""
TIMINGS = ("gpt2", "llama", "multilingual", "hybrid", "t4", "ternary")
"""Each has the GPU to itself from its first pass on, since both sizing and compiling try things out on it."""

_MACHINE_SHARE = 0.2  # Of the whole time. Importing torch from a cold network disk can take a minute.
_CHECKS_SHARE = 0.3  # Of the time that is left then, if timings follow.

_LONGEST_LINE = 400
_SECRET_VARIABLE = re.compile(r"TOKEN|SECRET|PASSWORD|CREDENTIAL|KEY|AUTH", re.IGNORECASE)
_SHORTEST_SECRET = 8  # Such variables also hold values like `1` and `false`.
_URL = re.compile(r"\b\w+://\S+")
_ADDRESS = re.compile(r"\b\d{1,3}(\.\d{1,3}){3}\b|\[[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*\]")
_QUOTED_PATH = re.compile(r"""(?<=["'])/[^"'\n]+(?=["'])""")  # It may hold spaces.
_BARE_PATH = re.compile(r"""(?<![\w.>/])(-[IL])?(/[^\s/"':,]+){2,}""")
_INSIDE_PACKAGE = re.compile(r".*(?:-packages|/src(?=/lehr/))/(.+)")


def run(options: Options, output: Path) -> Iterator[str]:
    """Yield the command's lines as they come, and raise at the end if anything failed."""
    started = time.monotonic()
    deadline = started + 60 * options.minutes
    chosen = _chosen_parts(options)
    record: dict[str, Any] = {"format": FORMAT, "complete": False, "options": asdict(options)}
    results: list[Result] = []
    with tempfile.TemporaryDirectory(prefix="lehr-gpu-check-") as scratch, ExitStack() as stack:

        def start(name: str) -> Part:
            return stack.enter_context(closing(Part(name, options, Path(scratch))))

        (machine,) = start("machine").run(after_share(_MACHINE_SHARE, deadline))
        if machine.is_failure:
            raise LehrError("\n".join([*machine.log, machine.detail]))
        record["machine"] = machine.figures
        _write(output, record, results)
        yield machine.detail
        options = replace(options, device=machine.figures["device"])

        parts = [start(name) for name in chosen]
        timings = [part for part in parts if part.name in TIMINGS]
        checks_deadline = after_share(_CHECKS_SHARE, deadline) if timings else deadline
        checks = [part.run(checks_deadline, CHECKS[part.name]) for part in parts if part.name in CHECKS]
        for result in chain(side_by_side(checks), in_turn(timings, deadline)):
            results.append(result)
            _write(output, record, results)  # So that a check which is cut short leaves what it had.
            status = result.status.upper() if result.is_failure else result.status
            yield f"{status:9}  {result.part:12}  {result.check:34}  {result.detail}"

    seconds = time.monotonic() - started
    _write(output, record | {"complete": True, "seconds": round(seconds, 1)}, results)
    yield f"The check took {duration(seconds)}."
    yield f"Its figures are in {output}, which you can attach to a bug report."
    failures = sum(result.is_failure for result in results)
    if failures:
        raise LehrError(f"{failures} of the checks failed or timed out.")


def _chosen_parts(options: Options) -> list[str]:
    """Check the options, and list the parts that they ask for."""
    every = [*CHECKS, *TIMINGS]
    for name in options.only:
        if name not in every:
            raise LehrError(f"--only: there is no part '{name}'. {nearest(name, every)}")
    if not options.compile and "compiled" in options.only:
        raise LehrError("--only names the part 'compiled', and --no-compile leaves it out. Drop one of them.")
    if options.device is not None and not re.fullmatch(r"cuda(:(0|[1-9][0-9]?))?|mps|cpu", options.device):
        raise LehrError(f"--device: '{options.device}' is not a device. Write cuda, cuda:N, mps or cpu.")
    if not options.compile:
        every.remove("compiled")
    return [name for name in every if name in options.only or not options.only]


def _write(output: Path, record: dict[str, Any], results: list[Result]) -> None:
    rows = []
    for result in results:
        log = [redacted(line)[:_LONGEST_LINE] for line in result.log]
        rows.append(asdict(result) | {"detail": redacted(result.detail), "log": log})
    try:
        write_json(output, record | {"results": rows})
    except OSError as error:
        raise LehrError(f"--output: {output} cannot be written: {error.strerror}.") from None


def redacted(text: str) -> str:
    """Return a message without secrets, addresses, folders, or the names of this user and this machine."""
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.search(name) and len(value) >= _SHORTEST_SECRET:
            text = text.replace(value, "<secret>")
    home = os.path.expanduser("~")
    if len(home) > 1:
        text = re.sub(rf"{re.escape(home)}\b", "/<home>", text)
    text = _URL.sub("<url>", text)
    text = _ADDRESS.sub("<address>", text)
    text = _QUOTED_PATH.sub(_without_folders, text)
    text = _BARE_PATH.sub(_without_folders, text)

    host = socket.gethostname()
    own_names = {host: "<host>", host.partition(".")[0]: "<host>"}
    with suppress(KeyError, OSError):  # A container's user may have no name.
        own_names[getpass.getuser()] = "<user>"
    for name in filter(None, own_names):
        # An underscore counts as a gap, as in torch's folder torchinductor_NAME.
        text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", own_names[name], text, flags=re.IGNORECASE)
    return text


def _without_folders(path: re.Match[str]) -> str:
    """Return a module's path inside its package, which a traceback needs, or else the file's name alone."""
    inside = _INSIDE_PACKAGE.fullmatch(path[0])
    return inside[1] if inside else path[0].rpartition("/")[2]
