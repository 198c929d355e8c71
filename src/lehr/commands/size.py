"""`lehr size`: write into params.yaml the run that should score best on this text, in this time, on this machine."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from lehr.commands import sizing
from lehr.commands.params_edit import flow, set_values
from lehr.commands.timing import work
from lehr.commands.timing.machine_speed import Machine
from lehr.commands.timing.stage_time import stage_seconds
from lehr.console import rough_duration, short
from lehr.errors import LehrError, nearest
from lehr.params.base import merged
from lehr.params.model import Shape
from lehr.params.scaled_recipe import DROPOUT_KEYS
from lehr.params.training import Run
from lehr.pipeline.engines import check, write_plan
from lehr.pipeline.plan import training_specs
from lehr.pipeline.plan.build import make_plan
from lehr.pipeline.plan.draft import Plan
from lehr.pipeline.project import Project
from lehr.pipeline.runner import run_stage
from lehr.pipeline.spec import Artefact
from lehr.pipeline.store.locks import is_held

_UNITS = {
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86_400: "d day days",
}
_SECONDS = {name: seconds for seconds, names in _UNITS.items() for name in names.split()}
_SPAN = re.compile(r"(\d+(?:\.\d+)?)\s*([a-z]+)[\s,]*")
_LITTLE_TEXT = 2_500_000  # Tokens, or about 10 MB.
_DOWNLOAD = "HuggingFaceTB/SmolLM2-135M"
_DOWNLOADED_SHAPE = Shape(layers=30, width=576, heads=9, kv_heads=3, feed_forward=1536)
_DOWNLOADED_VOCABULARY = 49_152


def parse_duration(text: str) -> float:
    """Read a time such as 90s, 10min or 1h30m, as seconds."""
    spans = text.strip().lower()
    parts = [(float(count), unit) for count, unit in _SPAN.findall(spans)]
    if not parts or _SPAN.sub("", spans) or not all(unit in _SECONDS for _, unit in parts):
        raise LehrError(f"--time: '{text}' is not a time such as 90s, 10min or 1h30m.")
    return sum(count * _SECONDS[unit] for count, unit in parts)


@dataclass(frozen=True)
class Sizer:
    """Tries out settings for one run of a plan."""

    plan: Plan
    name: str
    text_tokens: float
    """The tokens of one epoch."""
    machine: Machine

    @classmethod
    def of(cls, project: Project, name: str, machine: Machine) -> "Sizer":
        """Read and tokenise a run's text. Those are stages of the pipeline, which then finds them done."""
        plan, statuses = check(project)
        if name not in plan.params.runs:
            raise LehrError(f"params.yaml has no entry '{name}' under `runs`. {nearest(name, plan.params.runs)}")
        info = plan.models[name]
        assert info.shape is not None and info.course is not None
        if info.senses or info.shape.weights == "ternary" or info.course.optimizer.rule:
            raise LehrError(f"`lehr size` is for a model of text alone, with float weights under Muon, unlike {name}.")

        shards = {source: f"shards/{info.tokenizer}/{source}" for source in info.course.mixture}
        wanted = set(shards.values())
        for stage in reversed(statuses):
            if stage in wanted:
                wanted |= {need.stage for need in statuses[stage].spec.needs.values()}
        to_run = [stage for stage, status in statuses.items() if stage in wanted and not status.published]
        if to_run and is_held(project.work / "snakemake.lock"):
            raise LehrError("snakemake is running in this project. Wait for it, or stop it.")
        if to_run:
            write_plan(project, plan, statuses)
        for stage in to_run:
            run_stage(project, stage)

        available = {source: Artefact.at(project.folder(stage)).facts["tokens"] for source, stage in shards.items()}
        return cls(plan, name, 1 / info.course.mean_epochs(1, available), machine)

    @property
    def run(self) -> Run:
        """The run as it is written now."""
        return self.plan.params.runs[self.name]

    @property
    def vocab_size(self) -> int:
        """That of its tokenizer."""
        size = self.plan.vocab_sizes[self.plan.models[self.name].tokenizer]
        assert size is not None
        return size

    def settings(self, shape: Shape, tokens: int) -> sizing.Values:
        """Return what to write for a shape and a length: only the settings that this run can take, and lacks."""
        values = sizing.run_settings(shape, tokens, self.text_tokens, self.vocab_size)
        written = self.run.model
        if written.tied_embeddings or written.codebook:
            values["counted_start"] = False
        if written.kv_heads:
            values["model"]["kv_heads"] = None
        columns = work.sampled_columns(self.vocab_size, values["batch_tokens"], negatives=512)
        if columns == self.vocab_size:
            values["sampled_softmax"] = None
        # A switch that is off and stays off need not clutter the file. But a recipe would fill in a missing dropout.
        current = self.run.full()
        needed = DROPOUT_KEYS if self.run.recipe == "scaled" else ()
        is_off = {key: values[key] in (None, 0) and current[key] in (None, 0) for key in values}
        return {key: value for key, value in values.items() if key in needed or not is_off[key]}

    @property
    def mixture(self) -> Mapping[str, float]:
        """The run's sources, with their weights."""
        course = self.plan.models[self.name].course
        assert course is not None
        return course.mixture

    def seconds(self, shape: Shape, tokens: int) -> float:
        """Estimate the time of the run's stage with these settings."""
        # Branch points and spans of the schedule are for another length. If they do not fit, the last check says so.
        trial = merged(self.run.model_dump(by_alias=True, exclude_unset=True), self.settings(shape, tokens))
        trial |= {"branch_points": [], "schedule": {}}
        scratch = replace(self.plan, specs=dict(self.plan.specs), warnings=[], notes=[])
        training_specs.add_run(scratch, self.name, Run.model_validate(trial))
        seconds = stage_seconds(scratch, scratch.specs[f"models/{self.name}"], self.machine)
        assert seconds is not None
        return seconds

    def affordable(self, shape: Shape, seconds: float) -> int:
        """Return the most tokens that a shape can train on in some time, or 0 if that is under 20,000."""
        low, high = 20_000, 10**13
        if self.seconds(shape, low) > seconds:
            return 0
        while high > 1.02 * low:
            middle = round(math.sqrt(low * high))
            if self.seconds(shape, middle) <= seconds:
                low = middle
            else:
                high = middle
        return low

    def choose(self, seconds: float) -> sizing.Choice:
        """Return the best choice for some time."""
        context = self.run.model.context
        choice = sizing.choose(context, self.text_tokens, lambda shape: self.affordable(shape, seconds))
        if choice is None:
            least = self.seconds(sizing.shape_of(*sizing.SHAPES[0], context), 20_000)
            raise LehrError(f"--time: even the smallest run takes {rough_duration(least + 1)} on this machine.")
        return choice


