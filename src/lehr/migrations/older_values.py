"""Values of the first release that cannot be rewritten where they lie, since a hash covers them."""

from typing import Any

from lehr.data.io.remote import DATED


def without_date(version: str) -> str:
    """Return a remote file's version as that release pinned it, which took no notice of Last-Modified."""
    return "" if version.startswith(DATED) else version


def with_eval_size(row: dict[str, Any], size: int | None) -> dict[str, Any]:
    """Return a row of a checkpoint's log with the amount of data that it was scored on, which that release left out."""
    return {"eval_size": size} | row if "evals" in row and "eval_size" not in row else row
