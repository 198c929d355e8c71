"""What Snakemake and DVC each need from the plan."""

import hashlib
import time
from typing import Any

from lehr.console import say, warn
from lehr.disk import files_under, remove, write_json, write_text
from lehr.errors import LehrError
from lehr.pipeline.changes import FIXED_FAULT
from lehr.pipeline.dvc_file import dvc_problems
from lehr.pipeline.forecast import NO_FULL_CHECKPOINT
from lehr.pipeline.kinds import KINDS, RESULT_FOLDERS
from lehr.pipeline.launch import torchrun_arguments
from lehr.pipeline.memory_limits import memory_warnings
from lehr.pipeline.plan.build import Plan, make_plan
from lehr.pipeline.plan.training_specs import repeats_in_plan
from lehr.pipeline.project import MANIFEST, REPORT, VERSIONED_BY_GIT, Project, check_folder_name, in_checkout
from lehr.pipeline.spec import hand_down_secrets
from lehr.pipeline.stage_status import StageStatus, stage_statuses
from lehr.pipeline.store.contents import discard_counts
from lehr.pipeline.store.entries import keep_edited_files
from lehr.pipeline.store.publishing import added_files, keep_aside


def check(project: Project, overrides: dict[str, Any] | None = None) -> tuple[Plan, dict[str, StageStatus]]:
    """Make the plan, find each stage's status and save sources.lock. Raises if a stage that must run lacks a file."""
    check_folder_name(project.root)
    plan = make_plan(project, overrides)
    statuses = stage_statuses(project, plan)
    problems = []
    for stage, status in statuses.items():
        for key in status.spec.files:
            if key in plan.lock.absent and status.state != "cached":
                problems.append(
                    f"params.yaml: {key}: {plan.lock.absent[key]} {stage} is not built, so it needs these files. "
                    f"Put them back, or {_how_to_fetch(project, stage)}"
                )
    if problems:
        raise LehrError("\n".join(problems))
    plan.lock.save()
    _recount_repeats(plan, statuses)
    return plan, statuses


def _how_to_fetch(project: Project, stage: str) -> str:
    if f"path: results/{stage}\n" in _dvc_lock(project):
        return "fetch the results with `dvc pull`."
    return (
        "have whoever built it share it. dvc.lock does not record it, so they must run `dvc repro`, which trains "
        "nothing again, then `dvc push`, and commit dvc.lock. After that, `dvc pull` fetches it."
    )


def tell_how_to_share(project: Project) -> None:
    """Name the step that `dvc push` needs first, if the finished results are not those that dvc.lock records."""
    report = project.folder(REPORT) / MANIFEST  # It has a hash of every other result.
    if hashlib.md5(report.read_bytes(), usedforsecurity=False).hexdigest() not in _dvc_lock(project):
        say("To share these results through DVC, run `dvc repro`, which trains nothing again, before `dvc push`.")


def _dvc_lock(project: Project) -> str:
    file = project.root / "dvc.lock"
    return file.read_text(encoding="utf-8", errors="replace") if file.exists() else ""


def _recount_repeats(plan: Plan, statuses: dict[str, StageStatus]) -> None:
    """Replace the plan's guesses at how often a source is repeated, where its tokens have been counted."""
    counted = {}
    for stage, status in statuses.items():
        if status.spec.kind == "shards" and status.artefact and "tokens" in status.artefact.facts:
            counted[stage] = status.artefact.facts["tokens"]
    guesses = repeats_in_plan(plan, counted={})
    plan.warnings = [message for message in plan.warnings if message not in guesses] + repeats_in_plan(plan, counted)


