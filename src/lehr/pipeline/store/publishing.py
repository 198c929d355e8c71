"""Putting results into results/ and taking them out again, without losing a file that the user has put there."""

import filecmp
import os
from contextlib import suppress
from pathlib import Path

from lehr.console import say, warn
from lehr.disk import files_under, link, remove
from lehr.pipeline.project import MANIFEST, REPORT, REPORT_FOLDERS, Project
from lehr.pipeline.spec import Artefact
from lehr.pipeline.store.contents import StoreContents, artefact_if_any

KEPT = "kept"
"""The project's folder for the user's files that could not stay where they were."""
_MOST_NAMED = 5  # A folder that the user has made a git repository of has hundreds.


def publish(project: Project, stage: str, artefact: Artefact) -> None:
    """Link a finished artefact into results/, in place of the stage's earlier one."""
    target = project.folder(stage)
    unpublish(project, stage)
    in_the_way = [name for name in _files_in_folders(project, stage) if name in artefact.manifest["files"]]
    keep_aside(project, stage, in_the_way, "lehr writes a file of that name")
    link_artefact(artefact, target)
    for manifest in (target / MANIFEST, artefact.folder / MANIFEST):  # They are two files where links are copies.
        os.utime(manifest)


def unpublish(project: Project, stage: str) -> None:
    """Take a stage's artefact out of results/, manifest first. Files that lehr did not write stay."""
    folder = project.folder(stage)
    theirs = set(added_files(project, stage))
    remove(folder / MANIFEST)
    if not theirs and stage != REPORT:
        remove(folder)
        return
    for name in _files_in_folders(project, stage):
        if name not in theirs:
            remove(folder / name)
    if stage != REPORT:
        for below in sorted(folder.rglob("*"), reverse=True):  # Each folder comes after its contents.
            with suppress(OSError):  # Only an empty folder goes.
                below.rmdir()


def _files_in_folders(project: Project, stage: str) -> list[str]:
    """List the files in the folders that a stage writes. results/ itself is not the report's alone."""
    folder = project.folder(stage)
    if stage == REPORT:
        return [f"{inner}/{name}" for inner in REPORT_FOLDERS for name in files_under(folder / inner)]
    return files_under(folder)


def added_files(project: Project, stage: str) -> list[str]:
    """List the files in a stage's folder under results/ that lehr did not write."""
    folder = project.folder(stage)
    present = [
        name for name in _files_in_folders(project, stage) if name != MANIFEST and Path(name).name != ".DS_Store"
    ]
    published = artefact_if_any(folder)
    if published is not None:
        return [name for name in present if name not in published.manifest["files"]]
    if not present:
        return []
    # Snakemake deletes the manifest before it runs a stage. The store still has the result.
    earlier = StoreContents(project).results(stage)
    return [name for name in present if not any(_has_file(artefact, name, folder / name) for artefact in earlier)]


def _has_file(artefact: Artefact, name: str, file: Path) -> bool:
    """Whether a file is an artefact's. The name does not settle it: a user may have made a model.gguf of their own."""
    stored = artefact.folder / name
    return name in artefact.manifest["files"] and stored.is_file() and filecmp.cmp(stored, file)


def keep_aside(project: Project, stage: str, names: list[str], because: str) -> None:
    """Save some files of a stage's folder under kept/, and tell the user where they are."""
    for number, name in enumerate(names):
        source = project.folder(stage) / name
        target = _keep(source, project.root / KEPT / stage, name)
        if number < _MOST_NAMED:
            warn(f"{source.relative_to(project.root)} is saved as {target.relative_to(project.root)}, since {because}.")
    if len(names) > _MOST_NAMED:
        warn(f"{len(names) - _MOST_NAMED:,} more files of {stage} are saved under {KEPT}/.")


def back_up(root: Path, name: str) -> None:
    """Save a workflow file that is about to be replaced or deleted, and tell the user where it is."""
    target = _keep(root / name, root / KEPT / "before-update", name)
    say(f"The earlier {name} is saved as {target.relative_to(root)}.")


def _keep(source: Path, folder: Path, name: str) -> Path:
    """Save one file, beside any other version of it that was saved before. Return its place."""
    target = folder / name
    version = 1
    while target.exists():
        if filecmp.cmp(source, target, shallow=False):
            return target
        version += 1
        target = folder.with_name(f"{folder.name}.{version}") / name
    link(source, target)
    return target


def link_artefact(artefact: Artefact, target: Path) -> None:
    """Link an artefact's files into a folder. The manifest comes last, so that it stands for a whole result."""
    for name in (*artefact.manifest["files"], MANIFEST):
        link(artefact.folder / name, target / name)
