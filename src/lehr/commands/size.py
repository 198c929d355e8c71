"""`lehr size`: write into params.yaml the training that should score best in this time, on this machine."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from lehr.commands.machine_speed import forget_speeds, passes, speed_of, updates
from lehr.commands.params_edit import add_entries, flow
from lehr.commands.stage_time import sampled_columns, stage_seconds, usual_epochs
from lehr.console import rough_duration, short
from lehr.errors import LehrError, nearest
from lehr.model.profiles import non_embedding_parameters, profile_of
from lehr.params import auto_recipe as auto
from lehr.params import scaled_recipe as scaled
from lehr.params.base import merged
from lehr.params.methods import FineTune
from lehr.params.model import Shape
from lehr.params.training import MOST_EPOCHS_WITH_DROPOUT, Run, Training, TrainingConfig, epoch_tokens, shown_epochs
from lehr.pipeline.engines import check, write_plan
from lehr.pipeline.plan.build import add_model, make_plan
from lehr.pipeline.plan.draft import Plan
from lehr.pipeline.project import Project
from lehr.pipeline.runner import run_stage
from lehr.pipeline.spec import Artefact
from lehr.pipeline.store.locks import is_held
from lehr.pipeline.workload import Workload

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400}  # By a unit's first letter.
_SPAN = re.compile(r"(\d+(?:\.\d+)?)\s*(s|secs?|seconds?|m|mins?|minutes?|h|hrs?|hours?|d|days?)(?![a-z])[\s,]*")
_SHORTEST_RUN = 20_000  # Tokens.
_MOST_EPOCHS = 0.8 * MOST_EPOCHS_WITH_DROPOUT  # Of a run.
_FEWEST_STEPS = 8  # Of a phase or a cooldown.
_FEWEST_EPOCHS, _MOST_TUNING_EPOCHS = 0.001, 10_000  # Of a fine-tune.
_LITTLE_TEXT = 2_500_000  # Tokens, or about 10 MB.
_DOWNLOAD = "HuggingFaceTB/SmolLM2-135M"
_DOWNLOADED_SHAPE = Shape(layers=30, width=576, heads=9, kv_heads=3, feed_forward=1536, tied_embeddings=True)
_DOWNLOADED_VOCABULARY = 49_152


def parse_duration(text: str) -> float:
    """Read a time such as 90s, 10min or 1h30m, as seconds."""
    spans = text.strip().lower()
    if not spans or _SPAN.sub("", spans):
        raise LehrError(f"--time: '{text}' is not a time such as 90s, 10min or 1h30m.")
    return sum(float(count) * _SECONDS[unit[0]] for count, unit in _SPAN.findall(spans))


def best_shape(context: int, text_tokens: float, affordable: Callable[[Shape], int]) -> tuple[Shape, int] | None:
    """Pick the shape and the tokens that come nearest to the best ratio, by the rules of `recipe: auto`.

    `affordable` gives the tokens that fit in the time. Returns None if the time is too short for any shape.
    """
    choices = {}
    for layers, width in auto.SHAPES:
        shape = auto.shape_of(layers, width, context)
        tokens = min(affordable(shape), round(_MOST_EPOCHS * text_tokens))
        if tokens == 0:
            break
        imbalance = auto.imbalance(non_embedding_parameters(shape), tokens, text_tokens)
        choices[abs(imbalance)] = shape, tokens
        if imbalance < 0:  # Every later shape has fewer tokens for each parameter still.
            break
    return choices[min(choices)] if choices else None


def _run_settings(shape: Shape, tokens: int, text_tokens: float, vocab_size: int) -> auto.Values:
    """Return a run's settings for a shape and a length, as params.yaml has them. Each is a plain value.

    Unlike the plan, this knows how long the run is. So it can fit the regularisation to that, and start short.
    """
    batch = scaled.batch_tokens(tokens, shape.context)
    steps = max(1, round(tokens / batch))
    tokens = steps * batch
    epochs = tokens / text_tokens
    lr = scaled.rounded(scaled.learning_rate(tokens, batch))
    size = (tokens, batch, lr, profile_of(shape, vocab_size).parameters, epochs)
    first_context = 32 if tokens < 2_000_000 else 64
    fits_context = shape.context > first_context and shape.context % first_context == 0
    starts_short = fits_context and tokens <= auto.SHORT_RUN and steps >= 10
    values = {
        "model": {"layers": shape.layers, "width": shape.width, "heads": shape.heads, "feed_forward": shape.hidden},
        "tokens": tokens,
        "batch_tokens": batch,
        "optimizer": {"name": "muon", "lr": lr} | scaled.regularisation(scaled.DECAY_KEYS, *size),
        **scaled.regularisation(scaled.DROPOUT_KEYS, *size),
        "shift_windows": epochs > 1,
        "average_weights": auto.averaging(epochs),
        "short_context": {"context": first_context, "until": 0.8} if starts_short else None,
    }
    return auto.nested(values | auto.shortcuts(tokens) | auto.scoring(tokens, batch))


@dataclass(frozen=True)
class Sizer:
    """Tries out settings for one entry of a plan."""

    plan: Plan
    section: str
    name: str
    available: dict[str, float]
    """The tokens of each source of text that it trains on."""

    @classmethod
    def of(cls, project: Project, name: str) -> "Sizer":
        """Read and tokenise an entry's text. Those are stages of the pipeline, which then finds them done."""
        plan, statuses = check(project)
        sections = {model: section for section, model, entry in plan.params.models() if section != "pretrained"}
        if name not in sections:
            raise LehrError(f"params.yaml has no entry '{name}' that trains. {nearest(name, sections)}")
        info = plan.models[name]
        mixture = info.training.mixture if info.training else {}
        shards = {source: f"shards/{info.tokenizer}/{source}" for source in mixture}
        shards = {source: stage for source, stage in shards.items() if plan.specs[stage].kind == "shards"}

        wanted = {*shards.values(), f"tokenizers/{info.tokenizer}"}
        for stage in reversed(statuses):
            if stage in wanted:
                wanted |= {need.stage for need in statuses[stage].spec.needs.values()}
        to_run = [stage for stage, status in statuses.items() if stage in wanted and not status.published]
        if to_run:
            if is_held(project.work / "snakemake.lock"):
                raise LehrError("snakemake is running in this project. Wait for it, or stop it.")
            write_plan(project, plan, statuses)
        for stage in to_run:
            run_stage(project, stage)

        available = {source: Artefact.at(project.folder(stage)).facts["tokens"] for source, stage in shards.items()}
        return cls(plan, sections[name], name, available)

    @property
    def entry(self) -> Any:
        """The entry as it is written now."""
        return getattr(self.plan.params, self.section)[self.name]

    @property
    def config(self) -> TrainingConfig:
        """How a run, a phase or a cooldown is planned now."""
        config = self.plan.models[self.name].training
        assert config is not None
        return config

    @property
    def text_tokens(self) -> float:
        """The tokens of one epoch."""
        return epoch_tokens(self.config.mixture, self.available)

    @property
    def chooses_shape(self) -> bool:
        """Whether the rules for shapes and rates hold for it. Of any other entry, only the length is chosen."""
        run = self.entry
        return isinstance(run, Run) and not (self.config.senses or run.model.weights == "ternary" or run.optimizer.rule)

    def seconds(self, values: auto.Values) -> float:
        """Estimate the time of the entry's stage with these settings."""
        trial = merged(self.entry.model_dump(by_alias=True, exclude_unset=True), values)
        if isinstance(self.entry, Training):
            # Branch points and the schedule's spans are for another length. If they do not fit, the last check says so.
            trial |= {"branch_points": [], "schedule": {}}
        scratch = replace(self.plan, specs=dict(self.plan.specs), warnings=[], notes=[])
        add_model(scratch, self.name, type(self.entry).model_validate(trial))
        seconds = stage_seconds(scratch, scratch.specs[f"models/{self.name}"])
        if seconds is None:
            raise LehrError(f"The size of {self.name} is not known yet, and so neither is its time.")
        return seconds

    def longest(self, settings: Callable[[float], auto.Values], low: float, high: float, seconds: float) -> float:
        """Return the greatest length from `low` to `high` whose settings fit in some time, or 0 if none does."""
        if self.seconds(settings(low)) > seconds:
            return 0
        if self.seconds(settings(high)) <= seconds:
            return high
        while high > 1.02 * low:
            middle = math.sqrt(low * high)
            if self.seconds(settings(middle)) <= seconds:
                low = middle
            else:
                high = middle
        return low

    def settings(self, shape: Shape, tokens: float) -> auto.Values:
        """Return what to write for a run's shape and length: only the settings that this run can take, and lacks."""
        run = self.entry
        vocab_size = self.plan.vocab_sizes[self.plan.models[self.name].tokenizer]
        assert vocab_size is not None
        values = _run_settings(shape, round(tokens), self.text_tokens, vocab_size)
        if run.model.tied_embeddings or run.model.codebook:
            values["counted_start"] = False
        if run.model.kv_heads:
            values["model"]["kv_heads"] = None
        if run.objective or sampled_columns(vocab_size, values["batch_tokens"], negatives=512) == vocab_size:
            values["sampled_softmax"] = None
        if run.recipe:  # It would fill in whatever is left out.
            return values
        current = run.full()
        return {key: value for key, value in values.items() if value not in (None, 0) or current[key] not in (None, 0)}

    def affordable(self, shape: Shape, seconds: float) -> int:
        """Return the most tokens that a run of some shape can train on in some time, or 0 if that is too few."""
        return round(self.longest(lambda tokens: self.settings(shape, tokens), _SHORTEST_RUN, 10**13, seconds))

    def choose(self, seconds: float) -> tuple[Shape, int]:
        """Return a run's best shape and length for some time."""
        context = self.config.context
        choice = best_shape(context, self.text_tokens, lambda shape: self.affordable(shape, seconds))
        if choice is None:
            raise self.too_short(self.settings(auto.shape_of(*auto.SHAPES[0], context), _SHORTEST_RUN))
        return choice

    def too_short(self, smallest: auto.Values) -> LehrError:
        """Return the error for a time that even these settings exceed."""
        least = rough_duration(self.seconds(smallest) + 1)
        return LehrError(f"--time: even the smallest run takes {least} on this machine.")


