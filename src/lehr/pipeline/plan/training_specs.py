"""The stages that train on a mixture: runs, cooldowns and phases."""

import math
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from lehr.errors import about, missing_extra
from lehr.model.profiles import profile_of
from lehr.params.auto_recipe import DOWNLOADED_CONTEXTS, AutoRecipe
from lehr.params.methods import FineTune
from lehr.params.modalities import MODALITIES
from lehr.params.optimizer import Decay, OptimizerSettings, snap
from lehr.params.plugin_use import Use
from lehr.params.root import ModelEntry
from lehr.params.runtime import Runtime
from lehr.params.scaled_recipe import PlannedRecipe
from lehr.params.training import (
    Cooldown,
    Epochs,
    Moments,
    Phase,
    Run,
    StepMarks,
    Table,
    Training,
    TrainingConfig,
    Tuning,
    repeat_warnings,
)
from lehr.pipeline.plan import data_specs, media_specs, recipe_specs, workloads
from lehr.pipeline.plan.draft import ModelInfo, Plan, problem, require
from lehr.pipeline.plan.recipe_specs import Entry
from lehr.pipeline.spec import Need, Spec


def add_run(plan: Plan, name: str, run: Run) -> ModelInfo:
    """Add the stages of a run, which trains a model from scratch."""
    key, tokenizers = f"runs.{name}", plan.params.tokenizers
    if not tokenizers:
        example = f"`tokenizers: {{bpe: {{train_on: [{', '.join(run.mixture or plan.params.sources) or 'SOURCE'}]}}}}`"
        raise problem("tokenizers", f"is empty, and {key} needs one. Add {example}.")
    if run.tokenizer is None and len(tokenizers) != 1:
        raise problem(f"{key}.tokenizer", f"is required. Name an entry of `tokenizers`: {', '.join(tokenizers)}")
    tokenizer = run.tokenizer or next(iter(tokenizers))
    require(_key_as_written(plan, key, "tokenizer", run), tokenizer, "tokenizer", tokenizers)
    run = _with_mixture(plan, key, run)
    recipe: AutoRecipe | PlannedRecipe | None = None
    if run.recipe == "auto":
        run, recipe = recipe_specs.auto_run(plan, run, tokenizer)
    shape = run.model
    info = ModelInfo(tokenizer, shape.context, shape)
    vocab_size = plan.vocab_sizes[tokenizer]
    if vocab_size:
        profile = profile_of(shape, vocab_size)
        info = replace(info, profile=profile, parameters=profile.parameters)
    info = media_specs.with_modalities(plan, key, run, info)
    if run.counted_start and (shape.tied_embeddings or info.is_ternary or shape.codebook or info.modalities):
        message = "is for a model of text alone, with float weights, a head of its own and no codebook."
        raise problem(_key_as_written(plan, key, "counted_start", run), message)
    if run.recipe == "scaled":
        run, recipe = recipe_specs.scaled_run(key, run, info, _tokens_asked(plan, f"{key}.tokens", run, info))
    config = _training_config(plan, key, run, info, model=shape, counted_start=run.counted_start, recipe=recipe)
    gate = data_specs.add_mixture(plan, name, tokenizer, list(config.mixture))
    return _add_training(plan, name, "pretrain", run, replace(info, training=config), {"gate": gate})


