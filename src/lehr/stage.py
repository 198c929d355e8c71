"""`python -m lehr.stage ID` runs one stage. It is the command that both engines, and torchrun, launch."""

import os
import sys
import threading
import time

from lehr.errors import LehrError
from lehr.pipeline.project import Project


def _die_with_launcher() -> None:
    """torchrun puts its workers in sessions of their own, so they would outlive a SIGKILL of the job."""
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def main(stage: str) -> int:
    """Run a stage, or with `plan`, write the spec files. Returns the exit status."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        _die_with_launcher()
    try:
        if stage == "plan":
            from lehr.pipeline.engines import plan_for_dvc

            plan_for_dvc(Project.here())
        else:
            from lehr.pipeline.runner import run_stage

            run_stage(Project.here(), stage)
    except LehrError as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
