"""What `lehr plan` prints."""

import sys
from collections.abc import Iterator, Mapping

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from lehr import hardware
from lehr.commands.machine_speed import Machine
from lehr.commands.stage_time import stage_seconds
from lehr.console import rough_duration, short, warn
from lehr.errors import LehrError
from lehr.params.methods import METHODS
from lehr.pipeline.dvc_file import dvc_problems
from lehr.pipeline.engines import check, tell, tell_how_to_share, tell_memory
from lehr.pipeline.memory_limits import gigabytes, memory_of
from lehr.pipeline.plan.draft import Plan
from lehr.pipeline.project import REPORT, Project
from lehr.pipeline.stage_status import StageStatus

_COLOURS = {"cached": "green", "resumable": "yellow", "to run": "cyan"}
_SIZES = {"parameters": "parameters", "tokens": "tokens", "steps": "steps", "flops": "FLOPs", "bytes": "bytes"}
_FIGURES = ("starts at", *_SIZES.values(), "time", "RAM", "each GPU")
_IN_WORDS = {"starts at": "starts at {}", "time": "about {}", "RAM": "{} of RAM", "each GPU": "{} on each GPU"}
_CAPTION = "For a model that is not cached, the tokens, steps, FLOPs and time are those left to train."


def show_plan(project: Project, measure: bool = False) -> None:
    """List each stage, its state, its size, and the time and memory that it needs. `measure` times the machine anew."""
    plan, statuses = check(project)
    on_cluster = hardware.cluster_has_gpus() and not hardware.gpus()  # This is a login node.
    training = [status for status in statuses.values() if status.forecast and status.forecast.share_left > 0]
    times = {} if on_cluster else _times(plan, training, Machine(afresh=measure))
    console = Console()
    if not console.is_terminal:
        console.width = 200
    console.print(_stage_table(statuses, times, on_cluster, console))
    console.print(_work_left(statuses, training), highlight=False)
    if times:
        bound = "about" if len(times) == len(training) else "over"
        order = ", one model after another" if len(times) > 1 else ""
        console.print(Text(f"That takes {bound} {rough_duration(sum(times.values()))} on this machine{order}."))
    for note in (*_conditions(plan, statuses), *plan.notes):
        console.print(Text(note))
    tell(plan, statuses)
    tell_memory(statuses, on_cluster)
    if statuses[REPORT].published:
        tell_how_to_share(project)
    for message in dvc_problems(project, plan.params):
        warn(message)
    for key, cause in plan.lock.unresolved.items():
        warn(f"{key}: {cause}")


def _times(plan: Plan, training: list[StageStatus], machine: Machine) -> dict[str, float]:
    """Estimate the seconds of each stage that has training left. The plan is of use without them, should that fail."""
    times = {}
    for status in training:
        assert status.forecast is not None
        try:
            seconds = stage_seconds(plan, status.spec, machine, status.forecast.share_left)
        except LehrError as error:
            warn(f"{status.spec.id} gets no estimate of its time, nor do later ones: {error}")
            break
        if seconds is not None:
            times[status.spec.id] = seconds
    return times


def _work_left(statuses: dict[str, StageStatus], training: list[StageStatus]) -> str:
    if all(status.state == "cached" for status in statuses.values()):
        shown = [status for status in statuses.values() if not status.spec.settings.get("unused")]
        if all(status.published for status in shown):
            return "Everything is up to date."
        return "The store has every result. Run the pipeline to link them into results/, which takes no training."
    if not training:
        return "Nothing is left to train."
    flops = sum(_sizes_left(status).get("flops", 0) for status in training)
    unknown = ", ".join(status.spec.id for status in training if "flops" not in status.spec.estimate)
    if not flops:
        return f"Left to train: {unknown}, of a size that is not known yet."
    about = "about " if any(status.spec.kind in METHODS for status in training) else ""
    return f"Left to train: {about}{flops:.2g} FLOPs{f', and {unknown}' if unknown else ''}."


def _stage_table(
    statuses: dict[str, StageStatus], times: Mapping[str, float], on_cluster: bool, console: Console
) -> Table:
    """Give each figure a column if the terminal is wide enough for that, and else put the figures into words."""
    shown = [each for each in statuses.values() if each.spec.kind != "gate" and not each.spec.settings.get("unused")]
    rows = [(status, _figures(status, times.get(status.spec.id), on_cluster)) for status in shown]
    wide = _wide_table(rows)
    unlimited = console.options.update_width(sys.maxsize)
    if console.measure(wide, options=unlimited).maximum <= console.width:
        return wide
    return _narrow_table(rows)


