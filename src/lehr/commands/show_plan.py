"""What `lehr plan` prints."""

import re
import sys
from collections.abc import Iterator
from contextlib import suppress

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from lehr import hardware
from lehr.commands.machine_speed import forget_speeds
from lehr.commands.stage_time import stage_seconds, training_size
from lehr.console import rough_duration, short, warn
from lehr.errors import LehrError
from lehr.params.methods import METHODS
from lehr.pipeline.data_requests import MOST_CORES, data_request
from lehr.pipeline.dvc_file import dvc_problems
from lehr.pipeline.engines import check, tell, tell_how_to_share, tell_memory
from lehr.pipeline.memory_limits import gigabytes, memory_of
from lehr.pipeline.plan.draft import Plan
from lehr.pipeline.project import REPORT, Project
from lehr.pipeline.stage_status import StageStatus

_COLOURS = {"cached": "green", "resumable": "yellow", "to run": "cyan"}
# Each figure's heading, and how it reads in a sentence.
_FIGURES = {
    "starts at": "starts at {}",
    **{unit: f"{{}} {unit}" for unit in ("parameters", "tokens", "steps", "FLOPs", "bytes")},
    "time": "about {}",
    "RAM": "{} of RAM",
    "each GPU": "{} on each GPU",
}
_MUCH_TEXT = 20e6
_CAPTION = "For a model that is not cached, the tokens, steps, FLOPs and time are those left to train."


def show_plan(project: Project, measure: bool = False) -> None:
    """List each stage, its state, its size, and the time and memory that it needs. `measure` times the machine anew."""
    plan, statuses = check(project)
    if measure:
        forget_speeds()
    on_cluster = hardware.cluster_has_gpus() and not hardware.gpus()  # This is a login node.
    shown = [each for each in statuses.values() if each.spec.kind != "gate" and not each.spec.settings.get("unused")]
    sizes = {status.spec.id: _size_left(plan, status) for status in shown}
    training = [status for status in shown if status.forecast and status.forecast.share_left > 0]
    times = {} if on_cluster else _times(plan, training)
    rows = [(each, _figures(each, sizes[each.spec.id], times.get(each.spec.id), on_cluster)) for each in shown]
    console = Console()
    if not console.is_terminal:
        console.width = 200
    table = _wide_table(rows)
    if console.measure(table, options=console.options.update_width(sys.maxsize)).maximum > console.width:
        table = _narrow_table(rows)
    console.print(table)
    flops = {status.spec.id: sizes[status.spec.id].get("flops") for status in training}
    console.print(Text(_work_left(statuses, flops)))
    if times:
        bound = "about" if len(times) == len(training) else "over"
        order = ", one model after another" if len(times) > 1 else ""
        console.print(Text(f"That takes {bound} {rough_duration(sum(times.values()))} on this machine{order}."))
    for note in (*_conditions(plan, statuses), *merged_notes(plan.notes)):
        console.print(Text(note))
    tell(plan, statuses)
    tell_memory(statuses, on_cluster)
    if statuses[REPORT].published:
        tell_how_to_share(project)
    for message in dvc_problems(project, plan.params):
        warn(message)
    for key, cause in plan.lock.unresolved.items():
        warn(f"{key}: {cause}")


def merged_notes(notes: list[str]) -> list[str]:
    """Give one line to the notes that differ only in their entry's name and in estimates, as a sweep's do."""
    estimate = re.compile(r"(?<=about )\d[\d.e-]*(?= )")
    alike: dict[tuple[str, ...], dict[str, list[float]]] = {}
    for note in notes:
        match = re.fullmatch(r"(\w+\.)([\w-]+)([.:].*)", note)
        section, name, text = match.groups() if match else ("", "", note)
        alike.setdefault((section, *estimate.split(text)), {})[name] = list(map(float, estimate.findall(text)))
    lines = []
    for (section, start, *rest), by_name in alike.items():
        names = ",".join(by_name) if len(by_name) == 1 else f"{{{', '.join(by_name)}}}"
        columns = zip(*by_name.values(), strict=True)
        ranges = [" to ".join(f"{end:g}" for end in sorted({min(each), max(each)})) for each in columns]
        lines.append(section + names + start + "".join(map("".join, zip(ranges, rest, strict=True))))
    return lines


