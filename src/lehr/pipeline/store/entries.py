"""The store: each stage works in .work/FINGERPRINT/, and publishes hard links into results/.

Both engines delete a stage's outputs before they run it. Keeping the work here is what lets a killed stage resume,
and either engine reuse what the other built.

    .work/FINGERPRINT/stage.json    which stage this is, with its spec, and which code the unfinished work is from
    .work/FINGERPRINT/partial/      unfinished work
    .work/FINGERPRINT/built-CODE/   a finished artefact, for each version of the code that built one

A running stage reads its inputs from here too. results/ is no place to read from: a second engine, or an edit and a
second command, can replace anything there.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lehr.console import say
from lehr.disk import digest, file_digest, files_under, flush, read_json, remove, write_json
from lehr.errors import LehrError
from lehr.pipeline.project import MANIFEST, Project
from lehr.pipeline.spec import FORMAT, Artefact, Need, Spec
from lehr.pipeline.store.contents import RECORD, UNKNOWN, Attempt, StoreContents, artefact_if_any, read_record
from lehr.pipeline.store.hashes import remembered
from lehr.pipeline.store.locks import try_lock, wait_for_lock
from lehr.pipeline.store.publishing import keep_aside, link_artefact, publish, unpublish


@dataclass(frozen=True)
class Code:
    """The code that would run a stage, and what to do with work that other code did."""

    hash: str
    policy: str
    """`keep` it; `rerun` it; or `ask`, which reruns finished work and stops at half-trained work."""

    def accepts(self, built_by: str) -> bool:
        """Whether work by that code counts."""
        return self.policy == "keep" or built_by == self.hash

    def accepted(self, attempts: Iterable[Attempt]) -> list[Attempt]:
        """List the attempts that count."""
        return [attempt for attempt in attempts if self.accepts(attempt.code)]


class Entry:
    """One fingerprint's folder in the store. The runner builds a result in it, and the plan asks it what is there."""

    def __init__(self, project: Project, stage: str, fingerprint: str) -> None:
        self.project = project
        self.stage = stage
        self.fingerprint = fingerprint
        self.folder = project.work / fingerprint
        self.partial = self.folder / "partial"

    @classmethod
    def of(cls, project: Project, artefact: Artefact) -> "Entry":
        """The entry in which a result belongs."""
        return cls(project, artefact.manifest["stage"], artefact.manifest["fingerprint"])

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the entry, waiting for any other job that does."""
        lock = try_lock(self.folder / "lock")
        if lock is None:
            say(f"{self.stage}: waiting for another job that is building the same thing")
            lock = wait_for_lock(self.folder / "lock")
        with lock:
            yield

    def finished(self, code: Code) -> Artefact | None:
        """Return an intact result: this code's if there is one, or else the newest that the policy accepts."""

        def preference(built: Path) -> tuple[bool, float]:
            return built.name == f"built-{code.hash}", built.stat().st_mtime

        for built in sorted(self.folder.glob("built-*"), key=preference, reverse=True):
            if artefact := self.verified(built, code):
                return artefact
        return None

    def verified(self, folder: Path, code: Code | None = None) -> Artefact | None:
        """Return the artefact in a folder, if it has this fingerprint and every file matches its manifest."""
        artefact = artefact_if_any(folder)
        if artefact is None or artefact.manifest["fingerprint"] != self.fingerprint:
            return None
        if code is not None and not code.accepts(artefact.manifest["code"]):
            return None
        return None if self.altered_files(artefact) else artefact

    def altered_files(self, artefact: Artefact) -> list[str]:
        """List the files of an artefact that are missing, or differ from what its manifest says."""
        altered = []
        with remembered(self.folder / "hashes.json", links=True) as sha256:
            for name, listed in artefact.manifest["files"].items():
                path = artefact.folder / name
                if not path.is_file() or sha256(path) != listed["sha256"]:
                    altered.append(name)
        return altered

    def resumable(self, code: Code) -> bool:
        """Whether there is half-trained work to go on from. Raises if only the user can say."""
        if not any(self.partial.glob("checkpoints/step-*")):
            return False
        if code.accepts(read_record(self.folder).get("code", UNKNOWN)):
            return True
        if code.policy == "ask":
            raise LehrError(
                f"{self.stage} is half trained, and lehr's code has changed since. To go on with the new code, set "
                f"runtime.on_code_change: keep. To start again, set it to rerun, or run `lehr discard {self.stage}`."
            )
        return False

    def begin(self, code: Code, spec: Spec, inputs: dict[str, str]) -> None:
        """Make `partial` ready: as the last attempt left it if that is resumable, and else empty."""
        if not self.resumable(code):
            remove(self.partial)
        self.partial.mkdir(parents=True, exist_ok=True)
        # From the spec and the inputs, a later plan tells what has changed since.
        is_experiment = self.project.root != self.project.home
        self.record(format=FORMAT, code=code.hash, experiment=is_experiment, spec=spec.essence(), inputs=inputs)

    def commit(self, manifest: dict[str, Any]) -> Artefact:
        """List the files of `partial` in a manifest, and make it a finished artefact in one step."""
        self._write_manifest(self.partial, manifest)
        built = self.folder / f"built-{manifest['code']}"
        if built.exists():  # It is damaged, but only it can still tell which files in results/ are not the user's.
            unpublish(self.project, self.stage)
        remove(built)
        return Artefact.at(self.partial.rename(built))

    def revise(self, artefact: Artefact, edit: Callable[[Path], dict[str, Any]]) -> None:
        """Replace a result with a copy. `edit` changes the copy's folder, and returns its facts.

        The result goes last, so that a kill leaves one of the two whole. Call this under `store_lock`.
        """
        draft = self.folder / "draft"
        remove(draft)
        link_artefact(artefact, draft)
        self._write_manifest(draft, artefact.manifest | {"facts": edit(draft)})
        revised = self.adopt(Artefact.at(draft))
        assert revised is not None
        publish(self.project, self.stage, revised)
        for folder in (draft, *self.copies_of(artefact)):
            remove(folder)

    def copies_of(self, artefact: Artefact) -> list[Path]:
        """List the folders here that hold a result."""
        stored = filter(None, map(artefact_if_any, self.folder.glob("built-*")))
        return [each.folder for each in stored if each.manifest == artefact.manifest]

    def _write_manifest(self, folder: Path, manifest: dict[str, Any]) -> None:
        with remembered(self.folder / "hashes.json", links=True) as sha256:
            paths = {name: folder / name for name in files_under(folder) if name != MANIFEST}
            files = {name: {"sha256": sha256(path), "bytes": path.stat().st_size} for name, path in paths.items()}
        write_json(folder / MANIFEST, {**manifest, "files": files})
        for path in (*paths.values(), folder / MANIFEST):
            flush(path)

    def adopt(self, artefact: Artefact) -> Artefact | None:
        """Return the store's intact copy of a result, or None if neither it nor the result itself is intact.

        A result that came from elsewhere, as by `dvc pull`, is linked into the store first. Call this under
        `store_lock`.
        """
        usual = self.folder / f"built-{artefact.manifest['code']}"
        # Two machines can build one fingerprint with the same code and get other bits. Both results are kept.
        second = usual.with_name(f"{usual.name}.{digest(artefact.manifest)[:8]}")
        for folder in (usual, second):
            stored = self.verified(folder)
            if stored is not None and stored.manifest == artefact.manifest:
                return stored
        if self.altered_files(artefact):
            return None
        target = second if self.verified(usual) else usual
        remove(target)
        link_artefact(artefact, target)
        if not read_record(self.folder):
            self.record(code=artefact.manifest["code"])
        return Artefact(target, artefact.manifest)

    def record(self, **values: Any) -> None:
        """Add to stage.json."""
        write_json(self.folder / RECORD, {"code": UNKNOWN} | read_record(self.folder) | {"stage": self.stage} | values)
        flush(self.folder / RECORD)


