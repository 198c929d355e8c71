"""Where a project keeps its files."""

import os
from dataclasses import dataclass
from pathlib import Path

REPORT = "report"
REPORT_FOLDERS = ("figures", "tables")
"""The folders in results/ that the report writes. Its other files lie beside the other stages' folders."""
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Project:
    """A folder with a params.yaml."""

    root: Path
    work: Path
    """The store. Experiments in temporary copies share it with their origin."""

    @classmethod
    def here(cls) -> "Project":
        """The project in the working directory."""
        return cls(Path.cwd(), Path(os.environ.get("DVC_ROOT") or Path.cwd()).resolve() / ".work")

    @property
    def home(self) -> Path:
        """Where relative paths to the user's data start.

        DVC's temporary copy of a project has only what git tracks, so it reads the data of its origin.
        """
        origin = self.work.parent
        return origin if self.root.resolve().is_relative_to(origin / ".dvc") else self.root

    @property
    def results(self) -> Path:
        """The published artefacts."""
        return self.root / "results"

    def folder(self, stage: str) -> Path:
        """A stage's artefact. A stage's id is its path under results/, and the report's files lie at the top."""
        return self.results if stage == REPORT else self.results / stage

    def spec_file(self, stage: str) -> Path:
        """What decides a stage's result. Its DVC stage depends on this file."""
        return self.root / ".plan" / "specs" / f"{stage}.json"

    def launch_file(self, stage: str) -> Path:
        """How to run a stage. No DVC stage depends on this file."""
        return self.root / ".plan" / "launch" / f"{stage}.json"
