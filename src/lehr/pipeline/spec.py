"""What a stage is to do, and the record of what it did.

A stored spec has the secrets of its URLs only as masks (see `lehr.url_secrets`). A stage puts them back as it reads its
spec. It finds them in the environment that it got from Snakemake, whose `--config` is in no file, or in params.yaml.
"""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

from lehr.disk import digest, read_json
from lehr.errors import LehrError
from lehr.pipeline.project import MANIFEST, Project
from lehr.url_secrets import masked, masks_in, unmasked

if TYPE_CHECKING:
    from lehr.params.runtime import Runtime
    from lehr.pipeline.workload import Workload

FORMAT = 2
_LATE = ("tuned:", "synthetic:")  # The roles of an evaluation's needs that may take as long as its model.
_SECRETS = "LEHR_URL_SECRETS"
# Timings, and the names of files that were left out, differ between two equal results.
_LOGS = re.compile(r"train(-\d{6}-[0-9a-f]{12})?\.jsonl|checkpoint\.json|dropped\.jsonl")


@dataclass(frozen=True)
class Need:
    """The part of another stage's artefact that a stage reads."""

    stage: str
    folder: str = "."
    """A pattern for the folder inside the artefact. Folders below that one do not count."""
    logs: bool = False
    """Depend on all of the artefact, its logs and facts too."""


@dataclass(frozen=True)
class Spec:
    """One stage."""

    id: str
    """Its path under results/, such as `models/small`."""
    kind: str
    """Its row in `lehr.pipeline.kinds`."""
    revision: int
    """That of its kind, when it was planned."""
    settings: dict[str, Any] = field(default_factory=dict)
    """Every value that decides the result, defaults included, so that a default can change."""
    needs: dict[str, Need] = field(default_factory=dict)
    """By role. A stage whose `model` diverged or was skipped is skipped."""
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The entries of sources.lock for the outside files that it reads, by the key in params.yaml that names them."""

    # The rest is no part of the fingerprint.
    rule: str = ""
    """Its Snakemake rule, where that is not its kind."""
    runtime: "Runtime | None" = None
    """Given for a stage that runs under torchrun."""
    estimate: dict[str, float] = field(default_factory=dict)
    """The size of a stage of data: a source's `bytes`, the `text_bytes` that it works on, and the `jobs` for those."""
    workload: "Workload | None" = None
    """What decides its memory and its time, for a stage that holds a model of known size."""
    follow_up: str | None = None
    """A brief stage that needs this one. This one's job may build it too, to save it the import of torch."""

    @classmethod
    def new(cls, id: str, kind: str, *fields: Any, **named_fields: Any) -> "Spec":
        """A spec at its kind's present revision. The other arguments are the fields from `settings` on."""
        from lehr.pipeline.kinds import KINDS  # This imports pydantic, which the smallest stages do without.

        return cls(id, kind, KINDS[kind].revision, *fields, **named_fields)

    @property
    def name(self) -> str:
        """The name of its entry in params.yaml."""
        return self.id.rpartition("/")[2]

    def without_models(self) -> "Spec":
        """Return it as its jobs see it. Those of an evaluation search the text while the model still trains."""
        needs = {role: need for role, need in self.needs.items() if role != "model" and not role.startswith(_LATE)}
        return replace(self, needs=needs)

    def essence(self) -> dict[str, Any]:
        """What decides the result, apart from the content of its needs. It gets stored, so its URLs are masked."""
        needs = {role: asdict(need) for role, need in self.needs.items()}
        head = {"id": self.id, "kind": self.kind, "revision": self.revision}
        return masked({**head, "settings": self.settings, "needs": needs, "files": self.files})

    def is_like(self, other: "Spec") -> bool:
        """Whether two specs agree on the settings and the files that both have, whatever their revisions."""
        ours, theirs = self.essence(), other.essence()
        shared = [(part, key) for part in ("settings", "files") for key in ours[part].keys() & theirs[part].keys()]
        return self.kind == other.kind and all(ours[part][key] == theirs[part][key] for part, key in shared)

    @classmethod
    def from_essence(cls, values: Mapping[str, Any]) -> "Spec":
        """The reverse of `essence`. To read from its URLs, pass the values through `with_secrets` first."""
        needs = {role: Need(**need) for role, need in values["needs"].items()}
        return cls(values["id"], values["kind"], values["revision"], values["settings"], needs, values["files"])

    def inputs(self, artefacts: Mapping[str, "Artefact"]) -> dict[str, str]:
        """The content hash of each need, given the artefacts by stage."""
        return {role: artefacts[need.stage].digest(need) for role, need in self.needs.items()}

    def fingerprint(self, artefacts: Mapping[str, "Artefact"]) -> str:
        """The name of the result in the store."""
        return self.fingerprint_of(self.inputs(artefacts))

    def fingerprint_of(self, inputs: Mapping[str, str]) -> str:
        """The fingerprint, given the content hash of each need. A mask is a hash, so it covers a URL's secret too."""
        return digest([self.essence(), inputs])


@dataclass(frozen=True)
class Artefact:
    """A finished stage's folder."""

    folder: Path
    manifest: dict[str, Any]

    @classmethod
    def at(cls, folder: Path) -> "Artefact":
        """The artefact in a folder."""
        return cls(folder, read_json(folder / MANIFEST, FORMAT))

    @property
    def status(self) -> str:
        """`done`, `diverged` or `skipped`."""
        return self.manifest["status"]

    @property
    def facts(self) -> dict[str, Any]:
        """What the stage reported. Only the report may rely on these: other stages' fingerprints omit them."""
        return self.manifest["facts"]

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of its spec."""
        return self.manifest["spec"]["settings"]

    def digest(self, need: Need) -> str:
        """The hash of the content that `need` reads."""
        if need.logs:
            return digest(self.manifest)
        paths = {PurePosixPath(name): entry["sha256"] for name, entry in self.manifest["files"].items()}
        read = {p.name: s for p, s in paths.items() if fnmatchcase(str(p.parent), need.folder)}
        read = {name: checksum for name, checksum in read.items() if not _LOGS.fullmatch(name)}
        return digest([self.status, read])


def hand_down_secrets(settings: dict[str, Any]) -> None:
    """Make the secrets in some settings known to the processes that this one starts."""
    secrets = _handed_down()
    masked(settings, secrets)
    if secrets:
        os.environ[_SECRETS] = json.dumps(secrets)


def with_secrets(project: Project, stored: Any) -> Any:
    """Return what was read from a spec file or a list of shards, with its URLs as the user wrote them."""
    masks = masks_in(stored)
    if not masks:
        return stored
    secrets = _handed_down()
    if not masks <= secrets.keys():
        from lehr.params.load import read_yaml  # This imports pydantic, which the smallest stages do without.

        masked(read_yaml(project.root / "params.yaml"), secrets)
    unknown = masks - secrets.keys()
    if unknown:
        raise LehrError(
            f"params.yaml no longer has the URL whose secret part is masked as {min(unknown)}. Run the pipeline again."
        )
    return unmasked(stored, secrets)


def _handed_down() -> dict[str, str]:
    return json.loads(os.environ.get(_SECRETS, "{}"))