def size(project: Project, name: str, time: str, dry_run: bool, afresh: bool) -> str:
    """Choose an entry's settings, write them unless this is a dry run, and return what to tell the user."""
    seconds = parse_duration(time)
    if afresh:
        forget_speeds()
    sizer = Sizer.of(project, name)
    if sizer.chooses_shape:
        shape, tokens = sizer.choose(seconds)
        values, has_spare_time = sizer.settings(shape, tokens), tokens > auto.USEFUL_EPOCHS * sizer.text_tokens
    else:
        values, has_spare_time = _length(sizer, seconds)
    if isinstance(sizer.entry, Training):
        warmup = sizer.entry.schedule.warmup
        if isinstance(warmup, int) and warmup > values["tokens"] / 2:  # It was written for a longer run.
            values["schedule"] = {"warmup": None}
    try:
        config = make_plan(project, {sizer.section: {name: values}}).models[name].training
    except LehrError as error:
        raise LehrError(f"{error}\nThat is with {flow(values)} for {name}, so params.yaml is as it was.") from None

    if config is None:
        length = f"{values['epochs']:g} epochs"
    else:
        length = f"{short(values['tokens'])} tokens"
        if epochs := config.epochs(sizer.available):
            length += f" ({shown_epochs(max(epochs.values()))} epochs)"
    subject = f"{values['model']['layers']}×{values['model']['width']} on" if "model" in values else "training on"
    reason = f"{subject} {length} takes about {rough_duration(sizer.seconds(values))} here."
    lines = [f"{name}: {reason}"]
    if has_spare_time:
        data, verb = ("examples", "are") if isinstance(sizer.entry, FineTune) else ("text", "is")
        lines.append(f"More time would not help, as the {data} {verb} used up. More {data} would.")
    if sizer.chooses_shape and sizer.text_tokens < _LITTLE_TEXT:
        lines += ["", *_going_on_from_a_download(sizer)]
    if dry_run:
        return "\n".join([*lines, "", f"{name}: {flow(values)}"])
    add_entries(project.root / "params.yaml", {sizer.section: {name: values}}, comment=f"lehr size: {reason}")
    return "\n".join([*lines, "", "Wrote it into params.yaml. Now run `snakemake --cores all`."])