def add_phase(plan: Plan, name: str, phase: Phase) -> ModelInfo:
    """Add the stages of a phase, which continues the training of any model with another mixture and schedule."""
    key, parent = f"phases.{name}", plan.models[phase.origin]
    _check_phase(key, phase, parent)
    parent = as_tuned(key, phase, parent)
    phase = _with_mixture(plan, key, phase)
    phase = _with_optimizer(key, phase)
    lora = phase.lora
    if lora:  # Its `dropout` is that of the adapters, and the frozen model has none.
        phase = phase.model_copy(update={"dropout": 0.0})
    recipe = None
    if phase.recipe == "auto":
        phase, recipe = recipe_specs.auto_phase(plan, phase, parent)
    usual_context = parent.context if parent.shape else min(parent.context, max(DOWNLOADED_CONTEXTS))
    info = replace(parent, context=phase.context or usual_context, parent_context=parent.max_context)
    info = media_specs.with_modalities(plan, key, phase, info)
    if phase.replay and info.modalities:
        raise problem(f"{key}.replay", "is for models of text alone. Put general text into the mixture.")
    if lora and info.modalities:
        raise problem(f"{key}.method", "`lora` is for models of text alone. To train a part, use `freeze`.")
    length = None
    if phase.epochs:
        length = Epochs(epochs=phase.epochs, schedule=phase.schedule)
        phase = phase.model_copy(update={"tokens": recipe_specs.estimated_length(plan, phase, parent.tokenizer)})
    moments = phase.moments if _is_adamw(phase.optimizer) else "fp32"  # `auto` changes no optimiser.
    own = {"freeze": tuple(phase.freeze), "lora": lora, "moments": moments, "replay": phase.replay, "length": length}
    config = _training_config(plan, key, phase, info, recipe=recipe, quantize=phase.quantize, **own)
    gate = data_specs.add_mixture(plan, name, parent.tokenizer, list(config.mixture))
    # `base` has the weights to start from. A cooldown of this phase keeps it, and has a checkpoint as its `model`.
    parent_need = Need(f"models/{phase.origin}")
    needs = {"gate": gate, "model": parent_need, "base": parent_need}
    return _add_training(plan, name, "phase", phase, replace(info, training=config), needs)


def _with_mixture(plan: Plan, key: str, entry: Entry) -> Entry:
    """Check the mixture of a run or a phase, and return the entry with it. A project's only source needs no naming."""
    sources = plan.params.sources
    if not sources:
        raise problem("sources", f"is empty, and {key} needs text. Add `sources: {{text: {{path: data/text}}}}`.")
    if not entry.mixture and len(sources) != 1 and not entry.temperature:
        raise problem(f"{key}.mixture", f"is required. Give weights to some of the sources: {', '.join(sources)}")
    for source in entry.mixture:
        require(f"{_key_as_written(plan, key, 'mixture', entry)}.{source}", source, "source", sources)
    texts = [name for name in sources if not media_specs.is_media(plan, name)]
    mixture = entry.mixture or dict.fromkeys(texts or sources, 1.0)
    if entry.temperature:
        mixture = _tempered(plan, _key_as_written(plan, key, "temperature", entry), mixture, entry.temperature)
    return entry.model_copy(update={"mixture": mixture})


def _tempered(plan: Plan, key: str, mixture: dict[str, float], temperature: float) -> dict[str, float]:
    """Return the shares that a temperature gives. Sizes are those of the files, so no tokenizer changes them."""
    sizes = {}
    for name in mixture:
        if media_specs.is_media(plan, name):
            raise problem(key, f"is for sources of text, and {name} has none. Give weights alone.")
        estimate = plan.specs[f"sources/{name}"].estimate
        sizes[name] = estimate.get("text_bytes") or estimate.get("bytes") or 1  # A remote one may not be pinned yet.
    largest = max(sizes.values())
    weights = {name: weight * (sizes[name] / largest) ** (1 / temperature) for name, weight in mixture.items()}
    if min(weights.values()) < 1e-9 * max(weights.values()):
        raise problem(key, f"{temperature:g} leaves {min(weights, key=weights.__getitem__)} no share. Try 1 to 5.")
    # Three digits can be written out by hand, and do not hang on a machine's last bit of `**`.
    shares = {name: float(f"{weight / sum(weights.values()):.3g}") for name, weight in weights.items()}
    plan.notes.append(f"{key}: the mixture is {', '.join(f'{name} {share:.1%}' for name, share in shares.items())}")
    return shares


