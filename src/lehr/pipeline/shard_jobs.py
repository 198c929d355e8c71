"""Several Snakemake jobs for the shards of one large source, so that a cluster spreads the work.

These jobs are not stages, and publish nothing. Each tokenises its share of the source's parts into the store's cache,
where the shards stage then finds them. Under DVC, or if a job's work is lost, the stage does that work itself.
"""

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from lehr.errors import exiting_on_errors
from lehr.pipeline.project import Project
from lehr.pipeline.runner import context_of
from lehr.pipeline.stages import shards

if TYPE_CHECKING:
    from lehr.pipeline.stage_status import StageStatus

MARK = ".plan/jobs/{stage}/{job}-of-{jobs}"
"""The file that tells Snakemake that a job is done."""


def marks(standings: Mapping[str, "StageStatus"]) -> Callable[[Any], list[str]]:
    """Return the Snakemake input function that asks for a shards stage's jobs."""

    def marks_of_stage(wildcards: Any) -> list[str]:
        status = standings[wildcards.stage]
        jobs = int(status.spec.estimate.get("jobs", 0))
        if status.state == "cached" or jobs <= 1:
            return []
        return [MARK.format(stage=wildcards.stage, job=job, jobs=jobs) for job in range(1, jobs + 1)]

    return marks_of_stage


def run_job(project: Project, stage: str, job: int, jobs: int) -> None:
    """Tokenise one job's share, unless the store has the whole stage. `job` counts from 1."""
    context = context_of(project, stage)
    if context.entry.finished(context.code) is None:
        with context.holding_inputs():
            shards.run(context, job - 1, jobs)


if __name__ == "__main__":
    with exiting_on_errors():
        run_job(Project.here(), sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
