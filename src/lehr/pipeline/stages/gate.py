"""Record which sources or shards a stage reads."""

from typing import Any

from lehr.disk import write_json
from lehr.pipeline.context import Context


def run(context: Context) -> dict[str, Any]:
    """Write each need's stage and content hash."""
    needs = context.spec.needs.items()
    write_json(context.out / "inputs.json", {r: {"stage": n.stage, "digest": context.digest(r)} for r, n in needs})
    return {}
