"""What `lehr plan` prints."""

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from lehr.console import short, warn
from lehr.pipeline.engines import check, tell
from lehr.pipeline.project import Project

_COLOURS = {"cached": "green", "resumable": "yellow", "to run": "cyan"}
_SIZES = {"parameters": "parameters", "tokens": "tokens", "steps": "steps", "flops": "FLOPs", "bytes": "bytes"}


def show_plan(project: Project) -> None:
    """List each stage, its state and its size."""
    plan, standings = check(project)
    table = Table("stage", "state", "why", box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in _SIZES.values():
        table.add_column(heading, justify="right")
    for stage, standing in standings.items():
        if standing.spec.kind == "gate" or standing.spec.settings.get("unused"):
            continue
        sizes = standing.spec.estimate
        cells = [_written(key, sizes[key]) if key in sizes else "" for key in _SIZES]
        table.add_row(stage, Text(standing.state, _COLOURS[standing.state]), Text(standing.why), *cells)
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(table)
    left = [standing.spec for standing in standings.values() if standing.state != "cached"]
    flops = sum(spec.estimate.get("flops", 0) for spec in left)
    console.print(f"Left to train: {flops:.2g} FLOPs." if left else "Everything is up to date.", highlight=False)
    for note in plan.notes:
        console.print(Text(note))
    tell(plan, standings)
    for key, cause in plan.lock.unresolved.items():
        warn(f"{key}: {cause}")


def _written(key: str, value: float) -> str:
    return f"{value:.2g}" if key == "flops" else f"{value:,}" if key in ("tokens", "steps") else short(value)
