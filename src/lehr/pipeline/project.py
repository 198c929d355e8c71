"""Where a project keeps its files, and where lehr has its own."""

import os
from dataclasses import dataclass
from pathlib import Path

from lehr.errors import LehrError

REPORT = "report"
REPORT_FOLDERS = ("figures", "tables")
"""The folders in results/ that the report writes. Its other files lie beside the other stages' folders."""
VERSIONED_BY_GIT = ("summary.json", "metrics.json", "curves.csv", "scaling.csv", "scaling.md", "scaling.tex")
"""The report's small files, which stay out of DVC's cache."""
WITH_NEEDS = "--with-needs"
"""The option by which dvc.yaml has `lehr.launch` build what a stage needs."""
MANIFEST = "manifest.json"

SMOKE = ".smoke"
PACKAGE = Path(__file__).parent.parent
TEMPLATE = PACKAGE / "template" if (PACKAGE / "template").exists() else PACKAGE.parent.parent
"""The workflow files and the presets. A wheel carries the checkout's own, and an editable install reads them there."""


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

        DVC's temporary copy of a project has only what git tracks, so it reads the data of its origin. So does the
        trial of `lehr smoke`, which has a store of its own.
        """
        if self.root.name == SMOKE:
            return self.root.parent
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


def in_checkout(root: Path) -> bool:
    """Whether a project holds the very source that is running, so that editing it is the experiment."""
    return PACKAGE.resolve() == (root / "src" / "lehr").resolve()


def check_folder_name(root: Path) -> None:
    """Refuse a project's path if it has braces. Both engines put the path through `str.format`, and crash on them."""
    try:
        str(root).format()
    except (LookupError, ValueError, AttributeError):
        raise LehrError(f"{root} has {{ or }} in it, which neither Snakemake nor DVC can take. Rename it.") from None
