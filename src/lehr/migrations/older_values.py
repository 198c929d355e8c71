"""Values of the first release that cannot be rewritten where they lie, since a hash covers them."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from lehr.data.io.remote import DATED
from lehr.disk import read_json
from lehr.errors import LehrError


def without_date(version: str) -> str:
    """Return a remote file's version as that release pinned it, which took no notice of Last-Modified."""
    return "" if version.startswith(DATED) else version


def stored_system(model: Path) -> str | None:
    """Return the `system` message of a fine-tune that has it only in its manifest, and not in its chat template."""
    with suppress(LehrError, LookupError, TypeError):  # The folder has no manifest, or another program's.
        return read_json(model / "manifest.json")["spec"]["settings"]["system"]
    return None


def with_eval_size(row: dict[str, Any], size: int | None) -> dict[str, Any]:
    """Return a row of a checkpoint's log with the amount of data that it was scored on, which that release left out."""
    return {"eval_size": size} | row if "evals" in row and "eval_size" not in row else row
