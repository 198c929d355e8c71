"""`python -m lehr.stage ID` runs one stage. It is the command that both engines, and torchrun, launch."""

import fcntl
import os
import sys
import threading
import time
from collections.abc import Callable

from lehr.errors import exiting_on_errors
from lehr.pipeline.project import Project
from lehr.pipeline.runner import run_stage

EXPLAINED = 2
"""The exit status of a stage that has said what went wrong."""
LIFELINE = "LEHR_LIFELINE"
"""The variable that names a file which lehr.launch keeps locked for as long as it lives."""


def die_with_parent() -> None:
    """torchrun puts its workers in sessions of their own, so they would outlive a SIGKILL of the job."""
    parent = os.getppid()

    def wait() -> None:
        while os.getppid() == parent:
            time.sleep(0.1)

    _die_after(wait)


def attach_to_launcher() -> None:
    """Under lehr.launch, end when it ends, and write errors where the user sees them."""
    lifeline = os.environ.pop(LIFELINE, None)
    if lifeline:
        _die_after(lambda: fcntl.flock(os.open(lifeline, os.O_RDONLY), fcntl.LOCK_SH))
        os.dup2(1, 2)  # torchrun's standard error is being kept back, and the stage's must not be.


def _die_after(wait: Callable[[], object]) -> None:
    def watch() -> None:
        try:
            wait()
        finally:
            os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def main(stage: str) -> int:
    """Run a stage, or with `plan`, write the spec files. Returns the exit status, or exits with `EXPLAINED`."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        die_with_parent()
    attach_to_launcher()
    try:
        with exiting_on_errors(EXPLAINED):
            if stage == "plan":
                from lehr.pipeline.engines import plan_for_dvc  # The smallest stages do without its imports.

                plan_for_dvc(Project.here())
            else:
                run_stage(Project.here(), stage)
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