def _check_phase(key: str, phase: Phase, parent: ModelInfo) -> None:
    """Refuse the settings that a phase cannot take, as the user wrote them."""
    if phase.recipe == "scaled":
        raise problem(f"{key}.recipe", "`scaled` is for new models. Write `auto`, or `null`.")
    if phase.epochs and "tokens" in phase.model_fields_set:
        raise problem(f"{key}.epochs", "cannot go with `tokens`. Give one or the other.")
    if phase.epochs and phase.short_context:
        raise problem(f"{key}.short_context", "needs the length in `tokens`, and not in `epochs`.")
    if parent.shape:
        _check_frozen_parts(f"{key}.freeze", phase.freeze, parent.shape.layers)


def as_tuned(key: str, entry: Tuning, parent: ModelInfo) -> ModelInfo:
    """Return the parent of a phase or a fine-tune as that holds it. Refuse the adapters or bits that it cannot take."""
    if parent.is_ternary and entry.lora and entry.lora.embeddings:
        raise problem(f"{key}.adapt_embeddings", f"{entry.origin} has ternary embeddings. Use `method: full`.")
    if parent.four_bit and not entry.lora:
        raise problem(f"{key}.method", f"{entry.origin} is in 4 bits, which cannot train. Set `method: lora`.")
    if not entry.quantize or parent.four_bit:
        return parent
    if parent.shape:
        message = f"is for transformers' models. Export {entry.origin} as hf, and name that folder under `pretrained`."
        raise problem(f"{key}.quantize", message)
    if parent.profile and not parent.profile.takes_four_bits:
        message = f"most of {entry.origin}'s weights are in its experts, which bitsandbytes does not hold in 4 bits."
        raise problem(f"{key}.quantize", message)
    require_four_bit_extra(f"{key}.quantize")
    return replace(parent, four_bit=True)


def require_four_bit_extra(key: str) -> None:
    """Say before any download or training that a model in 4 bits would not load."""
    if not (find_spec("bitsandbytes") and find_spec("accelerate")):
        raise problem(key, str(missing_extra("4bit", "A model in 4 bits")))


def _with_optimizer(key: str, phase: Phase) -> Phase:
    """Return a phase with what its other settings imply in its `optimizer` block, as if the user had written that."""
    optimizer = phase.optimizer
    if phase.lr != "auto":
        if optimizer.lr:
            raise problem(f"{key}.lr", "cannot go with `optimizer.lr`. Give one or the other.")
        optimizer = optimizer.model_copy(update={"lr": phase.lr})
    if phase.method == "lora" or phase.moments == "8bit":
        if "name" not in optimizer.model_fields_set:
            optimizer = optimizer.model_copy(update={"name": "adamw"})
        if not _is_adamw(optimizer):
            message = "`method: lora` and `moments: 8bit` are for AdamW alone. Write `{name: adamw, rule: null}`."
            raise problem(f"{key}.optimizer", message)
    return phase.model_copy(update={"optimizer": optimizer})


def _is_adamw(optimizer: OptimizerSettings) -> bool:
    return optimizer.name == "adamw" and optimizer.rule is None


def _check_frozen_parts(key: str, frozen: list[str], layers: int) -> None:
    """Check how each name in `freeze` starts. Only the built model knows its inner names, so the stage checks those."""
    known = ["embed", "norm", "head", "bottleneck", *MODALITIES, "blocks"]
    known += [f"blocks.{layer}" for layer in range(layers)]
    for part in frozen:
        depth = 2 if part.startswith("blocks.") else 1
        start = ".".join(part.split(".")[:depth])
        require(key, start, "part", known)


