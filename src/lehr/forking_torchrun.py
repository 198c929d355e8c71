"""torchrun for a job of one process on a CPU. `lehr.launch` runs this module with torchrun's own arguments.

The `torchrun` command imports torch, and then starts a Python that imports it again. That takes longer than a small
model takes to train. Here torch and the stage's code are imported once, and torchrun forks its rank. For the same
reason, a small model is then scored here, so that its evaluation's job finds the result in the store.

Nothing may compute with torch before that fork, since OpenMP's threads would not survive it. A GPU's job cannot
fork at all: torchrun has started CUDA by then.
"""

import atexit
import importlib
import signal
import sys
import traceback
from contextlib import suppress

import lehr.stage
from lehr.disk import read_json
from lehr.pipeline.kinds import KINDS
from lehr.pipeline.project import Project
from lehr.pipeline.runner import build_ahead, lasting

_AS_RANK = "rank"


def main(arguments: list[str]) -> None:
    """Do what `torchrun OPTIONS -m lehr.stage ID` does, and then build the stage's follow-up, if it has one."""
    *options, _, _, stage = arguments
    project = Project.here()
    kind = KINDS[read_json(project.spec_file(stage))["kind"]]
    with lasting():
        from torch.distributed import run as torchrun

        importlib.import_module(kind.module)
    # With `--run-path`, torchrun calls a script in the rank's process instead of starting a program.
    torchrun.main([*options, "--run-path", __file__, _AS_RANK, stage])

    follow_up = read_json(project.launch_file(stage)).get("follow_up")
    if follow_up:
        _restore_signals()
        lehr.stage.attach_to_launcher()
        # The training has succeeded, whatever happens here. The follow-up's own job meets any error again, and tells.
        with suppress(Exception):
            build_ahead(project, follow_up)


def _run_rank(stage: str) -> None:
    """Run the stage in the forked process, as if that were a new Python."""
    _restore_signals()
    atexit._clear()  # These are torchrun's.
    status: int | str
    try:
        status = lehr.stage.main(stage)
    except SystemExit as request:
        status = request.code or 0
    except Exception:  # torchrun would hold the traceback back, and then show it twice.
        traceback.print_exc()
        status = 1
    finally:
        atexit._run_exitfuncs()  # A forked process would end without them, and a plug-in may have some.
    if status != 0:  # torchrun would wait for ever for the return value of a rank that exits with 0.
        sys.exit(status)


def _restore_signals() -> None:
    """Remove torchrun's signal handlers, which raise an exception."""
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


if __name__ == "__main__":
    if sys.argv[1] == _AS_RANK:
        _run_rank(sys.argv[2])
    else:
        main(sys.argv[1:])
