"""The plan's part of `recipe`: it fills in what a run or a phase leaves out. The stage settles the regularisation."""

import math
from dataclasses import dataclass
from typing import Literal, TypeVar

from lehr.model.profiles import non_embedding_parameters
from lehr.params import auto_recipe as auto
from lehr.params import scaled_recipe as scaled
from lehr.params.base import merged
from lehr.params.methods import FineTune
from lehr.params.model import Shape
from lehr.params.optimizer import snap
from lehr.params.training import (
    BOOKKEEPING,
    REPLAY_SHARE,
    Phase,
    Pretrained,
    Run,
    Training,
    TrainingConfig,
    epoch_tokens,
    tokens_in_epochs,
)
from lehr.pipeline.plan import data_specs, media_specs
from lehr.pipeline.plan.draft import ModelInfo, Plan, problem

Entry = TypeVar("Entry", Run, Phase)
_UNKNOWN_TEXT = 150_000  # Tokens. It stands in for media, and for a remote source that is not pinned yet.
_SHORTEST_CONTEXT = 64
_SHORT_ROPE_BASE = 500.0  # Over a few hundred positions, most of the usual base's frequencies hardly turn.
_SAMPLED_VOCABULARY = 1024  # Of a smaller one, a step would score most anyway.
_LONG_PHASE = 10_000_000  # Tokens. Past these, the little text of a replay would be learnt by heart at its usual share.
_LONG_REPLAY_SHARE = 0.01
_NOT_IN_SETS = {*BOOKKEEPING, "tokens", "keep", "context"}  # Writing the first three must train nothing again.
_REGULARISERS = {key: key for key in scaled.DROPOUT_KEYS} | {key: f"optimizer.{key}" for key in scaled.DECAY_KEYS}


@dataclass(frozen=True)
class _Text:
    """What the plan knows of an entry's mixture."""

    tokens: float
    """Those of one epoch."""
    has_media: bool
    has_validation: bool

    @classmethod
    def of(cls, plan: Plan, entry: Training, tokenizer: str) -> "_Text":
        sources, mixture = plan.params.sources, entry.mixture
        tokens = epoch_tokens(mixture, _estimates(plan, tokenizer, mixture))
        return cls(
            tokens=tokens if math.isfinite(tokens) else _UNKNOWN_TEXT,
            has_media=any(media_specs.is_media(plan, name) for name in mixture),
            has_validation=any(sources[name].validation for name in mixture),
        )


def _estimates(plan: Plan, tokenizer: str, mixture: dict[str, float]) -> dict[str, float]:
    return {source: data_specs.estimated_tokens(plan, tokenizer, source) or math.inf for source in mixture}


def estimated_length(plan: Plan, phase: Phase, tokenizer: str) -> int:
    """Return about how many tokens a phase's `epochs` come to, in whole steps."""
    assert phase.epochs
    sizes = {name: data_specs.estimated_tokens(plan, tokenizer, name) or _UNKNOWN_TEXT for name in phase.mixture}
    tokens = tokens_in_epochs(phase.epochs, phase.mixture, sizes)
    return snap(tokens, phase.batch_tokens) * phase.batch_tokens


def auto_run(plan: Plan, run: Run, tokenizer: str) -> tuple[Run, auto.AutoRecipe]:
    """Return a run with every setting chosen, and what its stage needs to regularise it."""
    text = _Text.of(plan, run, tokenizer)
    shape = _shape(run, text)
    is_sized = bool({"layers", "width"} & run.model.model_fields_set)
    tokens = auto.run_tokens(text.tokens, non_embedding_parameters(shape) if is_sized else 0)
    chosen = _pace(run, text, tokens, shape.context) | auto.shortcuts(tokens)
    chosen["model.rope_base"] = _SHORT_ROPE_BASE if shape.context <= Shape().context else shape.rope_base
    chosen["average_weights"] = auto.averaging(tokens / text.tokens)
    chosen["optimizer.lr"] = scaled.rounded(scaled.learning_rate(tokens, chosen["batch_tokens"]))

    is_ternary = shape.weights == "ternary"
    is_plain = not (is_ternary or shape.codebook or text.has_media)
    if not is_plain or shape.tied_embeddings:
        chosen["counted_start"] = False
    if not is_plain or run.objective or (plan.vocab_sizes[tokenizer] or 0) < _SAMPLED_VOCABULARY:
        chosen["sampled_softmax"] = None
    if is_ternary:
        chosen["average_weights"] = None
    if is_ternary or run.optimizer.name != "muon":
        chosen["optimizer.lr"] = None

    follows: list[str] = []
    if not (is_ternary or text.has_media):
        follows += scaled.DROPOUT_KEYS
        if run.optimizer.name == "muon" and not run.optimizer.rule:
            follows += scaled.DECAY_KEYS
    return _completed(run.model_copy(update={"model": shape}), chosen, tokens, follows)


