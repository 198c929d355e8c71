"""`lehr discard`, which forces a stage to run again, and `lehr gc`, which frees disk space."""

from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

from lehr.console import say, short
from lehr.data.pieces import unused_pieces
from lehr.disk import remove, write_json
from lehr.errors import LehrError, nearest
from lehr.pipeline.kinds import KINDS
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.project import MANIFEST, Project
from lehr.pipeline.spec import Artefact, Spec
from lehr.pipeline.stage_status import StageStatus, stage_statuses
from lehr.pipeline.store.contents import (
    DISCARDS,
    OPTIMISER_STATE,
    Attempt,
    StoreContents,
    artefact_if_any,
    discard_counts,
)
from lehr.pipeline.store.entries import keep_edited_files
from lehr.pipeline.store.locks import is_held, readers, store_lock, try_lock
from lehr.pipeline.store.publishing import unpublish


@dataclass(frozen=True)
class _Garbage:
    """A folder of the store, or of results/, that params.yaml no longer leads to."""

    folder: Path
    stage: str
    label: str
    trained: bool
    """Whether it holds a finished model that lehr trained."""


def discard(project: Project, name: str) -> str:
    """Delete every result and checkpoint of a stage, so that either engine builds it again. Returns its id."""
    plan = make_plan(project)
    stage = _stage_named(name, list(plan.specs))
    with store_lock(project), ExitStack() as locks:
        store = StoreContents(project)
        folders = store.folders.get(stage, [])
        in_use = readers(project)
        for folder in folders:  # All are checked before any is deleted, so that a refusal changes nothing.
            if folder.name in in_use:
                raise LehrError(f"{in_use[folder.name]} is running, and reads {stage}. Stop it first, or wait for it.")
            lock = try_lock(folder / "lock")
            if lock is None:
                raise LehrError(f"{stage} is running. Stop it first.")
            locks.enter_context(lock)
        for attempt in store.attempts(stage):
            say(f"Deleting {_describe(attempt)}")
        keep_edited_files(project, stage)
        unpublish(project, stage)
        for folder in folders:
            remove(folder)
        counts = discard_counts(project)
        counts[stage] = counts.get(stage, 0) + 1
        write_json(project.work / DISCARDS, counts)
        plan.lock.defaults.pop(stage, None)  # What is built next is new work.
        plan.lock.save()
    return stage


def _stage_named(name: str, stages: list[str]) -> str:
    """Find the stage that a user means: by its id, by a model's name, or else by the end of its id."""
    exact = [stage for stage in (name, f"models/{name}") if stage in stages]
    matches = exact or [stage for stage in stages if stage.endswith(f"/{name}")]
    if not matches:
        raise LehrError(f"There is no stage '{name}'. {nearest(name, stages)}")
    return min(matches, key=lambda stage: stage.count("/"))


def collect_garbage(
    project: Project,
    unfinished: bool = False,
    dry_run: bool = False,
    confirm: Callable[[list[str]], bool] | None = None,
) -> tuple[list[str], int]:
    """Delete what params.yaml no longer leads to. Returns what went, and the bytes that this freed.

    Trained models go only if `confirm`, given their list, returns True. Half-trained runs stay unless `unfinished`.
    So does all that a stage which has yet to run can reuse, and all that a running stage reads.
    """
    statuses = stage_statuses(project, make_plan(project))
    # A stale result goes first, while the store can still tell which of its files are lehr's.
    garbage = _stale_results(project, statuses) + _stale_entries(project, statuses, unfinished)
    trained = [each.label for each in garbage if each.trained]
    if trained and not (confirm and confirm(trained)):
        garbage = [each for each in garbage if not each.trained]

    with store_lock(project):
        being_read = readers(project)
        garbage = [each for each in garbage if not (each.folder.name in being_read or is_held(each.folder / "lock"))]
        freed_bytes = _bytes_freed_by_deleting(file for each in garbage for file in each.folder.rglob("*"))
        if not dry_run:
            _delete(project, garbage)
    deleted = [each.label for each in garbage]

    # While a data stage has yet to run, it may want the pieces that no artefact links to.
    data_stages = [status for status in statuses.values() if status.spec.kind in ("source", "shards")]
    if all(status.state == "cached" for status in data_stages):
        pieces = unused_pieces(project.work / "pieces", 0 if unfinished and not being_read else 3600)
        for piece in pieces:
            freed_bytes += sum(file.stat().st_size for file in piece.iterdir())
            if not dry_run:
                remove(piece)
        if pieces:
            deleted.append(f"{len(pieces)} pieces of read or tokenised files")
    return deleted, freed_bytes


class _Spare(NamedTuple):
    """A full checkpoint of a finished model that no stage reads."""

    step: int
    folder: str
    """Its path in the model's folder."""
    keeps_weights: bool


def free_checkpoints(project: Project, dry_run: bool = False) -> tuple[list[str], int]:
    """Delete what finished models keep only in order to train on. Returns what went, and the bytes that this freed."""
    statuses = stage_statuses(project, make_plan(project))
    specs = [status.spec for status in statuses.values()]
    labels, revisions = [], []
    files: list[Path] = []
    with store_lock(project):
        in_use = set(readers(project)).union(*(status.reuses for status in statuses.values()))
        for status in statuses.values():
            model, entry = status.artefact, status.entry
            if model is None or entry is None or not status.published or entry.fingerprint in in_use:
                continue
            if spares := _spare_checkpoints(model, specs):
                revisions.append(partial(entry.revise, model, partial(_without, spares, model.facts)))
                steps = ", ".join(str(spare.step) for spare in spares)
                labels.append(f"{status.spec.id}: the optimiser's state at step {steps}")
                for copy, spare in product([model.folder, *entry.copies_of(model)], spares):
                    files += (copy / spare.folder).glob(OPTIMISER_STATE if spare.keeps_weights else "*")
        freed_bytes = _bytes_freed_by_deleting(files)
        if not dry_run:
            for revise in revisions:
                revise()
    return labels, freed_bytes