def add_cooldown(plan: Plan, name: str, cooldown: Cooldown) -> ModelInfo:
    """Add the stage of a cooldown, which decays the learning rate from a checkpoint of a run or a phase, its trunk."""
    key, trunks = f"cooldowns.{name}", plan.params.runs | plan.params.phases
    require(f"{key}.from", cooldown.origin, "run or phase", trunks)
    info = plan.models[cooldown.origin]
    schedule = trunks[cooldown.origin].schedule
    trunk = info.training
    assert trunk is not None
    if trunk.length:
        cure = f"Give it `tokens` in place of `epochs`: those come to about {trunk.total_tokens}."
        raise problem(f"{key}.from", f"the plan must know the steps of phases.{cooldown.origin}. {cure}")
    batch = trunk.batch_tokens
    saved_steps = sorted({*trunk.marks.branches, trunk.curve.steps})
    step = cooldown.branch_step(trunk.curve, batch)
    if step not in saved_steps:
        nearest_step = min(saved_steps, key=lambda saved: abs(saved - step))
        raise problem(
            f"{key}.at",
            f"{cooldown.origin} saves no checkpoint at {step * batch:,} tokens. The nearest that it saves is "
            f"{nearest_step * batch}. Use that, or add {cooldown.at} to its branch_points.",
        )
    decay = Decay(
        start=step,
        steps=snap(cooldown.tokens, batch),
        shape=cooldown.shape or schedule.shape,
        floor=schedule.floor if cooldown.floor is None else cooldown.floor,
    )
    _note_rounding(plan, f"{key}.tokens", cooldown.tokens, decay.steps, batch)
    # Nothing here may depend on what the trunk does after `step`, so that a longer trunk leaves its cooldowns alone.
    changes = {
        "curve": trunk.curve.branch(decay),
        "marks": trunk.marks.model_copy(update={"branches": ()}),
        "keep_optimizer": cooldown.keep_optimizer,
        "branch": step,
    }
    config = trunk.model_copy(update=changes)
    trunk_stage = f"models/{cooldown.origin}"
    checkpoint = Need(trunk_stage, f"checkpoints/step-{step:08d}-*")
    needs = plan.specs[trunk_stage].needs | {"model": checkpoint}
    return _add_training(plan, name, "cooldown", cooldown, replace(info, training=config), needs)


def _add_training(
    plan: Plan, name: str, rule: str, entry: ModelEntry, info: ModelInfo, needs: dict[str, Need]
) -> ModelInfo:
    """Add the stage that trains a model as `info.training` says, and return `info`. `rule` is its Snakemake rule."""
    config = info.training
    assert config is not None
    runtime = usable_runtime(plan, name, entry, info, config.moments, config.optimizer.rule)
    if runtime.parallelism == "fsdp" and (config.senses or config.optimizer.rule):
        obstacle = "images, audio or video" if config.senses else "a plug-in's optimiser rule"
        raise problem(f"{name}: runtime.parallelism", f"fsdp does not work with {obstacle}. Use ddp.")
    spec = Spec.new(f"models/{name}", "pretrain", config.full(), needs, rule=rule, runtime=runtime)
    plan.add(replace(spec, workload=workloads.of_training(plan, info, config)))
    return info


def usable_runtime(
    plan: Plan, name: str, entry: ModelEntry, info: ModelInfo, moments: Moments, rule: Use | None = None
) -> Runtime:
    """Return a model's runtime, with DDP in place of an FSDP that it inherits and cannot use."""
    tokens = math.inf if isinstance(entry, FineTune) else info.training_tokens
    runtime = entry.runtime.for_model(info.parameters, tokens)
    if info.four_bit and "activation_checkpointing" not in runtime.model_fields_set:
        # Or the activations of one long example would take more than the 4 bits have saved.
        runtime = runtime.model_copy(update={"activation_checkpointing": True})
    defaults = plan.params.defaults
    parent = defaults if isinstance(entry, Run) else plan.params.entry(entry.origin)
    inherits_fsdp = "fsdp" in (defaults.runtime.parallelism, parent.runtime.parallelism)
    is_unshardable = info.is_ternary or info.four_bit or info.modalities or moments == "8bit" or rule
    if runtime.parallelism == "fsdp" and inherits_fsdp and is_unshardable:
        obstacles = "ternary or 4-bit weights, media, 8-bit moments or a plug-in's optimiser rule"
        plan.warnings.append(f"{name} uses ddp, since fsdp does not work with {obstacles}.")
        return runtime.model_copy(update={"parallelism": "ddp"})
    if runtime.parallelism == "fsdp" and info.four_bit:
        raise problem(f"{name}: runtime.parallelism", "fsdp does not work with 4-bit weights. Use ddp.")
    if runtime.accelerator == "mps" and info.four_bit:
        raise problem(f"{name}: runtime.accelerator", "lehr has 4-bit weights on NVIDIA's GPUs and on CPUs. Use cpu.")
    return runtime


