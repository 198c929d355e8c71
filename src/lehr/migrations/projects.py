"""Bringing a project of format 1 up to date. Only manifests and records change: no result's own file does.

It runs before every plan, since `dvc pull` or `git checkout` can bring old results back at any time. Each step can be
interrupted and run again.
"""

import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from lehr.disk import digest, read_json, write_json
from lehr.errors import LehrError
from lehr.migrations import stages
from lehr.migrations.stages import StoredWork
from lehr.params.data import share_name
from lehr.params.methods import METHODS
from lehr.params.root import Params
from lehr.params.training import TrainingConfig
from lehr.pipeline.kinds import KINDS
from lehr.pipeline.project import MANIFEST, Project
from lehr.pipeline.spec import FORMAT, Artefact, Spec, with_secrets
from lehr.pipeline.store.contents import RECORD, StoreContents, artefact_if_any, read_record
from lehr.pipeline.store.hashes import remembered
from lehr.pipeline.store.locks import is_held, readers, store_lock
from lehr.pipeline.store.sources_lock import Lock
from lehr.pipeline.training_path import ANY_WORK, work_key
from lehr.url_secrets import masked_url

Values = dict[str, Any]


def upgrade(project: Project, params: Params, lock: Lock) -> None:
    """Upgrade what the project has stored, and note in `lock` the defaults under which it was built."""
    if lock.stored_format == 1:
        _upgrade_lock(project, params, lock)
    notes = _notes(project)
    if any(note["format"] < FORMAT for note in notes.values()):
        with store_lock(project):
            _upgrade_all(project)
        notes = _notes(project)
    for file, note in notes.items():
        if note.get("defaults"):
            lock.defaults.setdefault(note["stage"], {}).update(note["defaults"])
        if file.is_relative_to(project.work) and note["fingerprint"]:
            _move(project, project.work / file.relative_to(project.work).parts[0], note["fingerprint"])


def _notes(project: Project) -> dict[Path, Values]:
    """Return the head of each manifest and record that is old, or that was once. Unchanged files are not read again."""
    in_store = [*project.work.glob(f"*/built-*/{MANIFEST}"), *project.work.glob(f"*/{RECORD}")]
    published = [file for depth in ("", "*/*/", "*/*/*/") for file in project.results.glob(depth + MANIFEST)]
    notes = {}
    with remembered(project.work / "cache" / "formats.json", _note) as note_of:
        for file in in_store + published:
            with suppress(FileNotFoundError):  # Another command has just moved or replaced it.
                if (note := note_of(file)) and _matters(project, file, note):
                    notes[file] = note
    return notes


def _note(file: Path) -> Values | None:
    description = {"format": 1} | _read(file)
    if "stage" not in description or (description["format"] >= FORMAT and "defaults" not in description):
        return None
    return {key: description.get(key) for key in ("format", "stage", "fingerprint", "defaults")}


def _read(file: Path) -> Values:
    """Return a manifest or a record. One that is torn, or another program's, is empty."""
    if file.name == RECORD:
        return read_record(file.parent)
    artefact = artefact_if_any(file.parent)
    return artefact.manifest if artefact else {}


def _matters(project: Project, file: Path, note: Values) -> bool:
    if file.name == RECORD:  # It must be of work that is half trained, or that was when it was upgraded.
        return note["format"] >= FORMAT or any(file.parent.glob("partial/checkpoints/step-*"))
    is_users_copy = file.is_relative_to(project.results) and project.folder(note["stage"]) != file.parent
    return not is_users_copy


def _upgrade_all(project: Project) -> None:
    # They are listed again, since another command may have upgraded them meanwhile.
    old = {file: _read(file) for file, note in _notes(project).items() if note["format"] < FORMAT}
    if any(file.is_relative_to(project.work) for file in old):
        _require_idle(project)
    new = {file: _upgraded(project, file, description) for file, description in old.items()}
    renamed = {old[file].get("fingerprint"): each.get("fingerprint") for file, each in new.items()}
    for file, description in new.items():
        if "training" in description:  # `lehr generate` finds an unfinished model's tokenizer by this path.
            fingerprint, _, rest = description["training"]["origin"].partition("/")
            description["training"]["origin"] = f"{renamed.get(fingerprint, fingerprint)}/{rest}"
        before = file.stat()
        write_json(file, description)
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))  # It tells which result was used last.


def _require_idle(project: Project) -> None:
    running = list(readers(project).values())
    for stage, folders in StoreContents(project).folders.items():
        running += [stage for folder in folders if is_held(folder / "lock")]
    if running:
        raise LehrError(f"{running[0]} is running, so this project cannot be upgraded yet. Wait for it, or stop it.")


def _upgraded(project: Project, file: Path, description: Values) -> Values:
    """Return a manifest or a record in today's format."""
    if "spec" not in description:
        description = description | _from_last_plan(project, description["stage"], file.parent.name)
    upgraded = {key: value for key, value in description.items() if key != "corrections"} | {"format": FORMAT}
    if "spec" not in description:  # Its checkpoints stay where they are, and a run can still find them by their names.
        return upgraded | {"defaults": {ANY_WORK: stages.defaults_of("pretrain", {})}}

    old = Spec.from_essence(description["spec"])
    spec, defaults = _upgraded_spec(project, file, old, description)
    facts = upgraded.get("facts", upgraded)  # An unfinished stage has its facts in its record.
    examples_hash = facts.pop("corrected_examples", None)
    if spec.kind in METHODS and spec.revision != old.revision:  # A wrong one's checkpoints must not be found.
        with suppress(LehrError):  # The names covered a URL's secret, which params.yaml may no longer have.
            old = Spec.from_essence(with_secrets(project, description["spec"]))
        facts["checkpoint_keys"] = stages.checkpoint_keys(old, spec, description["inputs"], examples_hash)
    if spec.kind == "pretrain" and facts.get("cooled") and "kept_step" not in facts:  # It went by the floor alone.
        facts["cooled"] = TrainingConfig.model_validate(spec.settings).curve.cooled
    if facts.get("lora"):
        facts["lora"].setdefault("experts", False)
    is_entry = KINDS[spec.kind].folder in ("sources", "tokenizers", "models")
    return upgraded | {
        "spec": spec.essence(),
        "fingerprint": spec.fingerprint_of(description["inputs"]),
        "defaults": {work_key(spec): defaults} if is_entry else {},
    }


