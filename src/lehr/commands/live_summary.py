"""A summary of a project whose pipeline has not finished, for `lehr dashboard`."""

from pathlib import Path

from lehr.analysis.summary import Summary
from lehr.commands.unfinished import Unfinished, unfinished_work
from lehr.errors import LehrError
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.project import REPORT, Project
from lehr.pipeline.spec import Spec
from lehr.pipeline.stage_status import stage_statuses
from lehr.report.summarise import Stage, summarise


def summary_so_far(project: Project) -> Summary | None:
    """Summarise the finished models and those that are training. Returns None if results/summary.json is as new."""
    stored = project.results / "summary.json"
    unfinished = unfinished_work(project)
    written = stored.stat().st_mtime if stored.exists() else 0
    has_news = any(attempt.running or attempt.last_written > written for attempt in unfinished.values())
    if not (project.root / "params.yaml").exists() or (stored.exists() and not has_news):
        return None
    plan = make_plan(project)
    statuses = stage_statuses(project, plan)
    if statuses[REPORT].published:
        return None

    built = {stage: status.artefact for stage, status in statuses.items() if status.artefact}
    stages = {stage: Stage.of(result.folder, result.manifest) for stage, result in built.items()}
    sections = {}
    for section, name, _ in plan.params.models():
        status, attempt = statuses[f"models/{name}"], unfinished.get(f"models/{name}")
        is_planned = attempt is not None and status.entry is not None and attempt.entry == status.entry.folder
        if status.artefact is None and attempt and is_planned and attempt.last_rows and "training" in attempt.record:
            stages[status.spec.id] = _in_progress(status.spec, attempt)
        if status.spec.id in stages:
            sections[name] = section
            scores = plan.specs[f"evals/{name}"]
            stages.setdefault(scores.id, Stage(Path(), scores.essence(), "waiting", {}))
    if not sections:
        raise LehrError("no model has begun to train, so there is nothing to draw yet. `lehr status` shows the state.")
    return summarise(stages, sections, plan.params.report)


def _in_progress(spec: Spec, attempt: Unfinished) -> Stage:
    training, row = attempt.record["training"], attempt.last_rows[-1]
    own_tokens = max(0, row["tokens"] - training["tokens_before"])
    facts = training["sizes"] | {
        "steps": row["step"],
        "own_tokens": own_tokens,
        "own_flops": own_tokens * training["sizes"]["flops_per_token"],
        "cooled": False,
        "reason": f"at step {row['step']:,} of {training['steps']:,}",
    }
    return Stage(attempt.folder, spec.essence(), "training" if attempt.running else "stopped", facts)