def repeats_in_plan(plan: Plan, counted: Mapping[str, int]) -> list[str]:
    """Return the warnings for every model. `counted` has the tokens of the shards that exist, by their stage."""
    warnings = []
    for name, info in plan.models.items():
        if info.training is None:
            continue
        tokens_by_source = {}
        for source in info.training.mixture:
            guess = data_specs.estimated_tokens(plan, info.tokenizer, source)
            tokens_by_source[source] = counted.get(f"shards/{info.tokenizer}/{source}", guess)
        warnings += repeat_warnings(name, info.training, tokens_by_source)
    return warnings


def _training_config(plan: Plan, key: str, entry: Training, info: ModelInfo, **own: Any) -> TrainingConfig:
    """Check a run or a phase, and turn its counts of tokens into steps. `own` has its recipe, and what only one has."""
    batch, context = entry.batch_tokens, info.context
    if batch % context:
        message = f"{batch} is not a multiple of the context, {context}. Try {snap(batch, context) * context}."
        raise problem(f"{key}.batch_tokens", message)
    _check_techniques(plan, key, entry, info)
    tokens = _tokens_asked(plan, f"{key}.tokens", entry, info)
    steps = snap(tokens, batch)
    _note_rounding(plan, f"{key}.tokens", tokens, steps, batch)
    with about(f"params.yaml: {key}.schedule.decay"):
        curve = entry.schedule.curve(steps, batch)
    is_recorded = f"models/{key.partition('.')[2]}" in plan.lock.defaults  # Then nobody wrote this warm-up.
    if curve.warmup >= steps and not is_recorded:
        plan.warnings.append(f"{key}.schedule.warmup is not shorter than the run, so the rate never reaches its peak.")
    # Most settings go into the config as they are. Those that it has in other terms follow.
    shared = {name: getattr(entry, name) for name in Training.model_fields.keys() & TrainingConfig.model_fields.keys()}
    resolved = {
        "senses": info.modalities,
        "short_context": _short_context(key, entry, info, steps),
        "context": context,
        "sequences": batch // context,
        "curve": curve,
        "marks": _step_marks(plan, key, entry, steps, curve.stable),
        "data_seed": entry.seed if entry.data_seed is None else entry.data_seed,
    }
    config = TrainingConfig(**shared | resolved | own)
    recipe_specs.note_recipe(plan, key, config, info)
    return config


def _check_techniques(plan: Plan, key: str, entry: Training, info: ModelInfo) -> None:
    """Refuse the settings that this model, or the entry's other settings, do not allow."""
    for setting in ("objective", "short_context"):
        if getattr(entry, setting) and info.modalities:
            raise problem(f"{key}.{setting}", "is for models of text alone.")
    for setting in ("sampled_softmax", "dropout", "embedding_dropout"):
        if getattr(entry, setting) and (info.modalities or info.shape is None):
            raise problem(_key_as_written(plan, key, setting, entry), "is for lehr's own models of text alone.")
    if entry.average_weights and info.is_ternary:
        raise problem(_key_as_written(plan, key, "average_weights", entry), "is for float weights.")
    if entry.keep == "best" and not (entry.eval_every or entry.snapshot_every):
        raise problem(f"{key}.keep", "`best` needs scores from during training. Set `eval_every` too.")
    if entry.optimizer.rule and info.is_ternary:
        raise problem(f"{key}.optimizer.rule", "updates float matrices, and a ternary model has none.")
    if entry.optimizer.embedding_decay and entry.optimizer.name != "muon":
        raise problem(f"{key}.optimizer.embedding_decay", "is for Muon. Under AdamW, `weight_decay` reaches them all.")


