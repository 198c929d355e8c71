"""Several Snakemake jobs for one stage's work on a large source, so that a cluster spreads it.

These jobs are not stages, and publish nothing. Each does its share of one step into the store's cache, where the jobs
of the next step and then the stage find it. Under DVC, or if a job's work is lost, the stage does that work itself.
"""

import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from lehr.disk import digest
from lehr.errors import exiting_on_errors
from lehr.pipeline.project import Project
from lehr.pipeline.runner import run_share
from lehr.pipeline.spec import Spec

if TYPE_CHECKING:
    from lehr.pipeline.stage_status import StageStatus

MARK = ".plan/jobs/{stage}/{job}-of-{jobs}"
"""The file that tells Snakemake that a job is done. `job` is a step and a number from 1, such as `read-3`."""
_JOBS_FOR_ONE_ON_HASHES = 8  # A document's hash takes far less work than its text.


def steps(spec: Spec) -> dict[str, int]:
    """Return the steps that jobs do ahead of a stage, in order, with the number of jobs for each."""
    jobs, settings = int(spec.estimate.get("jobs", 0)), spec.settings
    if jobs <= 1:  # So it is for ready-made tokens and media too, which lack the settings below.
        return {}
    found = {"tokenise" if spec.kind == "shards" else "search": jobs}
    if spec.kind == "source":
        found = {"read": jobs}
        if not settings["recurring_lines"]:  # Those are removed in one piece, which the other steps would wait for.
            found["deduplicate"] = jobs if settings["near_duplicates"] else jobs // _JOBS_FOR_ONE_ON_HASHES
            found["search"] = jobs if settings["adjust_split"] and settings["validation"] else 0
    return {step: count for step, count in found.items() if count > 1}


def marks(statuses: Mapping[str, "StageStatus"]) -> Callable[[Any], list[str]]:
    """Return the Snakemake input function that asks for the jobs that a stage, or another job, waits for."""
    # Models that trained on the same text and take the same evaluations need the same search, so one has it done.
    first_with_work: dict[str, str] = {}
    for stage, status in statuses.items():
        if status.state != "cached" and steps(status.spec):
            first_with_work.setdefault(_work(status.spec), stage)

    def marks_before(wildcards: Any) -> list[str]:
        status = statuses[wildcards.stage]
        earlier = list(steps(status.spec).items())
        if job := wildcards.get("job"):
            earlier = earlier[: [step for step, _ in earlier].index(job.partition("-")[0])]
        if status.state == "cached" or not earlier:
            return []
        stage, (step, jobs) = first_with_work[_work(status.spec)], earlier[-1]
        return [MARK.format(stage=stage, job=f"{step}-{job}", jobs=jobs) for job in range(1, jobs + 1)]

    return marks_before


def _work(spec: Spec) -> str:
    if spec.kind == "evaluate":
        lineage = spec.settings["trained_on"]
        return digest([sorted(lineage["sources"]), lineage["words"], spec.settings["evals"]])
    return digest([spec.settings, [need.stage for need in spec.needs.values()]]) if spec.kind == "gate" else spec.id


if __name__ == "__main__":
    from lehr.data.pieces import Share

    step, _, number = sys.argv[2].partition("-")
    with exiting_on_errors():
        run_share(Project.here(), sys.argv[1], Share(step, int(number) - 1, int(sys.argv[3])))