def _length(sizer: Sizer, seconds: float) -> tuple[auto.Values, bool]:
    """Return the length that fits in the time, and whether that is all that the entry can use."""
    entry = sizer.entry
    if isinstance(entry, FineTune):
        # A model that trains on its own replies writes new ones in each epoch, so it does not use its prompts up.
        high = _MOST_TUNING_EPOCHS if entry.samples_a_prompt else max(1, usual_epochs(sizer.plan, sizer.name))
        low = _FEWEST_EPOCHS

        def settings(length: float) -> auto.Values:
            return {"epochs": float(f"{length:.2g}")}
    else:
        batch = sizer.config.batch_tokens
        most_epochs = auto.PHASE_EPOCHS if sizer.config.model is None else auto.RUN_EPOCHS
        low, high = _FEWEST_STEPS, max(_FEWEST_STEPS, min(most_epochs * sizer.text_tokens, 10**13) / batch)

        def settings(length: float) -> auto.Values:
            return {"tokens": int(length) * batch} | ({"epochs": None} if getattr(entry, "epochs", None) else {})

    length = sizer.longest(settings, low, high, seconds)
    if not length:
        raise sizer.too_short(settings(low))
    return settings(length), length == high


def _going_on_from_a_download(sizer: Sizer) -> list[str]:
    """Say what a downloaded model would make of so little text, and how long that would take."""
    tokens = auto.phase_tokens(sizer.text_tokens, is_download=True)
    context = auto.context_for(sizer.text_tokens, *auto.DOWNLOADED_CONTEXTS)
    steps = tokens / auto.batch_tokens(tokens, context)
    work = Workload(task="train", model=profile_of(_DOWNLOADED_SHAPE, _DOWNLOADED_VOCABULARY))
    training = passes(work, tokens, context, _DOWNLOADED_VOCABULARY, count=steps) + updates(work, steps)
    seconds = speed_of(sizer.entry.runtime.for_model(None)).seconds(training)
    return [
        f"From {short(sizer.text_tokens)} tokens, a new model learns words and style, and not how to make sense. A "
        "downloaded one already writes coherent prose: on English novels that it was not tuned on, "
        f"{_DOWNLOAD} scores 1.08 bits per byte, where a new model on 600 kB of them scores 1.87. "
        f"Going on from it would take about {rough_duration(seconds)} here:",
        f"  pretrained: {flow({'downloaded': {'from': _DOWNLOAD}})}",
        f"  phases: {flow({'adapted': {'from': 'downloaded', 'mixture': sizer.config.mixture}})}",
    ]