def keep_edited_files(project: Project, stage: str) -> None:
    """Save the files of a result that have been changed in results/, before they are replaced or deleted."""
    published = artefact_if_any(project.folder(stage))
    if published is None:
        return
    altered = Entry.of(project, published).altered_files(published)
    present = [name for name in altered if (published.folder / name).is_file()]
    if not present:
        return
    # Git and DVC put other versions of lehr's own files here, as on a change of branch. Those are not edits.
    listings = [result.manifest["files"] for result in StoreContents(project).results(stage)]
    written_by_lehr = {listed["sha256"] for listing in listings for listed in listing.values()}
    edited = [name for name in present if file_digest(published.folder / name) not in written_by_lehr]
    keep_aside(project, stage, edited, "it has been changed, and lehr will remove it")


def behind_gate(project: Project, gate: Artefact) -> dict[str, Artefact]:
    """Find in the store the very results that a gate recorded, by role."""
    contents = StoreContents(project)
    found = {}
    for role, recorded in read_json(gate.folder / "inputs.json").items():
        need = Need(**gate.manifest["spec"]["needs"][role])
        candidates = (each for each in _versions(contents, need.stage) if each.digest(need) == recorded["digest"])
        found[role] = stored_copy(project, need.stage, candidates)
    return found


def _versions(contents: StoreContents, stage: str) -> Iterator[Artefact]:
    """Yield a stage's finished results. The published one is nearly always the one wanted, so it comes first."""
    published = artefact_if_any(contents.project.folder(stage))
    if published is not None:
        yield published
    yield from contents.results(stage)


def stored_copy(project: Project, stage: str, candidates: Iterable[Artefact]) -> Artefact:
    """Return the store's copy of the first of some results that is intact. Call this under `store_lock`."""
    for artefact in candidates:
        if stored := Entry.of(project, artefact).adopt(artefact):
            return stored
    raise LehrError(
        f"{stage} is missing, damaged, or no longer what this stage was planned on. Run the pipeline again, which "
        "rebuilds it, or fetch it with `dvc pull`."
    )