def _upgraded_spec(project: Project, file: Path, old: Spec, description: Values) -> tuple[Spec, Values]:
    """Return a spec with every value, and the defaults that it keeps. Unless it is wrong, it has today's revision."""
    defaults = stages.defaults_of(old.kind, old.settings)
    settings = stages.full_settings(old.kind, old.settings, defaults)
    # Commit 13d81cb wrote `corrections`, which is 0 if it went on from the first release's checkpoints.
    is_of_first_release = not description.get("corrections")
    work = StoredWork(old.kind, settings, file.parent, file.name == MANIFEST, is_of_first_release, project.home)
    if not work.is_wrong():
        return replace(old, settings=settings, revision=KINDS[old.kind].revision), defaults
    if old.kind in METHODS:
        return replace(old, settings=stages.full_settings(old.kind, old.settings, stages.DROPPING)), stages.DROPPING
    if old.kind == "evaluate" and is_of_first_release:  # Both commits gave it revision 2, but they score otherwise.
        return replace(old, settings=settings, revision=1), defaults
    return replace(old, settings=settings), defaults


def _from_last_plan(project: Project, stage: str, fingerprint: str) -> Values:
    """Return the spec and the inputs of the first release's unfinished work, which only its last plan recorded."""
    with suppress(LehrError):  # The last plan lacks the stage, or results/ no longer has what that needed.
        essence = _last_planned(project, stage)
        spec = Spec.from_essence(essence)
        inputs = spec.inputs({need.stage: Artefact.at(project.folder(need.stage)) for need in spec.needs.values()})
        if digest([{key: essence[key] for key in spec.essence()}, inputs]) == fingerprint:
            return {"spec": essence, "inputs": inputs}
    return {}


def _last_planned(project: Project, stage: str) -> Values:
    file = project.spec_file(stage)
    if project.spec_file("any").parent.exists() or not (project.root / "dvc.lock").exists():
        return read_json(file)
    # DVC has deleted the spec files, as it does before it runs the plan. Its cache still has them.
    from dvc.api import DVCFileSystem
    from dvc.exceptions import DvcException

    try:
        return json.loads(DVCFileSystem(str(project.root)).read_bytes(file.relative_to(project.root).as_posix()))
    except (DvcException, OSError) as error:
        raise LehrError(f"{file} is not in DVC's cache: {error}") from None


def _move(project: Project, folder: Path, fingerprint: str) -> None:
    """Move a folder of the store to its new fingerprint. What is there already stays, and `lehr gc` frees the rest."""
    target = project.work / fingerprint
    if folder == target or not folder.exists():
        return
    with store_lock(project), suppress(FileNotFoundError):  # Another command has just moved it.
        target.mkdir(exist_ok=True)
        for path in sorted(folder.iterdir(), key=lambda path: path.name == RECORD):
            if not (target / path.name).exists():
                path.rename(target / path.name)
        if not any(folder.iterdir()):
            folder.rmdir()


def _upgrade_lock(project: Project, params: Params, lock: Lock) -> None:
    lock.old = {masked_url(name): pin for name, pin in lock.old.items()}  # The first release stored secrets.
    _name_shares_by_max_bytes(project, params, lock)
    # A model may be half trained on a mirror alone. If there is one, the whole project keeps its defaults.
    if any(entry.runtime.mirror for _, _, entry in params.models()):
        kinds = {"runs": "pretrain", "phases": "pretrain"}
        kept = {f"sources/{name}": stages.defaults_of("source", each.chosen()) for name, each in params.sources.items()}
        for name, tokenizer in params.tokenizers.items():
            kept[f"tokenizers/{name}"] = stages.defaults_of("tokenizer", tokenizer.chosen())
        for section, name, _ in params.models():
            kept[f"models/{name}"] = stages.defaults_of(kinds.get(section, section), {})
        lock.defaults = {stage: {ANY_WORK: values} for stage, values in kept.items()}


def _name_shares_by_max_bytes(project: Project, params: Params, lock: Lock) -> None:
    """Give the shares that the first release locked the `max_bytes` with which their sources were built."""
    unmarked = {name: entry for name, entry in lock.old.items() if "share" in entry and "max_bytes" not in entry}
    migrated = {}
    for name, source in params.sources.items():
        entry = unmarked.get(share_name(source, None))
        if entry is None:
            continue
        built = artefact_if_any(project.folder(f"sources/{name}"))
        max_bytes = source.max_bytes
        if built is not None and built.settings.get("validation") == entry["share"]:
            max_bytes = built.settings.get("max_bytes")
        lock.old.pop(share_name(source, None), None)
        migrated[share_name(source, max_bytes)] = entry | {"max_bytes": max_bytes}
    lock.old |= migrated
