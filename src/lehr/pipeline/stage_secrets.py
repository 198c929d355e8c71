"""How a stage learns the secrets of its URLs, which its spec file has only as masks. See `lehr.url_secrets`.

A stage puts the secrets back as soon as it has read its spec. It finds them in the environment that it got from
Snakemake, whose `--config` is in no file, or else in params.yaml.
"""

import json
import os
from typing import Any

from lehr.errors import LehrError
from lehr.pipeline.project import Project
from lehr.url_secrets import masked, masks_in, unmasked

_VARIABLE = "LEHR_URL_SECRETS"


def hand_down_secrets(settings: dict[str, Any]) -> None:
    """Make the secrets in some settings known to the processes that this one starts."""
    secrets = _handed_down()
    masked(settings, secrets)
    if secrets:
        os.environ[_VARIABLE] = json.dumps(secrets)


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
    return json.loads(os.environ.get(_VARIABLE, "{}"))
