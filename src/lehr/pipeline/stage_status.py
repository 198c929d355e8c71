"""Which stages are cached, which can resume and which must run, and why."""

from dataclasses import dataclass, field, replace

from lehr.pipeline.changes import change_since
from lehr.pipeline.forecast import NO_FULL_CHECKPOINT, Forecast, Forecaster, first_of, latest_training, restart_notice
from lehr.pipeline.kinds import KINDS
from lehr.pipeline.plan.build import Plan
from lehr.pipeline.project import Project, in_checkout
from lehr.pipeline.spec import Artefact, Spec
from lehr.pipeline.store.contents import StoreContents, artefact_if_any
from lehr.pipeline.store.entries import Code, Entry
from lehr.pipeline.store.hashes import code_hashes
from lehr.pipeline.store.locks import store_lock


@dataclass(frozen=True)
class StageStatus:
    """Where one stage stands."""

    spec: Spec
    code: Code
    state: str
    """`cached`, `resumable` or `to run`."""
    why: str = ""
    artefact: Artefact | None = None
    published: bool = False
    """Whether results/ holds it already."""
    entry: Entry | None = None
    """Its place in the store, known once all that it needs is cached."""
    forecast: Forecast | None = None
    """For a training stage that is not cached."""
    restart: str | None = None
    """A warning, if it will train steps again."""
    reuses: set[str] = field(default_factory=set)
    """The fingerprints of other work in the store that it can take over."""

    @property
    def other_code(self) -> bool:
        """Whether it is kept although other code built it."""
        return self.artefact is not None and self.artefact.manifest["code"] != self.code.hash


def stage_statuses(project: Project, plan: Plan) -> dict[str, StageStatus]:
    """Return each stage's status. Intact results that the store lacks are linked into it on the way."""
    modules = {stage: KINDS[spec.kind].module for stage, spec in plan.specs.items()}
    hashes = code_hashes(modules.values(), project.work / "cache" / "code.json")
    automatic = "ask" if in_checkout(project.root) else "keep"
    statuses: dict[str, StageStatus] = {}
    cached: dict[str, Artefact] = {}
    for stage, spec in plan.specs.items():
        policy = (spec.runtime or plan.params.runtime).on_code_change
        code = Code(hashes[modules[stage]], automatic if policy == "auto" else policy)
        status = statuses[stage] = _look_up(project, spec, code, cached)
        if status.artefact:
            cached[stage] = status.artefact

    for folder in project.results.glob("models/*"):  # A model that has left the plan may be back under another name.
        if folder.is_dir() and f"models/{folder.name}" not in statuses:
            _adopt_published(project, f"models/{folder.name}")
    # The store is listed only now, when it has all that results/ had.
    forecaster = Forecaster(StoreContents(project), dict(cached))
    causes: dict[str, str] = {}
    for stage, status in statuses.items():
        if status.state != "cached":
            statuses[stage] = _explained(status, forecaster, causes)
    return statuses


def _look_up(project: Project, spec: Spec, code: Code, cached: dict[str, Artefact]) -> StageStatus:
    published = _adopt_published(project, spec.id)
    if any(need.stage not in cached for need in spec.needs.values()):
        return StageStatus(spec, code, "to run")
    entry = Entry(project, spec.id, spec.fingerprint(cached))
    is_current = published is not None and published.manifest["fingerprint"] == entry.fingerprint
    if published and is_current and code.accepts(published.manifest["code"]):
        return StageStatus(spec, code, "cached", artefact=published, published=True, entry=entry)
    if stored := entry.finished(code):
        return StageStatus(spec, code, "cached", "in the store", artefact=stored, entry=entry)
    if entry.resumable(code):
        return StageStatus(spec, code, "resumable", "has a checkpoint", entry=entry)
    return StageStatus(spec, code, "to run", "files damaged" if published is None else "the code changed", entry=entry)


def _adopt_published(project: Project, stage: str) -> Artefact | None:
    """Return a stage's result in results/ if it is intact. It may be about to be replaced, so the store gets it too."""
    published = artefact_if_any(project.folder(stage))
    if published is None or published.manifest["stage"] != stage:  # The user may have copied another's folder.
        return None
    entry = Entry.of(project, published)
    if entry.altered_files(published):
        return None
    with store_lock(project):
        entry.adopt(published)
    return published


def _explained(status: StageStatus, forecaster: Forecaster, causes: dict[str, str]) -> StageStatus:
    """Add to the status of a stage that is not cached why it must run and, if it trains, from which step.

    `causes` gathers, by stage, the edit that makes each one run. A later stage quotes that of the one it waits for.
    """
    spec, store = status.spec, forecaster.store
    trains = KINDS[spec.kind].trains
    forecaster.foresee(spec, status.code)
    earlier = latest_training(store, spec.id) if trains else None
    published = artefact_if_any(store.project.folder(spec.id))
    if earlier is not None and (earlier.essence is not None or published is None):
        change = change_since(store, earlier.essence, earlier.inputs, spec, forecaster.content)
    elif published is not None:
        change = change_since(store, published.manifest["spec"], published.manifest["inputs"], spec, forecaster.content)
    else:
        change = "new"

    why = cause = change or status.why
    if status.state == "resumable":
        why = status.why
    elif not change and status.entry is None:
        needs = [need.stage for need in spec.needs.values()]
        waiting = first_of(forecaster.unknown, needs) or next(stage for stage in needs if stage in causes)
        why = f"if {waiting} changes"
        cause = causes[waiting]
    if change == "new":
        causes[spec.id] = f"{spec.id} is new"
    else:
        causes[spec.id] = f"in {spec.id}, {change}" if change else cause

    reuses = set()
    if trains:
        forecast = forecaster.training(spec, status.code, earlier)
        reuses = {attempt.entry.name for attempt in forecast.reused}
        if why == "new" and forecast.reused and forecast.share_left < 1:
            why = f"new, with checkpoints of {forecast.reused[0].stage}"
        lost_by = NO_FULL_CHECKPOINT if status.state == "resumable" and not change else cause
        status = replace(status, forecast=forecast, restart=restart_notice(earlier, forecast, lost_by))
    if spec.id in forecaster.content:
        reuses.add(forecaster.content[spec.id].manifest["fingerprint"])
    elif spec.kind == "synthetic" and published and status.code.accepts(published.manifest["code"]):
        forecaster.foresee_pairs(spec, published)
    return replace(status, why=why, reuses=reuses)