def _size_left(plan: Plan, status: StageStatus) -> dict[str, float]:
    """Return a training stage's `steps`, `tokens` and `flops`: all of them if it is cached, and else those left."""
    spec, forecast = status.spec, status.forecast
    facts = status.artefact.facts if status.artefact else {}
    size: dict[str, float] = {}
    if "own_tokens" in facts:  # It has trained, so nothing need be estimated.
        steps = facts["steps"] - spec.settings.get("branch", 0)
        size = {"steps": steps, "tokens": facts["own_tokens"], "flops": facts["own_flops"]}
    elif spec.kind in ("pretrain", *METHODS):
        with suppress(LehrError):  # Its examples cannot be read, as `_times` then says.
            size = training_size(plan, spec)
    if forecast:
        size = {key: round(count * forecast.share_left) for key, count in size.items()}
    return size


def _times(plan: Plan, training: list[StageStatus]) -> dict[str, float]:
    """Estimate the seconds of each stage that has training left. The plan is of use without them, should that fail."""
    times = {}
    for status in training:
        assert status.forecast is not None
        try:
            seconds = stage_seconds(plan, status.spec, status.forecast.share_left)
        except LehrError as error:
            warn(f"{status.spec.id} gets no estimate of its time, nor do later ones: {error}")
            break
        if seconds is not None:
            times[status.spec.id] = seconds
    return times


def _work_left(statuses: dict[str, StageStatus], flops: dict[str, float | None]) -> str:
    """Sum the plan up. `flops` has those of each stage that has training left, where they are known."""
    if all(status.state == "cached" for status in statuses.values()):
        if all(status.published or status.spec.settings.get("unused") for status in statuses.values()):
            return "Everything is up to date."
        return "The store has every result. Run the pipeline to link them into results/, which takes no training."
    if not flops:
        return "Nothing is left to train."
    total = sum(filter(None, flops.values()))
    unknown = ", ".join(stage for stage, count in flops.items() if not count)
    if not total:
        return f"Left to train: {unknown}, of a size that is not known yet."
    about = "about " if any(statuses[stage].spec.kind in METHODS for stage in flops) else ""
    return f"Left to train: {about}{total:.2g} FLOPs{f', and {unknown}' if unknown else ''}."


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
    """Put the figures into words, for a terminal that has no room for a column of each."""
    table = _table("why, and its size")
    for status, figures in rows:
        words = [wording.format(figures[heading]) for heading, wording in _FIGURES.items() if heading in figures]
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


def _figures(status: StageStatus, size: dict[str, float], seconds: float | None, on_cluster: bool) -> dict[str, str]:
    """Return those of the `_FIGURES` that a stage has, by heading."""
    spec, figures = status.spec, {}
    cores = MOST_CORES if on_cluster else hardware.cores()
    if status.forecast is not None:
        figures["starts at"] = f"step {status.forecast.start:,}"
    if spec.workload and spec.id.startswith("models/"):
        figures["parameters"] = short(spec.workload.model.parameters)
    if "bytes" in spec.estimate:
        figures["bytes"] = short(spec.estimate["bytes"])
    is_guess = spec.kind in METHODS and status.artefact is None and size.get("tokens", 0) > 0
    for key in size.keys() & {"tokens", "steps"}:
        figures[key] = f"~{short(size[key])}" if is_guess else f"{size[key]:,}"
    if status.forecast is not None and status.forecast.steps_left is not None:
        figures["steps"] = f"{status.forecast.steps_left:,}"
    if "flops" in size:
        figures["FLOPs"] = f"{'~' if is_guess else ''}{size['flops']:.2g}"
    if seconds is not None:
        figures["time"] = rough_duration(seconds)
    if memory := memory_of(spec, on_cluster):
        amounts = {"RAM": memory.host.expected, "each GPU": memory.gpu.expected}
        figures |= {heading: gigabytes(amount) for heading, amount in amounts.items() if amount}
    elif spec.estimate.get("text_bytes", 0) > _MUCH_TEXT and (request := data_request(spec, most_cores=cores)):
        figures["RAM"] = gigabytes(request.memory)
    return figures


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