def tell(plan: Plan, statuses: dict[str, StageStatus]) -> None:
    """Print the plan's warnings and notices."""
    for message in plan.warnings:
        warn(message)
    for key, cause in plan.lock.absent.items():
        warn(f"{key}: {cause} Using what was built from the files that sources.lock records.")
    wrong = [stage for stage, status in statuses.items() if status.why == FIXED_FAULT and stage != REPORT]
    if wrong:
        say(
            f"An earlier lehr built these with a fault that is fixed (see CHANGELOG.md): {', '.join(wrong)}. They are "
            "built again, and later stages follow only if they come out different. The old results stay in the store."
        )
    restarts = [status.restart for status in statuses.values() if status.restart]
    for message in restarts:
        warn(message)
    if any(NO_FULL_CHECKPOINT not in message for message in restarts):
        say("The earlier training stays in the store. To get it back, undo the edit and run the pipeline again.")
    kept = [stage for stage, status in statuses.items() if status.other_code]
    if kept:
        say(f"Keeping {len(kept)} results that other code built. To rebuild them, set runtime.on_code_change: rerun.")


def tell_memory(statuses: dict[str, StageStatus], on_cluster: bool) -> None:
    """Warn of the stages that are still to run and will not fit in memory."""
    to_run = [status.spec for status in statuses.values() if status.state != "cached"]
    for message in memory_warnings(to_run, on_cluster):
        warn(message)


def write_plan(project: Project, plan: Plan, statuses: dict[str, StageStatus]) -> None:
    """Write each stage's spec file and launch file."""
    if plan.lock.unresolved:
        raise LehrError("\n".join(f"params.yaml: {key}: {cause}" for key, cause in plan.lock.unresolved.items()))
    discards = discard_counts(project)
    for stage, status in statuses.items():
        code = status.code
        # Neither is in the fingerprint. They are here so that DVC runs the stage when they change.
        triggers = {"code": None if code.policy == "keep" else code.hash, "discards": discards.get(stage, 0)}
        write_json(project.spec_file(stage), status.spec.essence() | triggers)
        hand_down_secrets(status.spec.settings)
        _write_launch_files(project, plan, status)
        if not status.published:
            keep_edited_files(project, stage)
    specs_folder = project.spec_file("any").parent
    for name in files_under(specs_folder):
        if name.removesuffix(".json") not in statuses:  # The stage is no longer in params.yaml.
            remove(specs_folder / name)
    for name in RESULT_FOLDERS:  # DVC stages depend on these, and DVC refuses a dependency that does not exist.
        (project.results / name).mkdir(parents=True, exist_ok=True)


def _write_launch_files(project: Project, plan: Plan, status: StageStatus) -> None:
    """Write how a stage is to be run. No DVC stage depends on these files, so a change in them reruns nothing."""
    spec = status.spec
    runtime = spec.runtime or plan.params.runtime
    uses_torchrun = spec.runtime is not None
    launch: dict[str, Any] = {
        "module": KINDS[spec.kind].module,
        "trains": KINDS[spec.kind].trains,
        "runtime": runtime.chosen(),
        "torchrun": uses_torchrun,
        "code": vars(status.code),
        "plugins": plan.params.plugins,  # A spec has only the hashes of their code, so that a file can be renamed.
    }
    if spec.workload is not None:
        launch["workload"] = spec.workload.chosen()
    if spec.follow_up is not None:
        launch["follow_up"] = spec.follow_up
    launch["planned"] = time.time()  # Snakemake overlooks a newer input whose content is the same.
    write_json(project.launch_file(spec.id), launch)
    if uses_torchrun:
        write_text(project.launch_file(spec.id).with_suffix(".args"), torchrun_arguments(runtime) + "\n")


def plan_for_dvc(project: Project) -> dict[str, StageStatus]:
    """Check the plan, write it out, and return each stage's status. This is the first stage of dvc.yaml."""
    plan, statuses = check(project)
    if problems := dvc_problems(project, plan.params):
        raise LehrError("\n".join(problems))
    tell(plan, statuses)
    tell_memory(statuses, on_cluster=False)
    write_plan(project, plan, statuses)
    if in_checkout(project.root):  # Its .gitignore has all results, and an experiment leaves out what git ignores.
        write_text(project.results / ".gitignore", "".join(f"!/{name}\n" for name in VERSIONED_BY_GIT))
    for stage in statuses:
        keep_aside(project, stage, added_files(project, stage), "DVC empties the folders that it writes")
    return statuses
