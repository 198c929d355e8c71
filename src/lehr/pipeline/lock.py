"""sources.lock: the content hashes of outside files, so that planning needs neither them nor a network."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from lehr.data.files import list_files
from lehr.disk import digest, read_json, write_json
from lehr.errors import LehrError
from lehr.pipeline.hashes import remembered
from lehr.pipeline.project import Project

FORMAT = 1
Pin = dict[str, Any]


class Lock:
    """Pins each outside path as the plan asks for it."""

    def __init__(self, project: Project) -> None:
        self.project, self.file = project, project.root / "sources.lock"
        self.old: dict[str, Pin] = read_json(self.file, FORMAT)["paths"] if self.file.exists() else {}
        self.new: dict[str, Pin] = {}
        self.absent: dict[str, str] = {}
        """By key, why files that the lock knows cannot be read here. That matters only if their stage must run."""
        self.unresolved: dict[str, str] = {}
        """By key, why a remote path could not be pinned. `lehr plan` goes on; the engines stop."""

    def pin(self, key: str, path: str) -> Pin:
        """The entry for the files that `path` names. `key` is where params.yaml says so."""
        try:
            files = list_files(path, self.project.root)
            if not files:
                raise LehrError(f"no file matches '{path}'.")
        except LehrError as error:
            if path not in self.old:
                raise LehrError(f"params.yaml: {key}: {error}") from None
            self.absent[key] = str(error)
            return self.new.setdefault(path, self.old[path])
        with remembered(self.project.work / "cache" / f"files-{digest(path)}.json") as sha256:
            content = digest({name: sha256(file) for name, file in files.items()})
        size = sum(file.stat().st_size for file in files.values())
        return self.new.setdefault(path, {"digest": content, "files": len(files), "bytes": size})

    def remote(self, key: str, name: str, resolve: Callable[[], Pin]) -> Pin | None:
        """The entry for something remote. `resolve` asks the network, and is called only when the lock has none.

        It raises ConnectionError for an outage, which gives None here, and LehrError for a name that is wrong.
        """
        if name not in self.new:
            try:
                self.new[name] = self.old[name] if name in self.old else resolve()
            except ConnectionError as error:
                self.unresolved[key] = f"{name} is not in sources.lock yet, and cannot be reached: {error}"
            except LehrError as error:
                raise LehrError(f"params.yaml: {key}: {error}") from None
        return self.new.get(name)

    def save(self) -> None:
        """Write the file, if anything changed."""
        if self.new != self.old or not self.file.exists():
            with suppress(PermissionError):
                write_json(self.file, {"format": FORMAT, "paths": dict(sorted(self.new.items()))})
