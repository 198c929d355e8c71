"""torchrun's command line."""

from lehr.params.runtime import Runtime


def torchrun_arguments(runtime: Runtime) -> str:
    """What comes between `torchrun` and `-m lehr.stage`. `--standalone` picks a free port."""
    return f"--standalone --nproc-per-node {runtime.processes()}"