def _shape(run: Run, text: _Text) -> Shape:
    if run.model.mixer or run.model.mlp:  # A plug-in's layers have been counted at the size that is written.
        return run.model
    longest = Shape().context
    context = longest if text.has_media else _context(run, text, _SHORTEST_CONTEXT, longest)
    return auto.completed_shape(run.model, text.tokens, context, non_embedding_parameters)


def auto_phase(plan: Plan, phase: Phase, parent: ModelInfo) -> tuple[Phase, auto.AutoRecipe]:
    """Return a phase with every setting chosen, so that it teaches its parent the text and does not undo it."""
    text = _Text.of(plan, phase, parent.tokenizer)
    tokens = auto.phase_tokens(text.tokens, is_download=parent.shape is None)
    context = parent.context
    if parent.shape is None:
        context = min(context, _context(phase, text, *auto.DOWNLOADED_CONTEXTS))
    context = phase.context or context
    chosen = _pace(phase, text, tokens, context) | {"context": context}
    optimizer = phase.optimizer.name
    if "name" not in phase.optimizer.model_fields_set:
        optimizer = _optimizer_of(plan, phase.origin) if parent.shape else "adamw"
    lr = None  # The stage then takes `tuning_rate`, since the plan does not know the size of every download.
    if parent.shape and parent.parameters and optimizer == "muon":
        lr = auto.muon_tuning_rate(parent.parameters, tokens, chosen["batch_tokens"])
    chosen |= {"optimizer.name": optimizer, "optimizer.lr": lr, "optimizer.clip": 1.0}
    if _may_chat(plan, phase.origin) and not (parent.modalities or text.has_media):  # The stage finds out if it does.
        length = phase.tokens if "tokens" in phase.model_fields_set else (phase.epochs or 0) * text.tokens
        is_long = isinstance(length, str) or length > _LONG_PHASE
        chosen["replay"] = _LONG_REPLAY_SHARE if is_long else REPLAY_SHARE

    # Weight decay would pull the weights towards zero, and so away from what the parent knows.
    is_plain = parent.shape and not (parent.is_ternary or parent.modalities or text.has_media)
    takes_dropout = is_plain and phase.method == "full"
    return _completed(phase, chosen, tokens, list(scaled.DROPOUT_KEYS) if takes_dropout else [])


def _may_chat(plan: Plan, model: str) -> bool:
    """Whether a model is a download or a fine-tune, or comes from one."""
    entry = plan.params.entry(model)
    return isinstance(entry, Pretrained | FineTune) or (not isinstance(entry, Run) and _may_chat(plan, entry.origin))


def _optimizer_of(plan: Plan, model: str) -> Literal["muon", "adamw"]:
    """Return the optimiser that one of lehr's own models was pretrained by. Its weights have that one's scale."""
    entry, training = plan.params.entry(model), plan.models[model].training
    if isinstance(entry, FineTune) or (training and training.lora):
        assert not isinstance(entry, Run)
        return _optimizer_of(plan, entry.origin)
    return training.optimizer.name if training else "muon"


def _context(entry: Training, text: _Text, shortest: int, longest: int) -> int:
    context = auto.context_for(text.tokens, shortest, longest)
    if "batch_tokens" in entry.model_fields_set:
        return min(context, entry.batch_tokens)
    return context


def _pace(entry: Training, text: _Text, tokens: int, context: int) -> auto.Values:
    """Return what runs and phases choose alike: the steps, and which of them is kept."""
    batch = entry.batch_tokens if "batch_tokens" in entry.model_fields_set else auto.batch_tokens(tokens, context)
    chosen: auto.Values = {"tokens": snap(tokens, batch) * batch, "batch_tokens": batch, "shift_windows": True}
    if text.has_validation:
        chosen |= auto.scoring(tokens, batch)
        chosen["eval_every"] = auto.with_early_scores(chosen["eval_every"], batch)
        if entry.eval_every or entry.snapshot_every or "eval_every" not in entry.model_fields_set:
            chosen["keep"] = "best"
    return chosen


