"""sources.lock: the content hashes of outside files, so that planning needs neither them nor a network."""

import hashlib
from collections.abc import Callable, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from lehr.console import Progress
from lehr.data.io.files import File, is_remote, list_files
from lehr.data.io.remote import HubPath
from lehr.disk import digest, read_json, write_json
from lehr.errors import LehrError, MissingFiles, about
from lehr.migrations.older_values import without_date
from lehr.pipeline.project import Project
from lehr.pipeline.store.hashes import remembered
from lehr.url_secrets import masked_url

FORMAT = 2
_PACKED = (".gz", ".zst", ".zstd", ".xz", ".bz2", ".parquet")
Pin = dict[str, Any]
_UNRESOLVED: Pin = {"digest": None, "files": 0, "bytes": 0}


class Lock:
    """Pins each outside path as the plan asks for it."""

    def __init__(self, project: Project) -> None:
        self.project, self.file = project, project.root / "sources.lock"
        self._saved: dict[str, Any] = read_json(self.file, FORMAT) if self.file.exists() else {"format": FORMAT}
        self.stored_format = self._saved["format"]
        self.defaults: dict[str, dict[str, Any]] = deepcopy(self._saved.get("defaults", {}))
        """By stage and then by `work_key`, the values that work begun under other defaults had."""
        self.old: dict[str, Pin] = dict(self._saved.get("paths", {}))
        self.new: dict[str, Pin] = {}
        self.absent: dict[str, str] = {}
        """By key, why files that the lock knows cannot be read here. That matters only if their stage must run."""
        self.unresolved: dict[str, str] = {}
        """By key, why a remote path could not be pinned. `lehr plan` goes on; the engines stop."""
        self._missing: dict[str, str] = {}
        self._outages: dict[str, str] = {}

    def pin(self, key: str, path: str) -> Pin:
        """The entry for the files that `path` names. `key` is where params.yaml says so."""
        if path.startswith("synthetic://"):
            raise LehrError(f"params.yaml: {key}: {path} can be only a fine-tune's examples or an evaluation's `path`.")
        if not is_remote(path):
            return self.local(key, path, lambda: pin_files(self.project, path, list_files(path, self.project.home)))
        return self.remote(key, path, lambda: _pin_remote(self.project, path)) or dict(_UNRESOLVED)

    def local(self, key: str, name: str, measure: Callable[[], Pin]) -> Pin:
        """The entry for something on this machine. If none of it is here, the lock's entry stands in.

        Files that are here but cannot be read may have changed, so for those it does not.
        """
        if name not in self.new:
            with about(f"params.yaml: {key}"):
                try:
                    self.new[name] = measure()
                except MissingFiles as error:
                    if name not in self.old:
                        raise
                    self.new[name], self._missing[name] = self.old[name], str(error)
        if name in self._missing:
            self.absent[key] = self._missing[name]
        return self.new[name]

    def remote(self, key: str, name: str, resolve: Callable[[], Pin]) -> Pin | None:
        """The entry for something remote, or decided once. `resolve` is called only when the lock has none.

        It raises ConnectionError for an outage, which gives None here, and LehrError for a name that is wrong.
        """
        name = masked_url(name)
        if name not in self.new and name not in self._outages:
            with about(f"params.yaml: {key}"):
                try:
                    self.new[name] = self.old[name] if name in self.old else resolve()
                except ConnectionError as error:
                    self._outages[name] = f"{name} is not in sources.lock yet, and cannot be reached: {error}"
        if name in self._outages:
            self.unresolved[key] = self._outages[name]
        return self.new.get(name)

    def forget_remote(self, containing: str = "") -> dict[str, Pin]:
        """Drop remote entries, so that they are asked for again. Returns what they were."""
        containing = masked_url(containing)
        return {name: self.old.pop(name) for name in list(self.old) if is_remote(name) and containing in name}

    def save(self) -> None:
        """Write the file, if anything changed. Entries that this plan did not use stay, for an edit may be undone."""
        content = {"format": FORMAT, "paths": dict(sorted((self.old | self.new).items()))}
        if self.defaults:
            content["defaults"] = dict(sorted(self.defaults.items()))
        if content != self._saved:
            with suppress(PermissionError):
                write_json(self.file, content)


def content_ids(project: Project, path: str, files: Sequence[File]) -> list[str]:
    """What stands for each file's content: its SHA-256, or for a remote file its name, size and version."""
    if is_remote(path):
        return [f"{file.name}:{file.size}:{file.version or file.location}" for file in files]
    progress, done, ids = Progress(f"hashing {path}", sum(file.size for file in files)), 0, []
    try:
        with remembered(project.work / "cache" / f"files-{digest(path)}.json") as sha256:
            for file in files:
                ids.append(sha256(file.location))
                progress.update(done := done + file.size)
    except OSError as error:
        raise LehrError(f"{error.filename} cannot be read: {error.strerror}.") from None
    return ids


def pin_files(project: Project, path: str, files: Sequence[File]) -> Pin:
    """The entry for some files as they are now."""
    # One hash over the whole listing spares an untouched folder of many files a second look at each.
    listing = hashlib.sha256("".join(f"{f.name}\0{f.size}:{f.version}\0" for f in files).encode(errors="replace"))
    cache = project.work / "cache" / f"listing-{digest(path)}.json"
    with suppress(LehrError):
        if (known := read_json(cache))["listing"] == listing.hexdigest():
            return known["pin"]
    pin = _entry(files, content_ids(project, path, files))
    with suppress(OSError):  # The pin is right without the cache, as on a full disk.
        write_json(cache, {"listing": listing.hexdigest(), "pin": pin})
    return pin


def match_pin(project: Project, path: str, files: Sequence[File], pin: Pin) -> bool:
    """Tell whether some files are still those that were pinned."""
    if pin_files(project, path, files)["digest"] == pin["digest"]:
        return True
    if not is_remote(path):
        return False
    undated = [file._replace(version=without_date(file.version)) for file in files]
    return pin_files(project, path, undated)["digest"] == pin["digest"]


def _pin_remote(project: Project, path: str) -> Pin:
    revision = HubPath.parse(path).commit() if path.startswith("hf://") else None
    files = list_files(path, project.home, revision)
    return _entry(files, content_ids(project, path, files)) | ({"revision": revision} if revision else {})


def _entry(files: Sequence[File], ids: Sequence[str]) -> Pin:
    content = digest({file.name: each for file, each in zip(files, ids, strict=True)})
    entry = {"digest": content, "files": len(files), "bytes": sum(file.size for file in files)}
    packed = sum(file.size for file in files if file.name.lower().endswith(_PACKED))
    return entry | ({"compressed": packed} if packed else {})