def size(project: Project, name: str, time: str, dry_run: bool, afresh: bool) -> str:
    """Choose a run's settings, write them unless this is a dry run, and return what to tell the user."""
    seconds = parse_duration(time)
    sizer = Sizer.of(project, name, Machine(afresh))
    choice = sizer.choose(seconds)
    values = sizer.settings(choice.shape, choice.tokens)
    try:
        make_plan(project, {"runs": {name: values}})
    except LehrError as error:
        raise LehrError(
            f"{error}\nThat is with {values['tokens']:,} tokens for {name}, so params.yaml is as it was."
        ) from None
    reason = _reason(sizer, choice, values)
    lines = [f"{name}: {reason}"]
    if not choice.uses_all_time:
        lines.append(f"More time would not help, as {sizing.MOST_EPOCHS:g} epochs use the text up. More text would.")
    elif values["tokens"] > sizing.USEFUL_EPOCHS * sizer.text_tokens:
        lines.append(f"More time would not help: scores level off at {sizing.USEFUL_EPOCHS} epochs. More text would.")
    if sizer.text_tokens < _LITTLE_TEXT:
        lines += ["", *_going_on_from_a_download(sizer)]
    if dry_run:
        return "\n".join([*lines, "", f"{name}: {flow(values)}"])
    set_values(project.root / "params.yaml", ["runs", name], values, comment=f"lehr size: {reason}")
    return "\n".join([*lines, "", "Wrote it into params.yaml. Now run `snakemake --cores all`."])


def _reason(sizer: Sizer, choice: sizing.Choice, values: Mapping[str, Any]) -> str:
    shape, tokens = choice.shape, values["tokens"]
    epochs = tokens / sizer.text_tokens
    fresh_tokens = sizing.worth_in_fresh_tokens(tokens, sizer.text_tokens)
    return (
        f"{shape.layers}×{shape.width} on {short(tokens)} tokens ({epochs:.2g} epochs) takes about "
        f"{rough_duration(sizer.seconds(shape, tokens))} here, and has the best balance for that time: "
        f"{fresh_tokens / shape.non_embedding_parameters():.0f} new tokens' worth for each parameter of its blocks."
    )


def _going_on_from_a_download(sizer: Sizer) -> list[str]:
    """Say what a downloaded model would make of so little text, and how long that would take."""
    tokens = round(sizer.text_tokens, -3)
    epoch = work.passes(_DOWNLOADED_SHAPE, tokens, 512, _DOWNLOADED_VOCABULARY, count=tokens / 2048)
    epoch += work.Work(updates=tokens / 2048 * _DOWNLOADED_SHAPE.parameters(_DOWNLOADED_VOCABULARY))
    seconds = sizer.machine.speed(sizer.run.runtime.for_model(None)).seconds(epoch)
    phase = {"from": "downloaded", "mixture": dict(sizer.mixture), "context": 512, "tokens": max(2048, int(tokens))}
    return [
        f"From {short(sizer.text_tokens)} tokens, a new model learns words and style, and not how to make sense. A "
        "downloaded one already writes coherent prose: on English novels that it was not tuned on, "
        f"{_DOWNLOAD} scores 1.08 bits per byte, where a new model on 600 kB of them scores 1.87. "
        f"Going on from it for one epoch of your text would take about {rough_duration(seconds)} here:",
        f"  pretrained: {flow({'downloaded': {'from': _DOWNLOAD}})}",
        f"  phases: {flow({'adapted': phase | {'optimizer': {'name': 'adamw', 'lr': 0.0001}}})}",
    ]