def _wide_table(rows: list[tuple[StageStatus, dict[str, str]]]) -> Table:
    table = _table("why")
    headings = [heading for heading in _FIGURES if any(heading in figures for _, figures in rows)]
    for heading in headings:
        table.add_column(heading, justify="right")
    for status, figures in rows:
        cells = [figures.get(heading, "") for heading in headings]
        table.add_row(status.spec.id, Text(status.state, _COLOURS[status.state]), Text(status.why), *cells)
    return table


def _narrow_table(rows: list[tuple[StageStatus, dict[str, str]]]) -> Table:
    table = _table("why, and its size")
    for status, figures in rows:
        words = [_IN_WORDS.get(heading, f"{{}} {heading}").format(figure) for heading, figure in figures.items()]
        details = Text(status.why)
        if status.why and words:
            details.append("\n")
        details.append(", ".join(words), style="dim")
        table.add_row(status.spec.id, Text(status.state, _COLOURS[status.state]), details)
    return table


def _table(third_heading: str) -> Table:
    """Start a table whose long cells go on in the next line. By default they would be cut short."""
    columns = [Column("stage", overflow="fold"), Column("state", no_wrap=True), Column(third_heading, overflow="fold")]
    return Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, caption=_CAPTION, caption_justify="left")


def _figures(status: StageStatus, seconds: float | None, on_cluster: bool) -> dict[str, str]:
    """Return those of the `_FIGURES` that a stage has, by heading."""
    figures = {}
    if status.forecast is not None:
        figures["starts at"] = f"step {status.forecast.start:,}"
    sizes = _sizes_left(status)
    figures |= {heading: _size_cell(sizes, key, status) for key, heading in _SIZES.items() if key in sizes}
    if seconds is not None:
        figures["time"] = rough_duration(seconds)
    memory = memory_of(status.spec, on_cluster)
    if memory is not None:
        for heading, amount in (("RAM", memory.host), ("each GPU", memory.gpu)):
            if amount.expected:
                figures[heading] = gigabytes(amount.expected)
    return figures


def _sizes_left(status: StageStatus) -> dict[str, float]:
    sizes = dict(status.spec.estimate)
    if status.artefact and "own_tokens" in status.artefact.facts:  # It has trained, so nothing need be estimated.
        facts = status.artefact.facts
        steps = facts["steps"] - status.spec.settings.get("branch", 0)
        sizes |= {"tokens": facts["own_tokens"], "steps": steps, "flops": facts["own_flops"]}
    forecast = status.forecast
    if forecast is None:
        return sizes
    for key in sizes.keys() & {"tokens", "flops"}:
        sizes[key] = round(sizes[key] * forecast.share_left)
    if forecast.steps_left is not None:
        sizes["steps"] = forecast.steps_left
    return sizes


def _size_cell(sizes: Mapping[str, float], key: str, status: StageStatus) -> str:
    is_unbuilt_fine_tune = status.spec.kind in METHODS and status.artefact is None
    is_guess = is_unbuilt_fine_tune and key in ("tokens", "flops") and sizes[key] > 0
    if key == "flops":
        return f"{'~' if is_guess else ''}{sizes[key]:.2g}"
    if is_guess:
        return f"~{short(sizes[key])}"
    if key in ("tokens", "steps"):
        return f"{sizes[key]:,}"
    return short(sizes[key])


def _conditions(plan: Plan, statuses: dict[str, StageStatus]) -> Iterator[str]:
    """Yield what each model's starting step depends on, where no warning says so, and whose defaults are old."""
    for stage, status in statuses.items():
        forecast = status.forecast
        if forecast is None:
            continue
        if forecast.caveat and not status.restart:
            yield f"{stage} starts from step {forecast.start:,}, {forecast.caveat}."
        if status.spec.runtime and status.spec.runtime.mirror:
            yield f"{stage} starts later if its mirror has a later checkpoint. The plan does not look there."
    if kept := [stage for stage, values in plan.kept.items() if values]:
        yield (
            f"These keep the defaults of the lehr that began them, which sources.lock records: {', '.join(kept)}. "
            "After `lehr discard`, or an edit that starts it afresh, a stage takes today's."
        )