def _spare_checkpoints(model: Artefact, specs: list[Spec]) -> list[_Spare]:
    facts, stage = model.facts, model.manifest["stage"]
    # A LoRA checkpoint is small, and has the only copy of the adapters.
    if not _is_trained(model) or model.status != "done" or facts.get("lora"):
        return []
    needs = [(spec, need) for spec in specs for need in spec.needs.values() if need.stage == stage]
    branches = [need.folder for _, need in needs if need.folder != "."]
    exported = {spec.settings["step"] for spec, _ in needs if spec.kind == "export"}
    own_step = facts.get("kept_step", facts["steps"])  # The model itself has these weights.
    wanted = ({facts["best_step"], *exported} - {own_step}) | set(facts["snapshots"])
    spares = []
    for step, name in facts["checkpoints"].items():
        folder = f"checkpoints/{name}"
        is_full = f"{folder}/{OPTIMISER_STATE}" in model.manifest["files"]
        if is_full and not any(fnmatchcase(folder, branch) for branch in branches):
            # A cooldown may end with the best weights of its trunk before it.
            precedes_a_branch = any(folder < branch for branch in branches)
            spares.append(_Spare(int(step), folder, int(step) in wanted or precedes_a_branch))
    return spares


def _without(spares: list[_Spare], facts: dict[str, Any], model_folder: Path) -> dict[str, Any]:
    """Delete some checkpoints of a model, and return its facts as they then are."""
    from lehr.train.checkpoint.on_disk import Checkpoint  # It imports torch.

    kept = dict(facts["checkpoints"])
    for spare in spares:
        if spare.keeps_weights:
            Checkpoint(model_folder / spare.folder).strip()
        else:
            remove(model_folder / spare.folder)
            del kept[str(spare.step)]
    return facts | {"checkpoints": kept}


def _delete(project: Project, garbage: list[_Garbage]) -> None:
    for each in garbage:
        if each.folder.parent != project.work:
            keep_edited_files(project, each.stage)
            unpublish(project, each.stage)
        # Without the lock, a stage has just begun to publish it, for which it needs no `store_lock`.
        elif lock := try_lock(each.folder / "lock"):
            with lock:
                remove(each.folder)


def _stale_entries(project: Project, statuses: dict[str, StageStatus], unfinished: bool) -> list[_Garbage]:
    """List the store's folders that the plan has no use for."""
    wanted = {status.entry.fingerprint for status in statuses.values() if status.entry}
    wanted = wanted.union(*(status.reuses for status in statuses.values()))
    store = StoreContents(project)
    stale = []
    for stage, folders in store.folders.items():
        if stage in statuses and statuses[stage].state != "cached":  # It may yet come out as one of these.
            continue
        for folder in folders:
            attempts = [attempt for attempt in store.attempts(stage) if attempt.entry == folder]
            half_trained = any(attempt.saved for attempt in attempts if attempt.artefact is None)
            if folder.name in wanted or (half_trained and not unfinished):
                continue
            models = [attempt for attempt in attempts if attempt.artefact and _is_trained(attempt.artefact)]
            label = _describe(models[0]) if models else f"{stage} ({folder.name[:8]} in the store)"
            stale.append(_Garbage(folder, stage, label, trained=bool(models)))
    return stale


def _stale_results(project: Project, statuses: dict[str, StageStatus]) -> list[_Garbage]:
    """List the folders under results/ whose stages have left the plan."""
    stale = []
    for manifest in sorted(project.results.glob(f"*/**/{MANIFEST}")):
        folder = manifest.parent
        stage = folder.relative_to(project.results).as_posix()
        artefact = artefact_if_any(folder)
        # A copy that the user made names another stage in its manifest, and stays.
        if stage not in statuses and artefact and artefact.manifest.get("stage") == stage:
            stale.append(_Garbage(folder, stage, f"results/{stage}", _is_trained(artefact)))
    return stale


def _is_trained(artefact: Artefact) -> bool:
    kind = KINDS.get(artefact.manifest["spec"]["kind"])
    return kind is not None and kind.trains and artefact.status != "skipped"


def _describe(attempt: Attempt) -> str:
    details = [f"{attempt.entry.name[:8]} in the store"]
    if attempt.artefact and _is_trained(attempt.artefact):
        facts = attempt.artefact.facts
        details.append(f"trained on {short(facts['own_tokens'])} tokens, to step {facts['steps']:,}")
    elif attempt.saved:
        details.append(f"unfinished, at step {attempt.last_step:,}")
    return f"{attempt.stage} ({', '.join(details)})"


def _bytes_freed_by_deleting(paths: Iterable[Path]) -> int:
    """Add up the files whose every hard link is among these. Deleting any other file frees nothing."""
    stats = [file.stat() for file in paths if file.is_file()]
    links_inside = Counter(stat.st_ino for stat in stats)
    sizes = {stat.st_ino: stat.st_size for stat in stats if links_inside[stat.st_ino] == stat.st_nlink}
    return sum(sizes.values())
