"""Files such as results/dashboard.html as Snakemake targets.

A stage's rule has the manifest as its only output. The rules for these files depend on that. Snakemake deletes a rule's
output before it runs the rule, so all they do is link the file in again from the store.
"""

import sys

from lehr.disk import link
from lehr.errors import LehrError, exiting_on_errors, nearest
from lehr.pipeline.project import Project
from lehr.pipeline.spec import Artefact
from lehr.pipeline.store.entries import stored_copy
from lehr.pipeline.store.locks import store_lock

# These are listed, since a pattern for any file would compete with a project's own rules that write into results/.
REPORT_FILES = r"dashboard\.html|summary\.json|metrics\.json|curves\.csv|scaling\.(csv|md|tex)"
STAGE_FILES = (
    r"([^/]+/)?((adapter_)?model\.safetensors|model\.gguf|Modelfile|config\.json|tokenizer\.json|train\.jsonl)"
)


def relink(project: Project, stage: str, name: str) -> None:
    """Link one file of a stage's published result from the store."""
    published = Artefact.at(project.folder(stage))
    files = published.manifest["files"]
    if name not in files:
        raise LehrError(f"{stage} has no file {name}. {nearest(name, files)}")
    with store_lock(project):
        link(stored_copy(project, stage, [published]).folder / name, published.folder / name)


if __name__ == "__main__":
    with exiting_on_errors():
        relink(Project.here(), sys.argv[1], sys.argv[2])
