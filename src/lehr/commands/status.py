"""How far a project has come: as text for `lehr status`, and as a summary for `lehr dashboard`."""

from collections.abc import Mapping
from pathlib import Path
from statistics import fmean

from lehr.analysis.summary import Summary
from lehr.console import duration, named_scores, short
from lehr.disk import read_json
from lehr.errors import LehrError
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.project import REPORT, Project
from lehr.pipeline.stage_status import StageStatus, stage_statuses
from lehr.pipeline.store.contents import Attempt, unfinished_work
from lehr.report.layout import Column, Record, Table
from lehr.report.summarise import Stage, summarise

_HEADINGS = ("model", "state", "steps", "loss", "validation", "tokens/s", "time left")


def status_text(project: Project) -> str:
    """Describe every model of params.yaml, and whatever else is running."""
    statuses = stage_statuses(project, make_plan(project))
    unfinished = unfinished_work(project)
    rows = [_row(status, statuses, unfinished.get(stage)) for stage, status in statuses.items() if _is_model(stage)]
    running = [stage for stage, attempt in unfinished.items() if attempt.running]
    # Such as a model of `dvc exp run -S`, or one that has been taken out of params.yaml meanwhile.
    rows += [_of_attempt(unfinished[stage]) for stage in running if _is_model(stage) and stage not in statuses]
    others = [stage for stage in running if not _is_model(stage)]
    if others:
        closing = f"Also running: {', '.join(others)}."
    elif running:
        closing = "`lehr generate MODEL` and `lehr dashboard` show how far a model has come."
    elif all(status.state == "cached" for status in statuses.values()):
        closing = "Nothing is running, and everything is built."
    else:
        closing = "Nothing is running. To go on, run `snakemake --cores all` or `dvc repro`."
    filled = [heading for heading in _HEADINGS if any(row.get(heading) for row in rows)]
    return "\n".join([*Table(Column.texts(*filled), rows).lines(), "", closing]) if rows else closing


def _is_model(stage: str) -> bool:
    return stage.startswith("models/")


def _is_under_way(status: StageStatus, attempt: Attempt) -> bool:
    """Whether an attempt has trained some of a stage as that is planned now, and the stage has no result."""
    return bool(not status.artefact and status.entry and attempt.entry == status.entry.folder and attempt.last_rows)


def _row(status: StageStatus, statuses: Mapping[str, StageStatus], attempt: Attempt | None) -> Record:
    name = status.spec.name
    if attempt and (attempt.running or _is_under_way(status, attempt)):
        return _of_attempt(attempt)
    if status.artefact is None:
        return {"model": name, "state": "waiting"}
    steps = status.artefact.facts.get("steps")
    row = {"model": name, "state": status.artefact.status, "steps": steps and f"{steps:,}"}
    scored = statuses[f"evals/{name}"].artefact
    if scored is not None and scored.status == "done":
        evals = read_json(scored.folder / "scores.json")["evals"]
        validation = {source: figures for source, figures in evals.items() if figures.get("task") == "validation"}
        # A set that the model trained on has no score.
        scores = {source: each["bpb"] for source, each in validation.items() if each["bpb"] or not each.get("seen")}
        row["validation"] = named_scores(scores)
    return row


def _of_attempt(attempt: Attempt) -> Record:
    name = attempt.stage.removeprefix("models/")
    training, log = attempt.record.get("training"), attempt.last_rows
    if not log:
        return {"model": name, "state": "starting"}
    step = log[-1]["step"]
    losses = [each["loss"] for each in log[-10:] if each["loss"] is not None]
    row = {"model": name, "state": "training" if attempt.running else "stopped"}
    row["steps"] = f"{step:,} of {training['steps']:,}" if training else f"{step:,}"
    row["loss"] = f"{fmean(losses):.3f}" if losses else "not finite"
    if scored := attempt.last_scored():
        row["validation"] = f"{named_scores(scored['evals'])} at step {scored['step']:,}"
    if attempt.running and training:
        row["tokens/s"] = short(log[-1]["tokens_per_second"])
        row["time left"] = duration((training["steps"] - step) * fmean(each["seconds"] for each in log))
    return row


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
        if attempt and _is_under_way(status, attempt) and "training" in attempt.record:
            stages[status.spec.id] = _in_progress(status, attempt)
        if status.spec.id in stages:
            sections[name] = section
            scores = plan.specs[f"evals/{name}"]
            stages.setdefault(scores.id, Stage(Path(), scores.essence(), "waiting", {}))
    if not sections:
        raise LehrError("no model has begun to train, so there is nothing to draw yet. `lehr status` shows the state.")
    return summarise(stages, sections, plan.params.report)


def _in_progress(status: StageStatus, attempt: Attempt) -> Stage:
    training, row = attempt.record["training"], attempt.last_rows[-1]
    own_tokens = max(0, row["tokens"] - training["tokens_before"])
    facts = training["sizes"] | {
        "steps": row["step"],
        "own_tokens": own_tokens,
        "own_flops": own_tokens * training["sizes"]["flops_per_token"],
        "cooled": False,
        "reason": f"at step {row['step']:,} of {training['steps']:,}",
    }
    return Stage(attempt.folder, status.spec.essence(), "training" if attempt.running else "stopped", facts)
