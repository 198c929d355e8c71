"""Record which sources or shards a stage reads. A mixture's gate also keeps held-out text out of training.

The gate's files are part of what identifies a run, so they hold only what changes training.
"""

from typing import Any

from lehr.disk import write_json
from lehr.pipeline.context import Context


def run(context: Context) -> dict[str, Any]:
    """Write each need's stage and content hash, and the documents to skip, if there are any."""
    facts: dict[str, Any] = {}
    if context.settings.get("checks"):
        from lehr.pipeline.stages.shared.contamination import screen

        skipped, facts = screen(context)
        if skipped:
            write_json(context.out / "skipped.json", {"format": 1, "sources": skipped}, indent=None)
    # The `text:` needs are there only to find held-out text. Training reads the shards.
    needs = {role: need for role, need in context.spec.needs.items() if not role.startswith("text:")}
    record = {role: {"stage": need.stage, "digest": context.digest(role)} for role, need in needs.items()}
    write_json(context.out / "inputs.json", record)
    return facts