def _tokens_asked(plan: Plan, key: str, entry: Training, info: ModelInfo) -> int:
    """Return what `tokens` comes to. It is a count, or tokens per parameter, such as `20x`."""
    tokens = entry.tokens
    if isinstance(tokens, str):
        if info.parameters is None and not plan.lock.unresolved:
            raise problem(key, f"{tokens} needs the model's size, which is not known. Give a count.")
        # While something remote is not pinned, the plan is only shown and never run. So any size can stand in.
        parameters = info.parameters or entry.batch_tokens
        tokens = int(float(tokens[:-1]) * parameters)
    if tokens <= 0:
        raise problem(key, "must be above 0.")
    return tokens


def _step_marks(plan: Plan, key: str, entry: Training, steps: int, decay_start: int) -> StepMarks:
    """Return the steps at which training saves a checkpoint or scores the model."""
    batch = entry.batch_tokens
    branch_steps = {decay_start}
    for point in entry.branch_points:
        step = snap(point, batch)
        if step > steps:
            raise problem(f"{key}.branch_points", f"{point:,} is past the run's end, at {steps * batch:,} tokens.")
        _note_rounding(plan, f"{key}.branch_points", point, step, batch)
        branch_steps.add(step)
    branch_steps.discard(0)  # A decay may start at once, when there is nothing to save yet.
    return StepMarks(
        branches=tuple(sorted(branch_steps)),
        checkpoints=_in_steps(f"{key}.checkpoint_every", entry.checkpoint_every, batch),
        snapshots=_in_steps(f"{key}.snapshot_every", entry.snapshot_every, batch),
        evals=_in_steps(f"{key}.eval_every", entry.eval_every, batch),
        keep_snapshots=entry.keep_snapshots,
    )


def _short_context(key: str, entry: Training, info: ModelInfo, steps: int) -> tuple[int, int] | None:
    """Return the shorter sequence length that training starts with, and the step at which that ends."""
    short = entry.short_context
    if short is None:
        return None
    if info.context % short.context:
        raise problem(f"{key}.short_context.context", f"must divide the context, {info.context}.")
    is_share = isinstance(short.until, float)
    end_step = round(short.until * steps if is_share else short.until / entry.batch_tokens)
    if end_step >= steps:
        raise problem(
            f"{key}.short_context.until", "is not before the run's end, so the full context would go unlearnt."
        )
    return short.context, end_step


def _in_steps(key: str, table: Table | None, batch: int) -> tuple[tuple[float, float | None], ...]:
    """Turn an interval in tokens, or a table of them, into rows of (every, until) in steps."""
    if not table:
        return ()
    if isinstance(table, int):
        return ((table / batch, None),)
    ends = [row.until or float("inf") for row in table]
    if ends != sorted(set(ends)):
        raise problem(key, "each row's `until` must be above the one before, and only the last row may lack one.")
    return tuple((row.every / batch, row.until and row.until / batch) for row in table)


def _key_as_written(plan: Plan, key: str, setting: str, entry: Training) -> str:
    """Return the key that an error about a setting should name: under `defaults`, if the entry has it from there."""
    if getattr(entry, setting) == getattr(plan.params.defaults, setting):
        return f"defaults.{setting}"
    return f"{key}.{setting}"


def _note_rounding(plan: Plan, key: str, asked: int, steps: int, batch: int) -> None:
    """Tell the user if a count of tokens was rounded to whole steps."""
    if asked != steps * batch:
        plan.notes.append(f"{key}: {asked:,} became {steps * batch:,} ({steps:,} steps)")