def _completed(entry: Entry, chosen: auto.Values, tokens: int, follows: list[str]) -> tuple[Entry, auto.AutoRecipe]:
    """Return an entry with the `chosen` value for each dotted key that the user left out, and its recipe."""
    written = entry.model_dump(by_alias=True, exclude_unset=True, exclude={"runtime"})
    if entry.optimizer.lr is None:  # `lr: null` undoes a rate in `defaults`.
        written.get("optimizer", {}).pop("lr", None)

    def is_left_out(key: str) -> bool:
        block, _, name = key.rpartition(".")
        return name not in (written.get(block, {}) if block else written)

    recipe = auto.AutoRecipe(
        name="auto",
        tokens=tokens,
        sets=tuple(sorted(key for key in {*chosen, *_REGULARISERS.values()} - _NOT_IN_SETS if is_left_out(key))),
        follows=tuple(key for key in follows if is_left_out(_REGULARISERS[key])),
    )
    values = merged(auto.nested(chosen), written) | {"runtime": entry.runtime}
    return type(entry).model_validate(values), recipe


def scaled_run(key: str, run: Run, info: ModelInfo, tokens: int) -> tuple[Run, scaled.PlannedRecipe]:
    """Return a run with its batch size settled, and what its stage needs to settle the rest."""
    if run.optimizer.name != "muon" or run.optimizer.rule or info.is_ternary or info.modalities:
        message = "is for Muon, on a model of text alone with float weights. Here, write `recipe: auto`."
        raise problem(f"{key}.recipe", message)
    sets = [name for name in scaled.OPTIMIZER_KEYS if name not in run.optimizer.model_fields_set]
    if run.optimizer.lr is None and "lr" not in sets:  # `lr: null` undoes a rate in `defaults`.
        sets.insert(0, "lr")
    sets += [name for name in scaled.DROPOUT_KEYS if name not in run.model_fields_set]
    if "batch_tokens" not in run.model_fields_set:
        sets.append("batch_tokens")
        run = run.model_copy(update={"batch_tokens": scaled.batch_tokens(tokens, info.context)})
    whole_steps = snap(tokens, run.batch_tokens) * run.batch_tokens
    return run, scaled.PlannedRecipe(name="scaled", tokens=whole_steps, sets=tuple(sets))


def note_recipe(plan: Plan, key: str, config: TrainingConfig, info: ModelInfo) -> None:
    """Tell the user what a recipe comes to. The text's size is only estimated here, and so is what goes by it."""
    if config.recipe is None or info.profile is None:
        return
    estimates = _estimates(plan, info.tokenizer, config.mixture)
    settled = config.settled(info.profile.parameters, estimates, config.curve.steps)
    optimizer = settled.optimizer
    parts = [f"{config.model.layers}×{config.model.width}"] if config.model else []
    parts += [f"a context of {config.context:,}", f"{config.curve.steps:,} steps of {config.batch_tokens:,} tokens"]
    if optimizer.lr:
        parts.append(f"{optimizer.name} at a learning rate of {optimizer.lr:g}")
    elif config.lora:
        parts.append("adamw at a fine-tune's learning rate")
    rates = {"weight decay": optimizer.weight_decay, "dropout": settled.dropout}
    parts.append(" and ".join(f"a {name} of about {rate:g}" if rate else f"no {name}" for name, rate in rates.items()))
    switches = ("lora", "replay", "counted_start", "sampled_softmax", "shift_windows", "average_weights")
    also = [name for name in switches if getattr(config, name)] + (["keep: best"] if config.keep == "best" else [])
    plan.notes.append(f"{key}.recipe: {', '.join(parts)} at the end" + (f". Also {', '.join(also)}" if also else ""))

    has_usual_length = config.curve.steps == snap(config.recipe.tokens, config.batch_tokens)
    leaves_text = 1.1 * config.recipe.tokens < epoch_tokens(config.mixture, estimates) < math.inf
    if config.recipe.name == "auto" and has_usual_length and leaves_text:
        plan.notes.append(f"{key}: by default it reads only a part of its text. `lehr size` fits a longer training.")
