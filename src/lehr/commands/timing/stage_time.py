"""The time of a training stage: its work, at this machine's speed."""

import math
from dataclasses import replace
from itertools import pairwise

from lehr.commands.timing import work
from lehr.commands.timing.machine_speed import Machine
from lehr.commands.timing.tuning_size import estimate_examples
from lehr.params.base import length_of
from lehr.params.optimizer import OptimizerSettings
from lehr.params.training import TrainingConfig
from lehr.params.tuning import FINE_TUNES
from lehr.pipeline.memory.estimate import Workload
from lehr.pipeline.plan.draft import Plan
from lehr.pipeline.spec import Spec
from lehr.train.checkpoint.timeline import Timeline

_COUNTING_SECONDS = 1.5
_LONGEST_REPLY = 64  # Of those that a fine-tune writes for the report.
_DROPOUT_ACTIVATIONS = 1.3
_LORA_PRODUCTS = 2 / 3  # Frozen weights get no gradient.
# A transformers model has more passes over its activations than lehr's own, and so has an adapter.
_TRANSFORMERS_ACTIVATIONS = 2.0
_LORA_ACTIVATIONS = 1.5


def stage_seconds(plan: Plan, spec: Spec, machine: Machine, share_left: float = 1) -> float | None:
    """Estimate the time from a training stage's start to its end. Returns None if the model's size is not known."""
    workload, runtime = spec.workload, spec.runtime
    if workload is None or runtime is None:
        return None
    if spec.kind in FINE_TUNES:
        total = _fine_tuning(plan, spec, workload)
    else:
        total = _pretraining(TrainingConfig.model_validate(spec.settings), workload)
    if workload.transformers:
        total = replace(total, activations=total.activations * _TRANSFORMERS_ACTIVATIONS)
    if runtime.activation_checkpointing:
        total *= 4 / 3
    speed = machine.speed(runtime)
    counting = _COUNTING_SECONDS if spec.settings.get("counted_start") else 0
    return speed.start_up + counting + speed.seconds(total * share_left) / (runtime.processes() * runtime.nodes)


def _pretraining(config: TrainingConfig, workload: Workload) -> work.Work:
    shape, vocab_size, batch = workload.shape, workload.vocab_size, config.batch_tokens
    first, last = config.branch, config.curve.steps
    short_length, short_until = config.short_context or (config.context, 0)
    sampled_until, columns = 0, float(vocab_size)
    if config.sampled_softmax:
        decay_steps = last - config.curve.stable
        sampled_until = round(last - config.sampled_softmax.full_for * decay_steps)
        columns = work.sampled_columns(vocab_size, batch, config.sampled_softmax.negatives)

    total = work.updates(shape, workload.parameters, config.optimizer, last - first)
    edges = sorted({first, last, *(edge for edge in (short_until, sampled_until) if first < edge < last)})
    for start, stop in pairwise(edges):
        length = short_length if start < short_until else config.context
        logits = columns if start < sampled_until else vocab_size
        total += work.passes(shape, (stop - start) * batch, length, logits, (stop - start) * math.ceil(batch / 4096))
    if config.dropout or (config.recipe and config.average_weights):  # A recipe averages where it expects repeats.
        total = replace(total, activations=total.activations * _DROPOUT_ACTIVATIONS)
    scores = len(Timeline(config.curve, config.marks, None, first).evals)
    return total + work.scoring(shape, scores * len(config.mixture) * config.eval_tokens, config.context, vocab_size)


def _fine_tuning(plan: Plan, spec: Spec, workload: Workload) -> work.Work:
    settings = FINE_TUNES[spec.kind].model_validate(spec.settings)
    examples = estimate_examples(plan, spec.name, settings)
    held_out = examples.number * settings.validation if isinstance(settings.validation, float) else 0
    steps = math.ceil((examples.number - held_out) * settings.epochs / settings.batch_examples)
    seen = (examples.number - held_out) * settings.epochs
    if settings.stop_after and steps:
        share = min(1, length_of(settings.stop_after, steps) / steps)
        steps, seen = math.ceil(steps * share), seen * share
    shape = workload.shape
    length = round(examples.length)
    sequences = 2 if spec.kind == "dpo" else 1  # In an example.

    def passes(count: float, calls: float) -> work.Work:
        tokens = count * sequences * examples.length
        return work.passes(shape, tokens, length, workload.vocab_size, calls, examples.labelled)

    training = passes(seen, steps)
    trained_parameters = workload.parameters
    if settings.method == "lora":
        activations = training.activations * _LORA_ACTIVATIONS
        calls = 2 * training.calls
        training = replace(training, products=training.products * _LORA_PRODUCTS, activations=activations, calls=calls)
        trained_parameters = 0
    scored = 2 * held_out  # Before and after training.
    if spec.kind == "dpo":  # Its reference.
        scored += examples.number - held_out
    reply_tokens = min(_LONGEST_REPLY, 2 * examples.length * examples.labelled)
    replies = work.generating(shape, workload.parameters, 2 * min(settings.replies, held_out) * reply_tokens)
    updates = work.updates(shape, trained_parameters, OptimizerSettings(name="adamw"), steps)
    return training + passes(scored, 2) * (1 / 3) + replies + updates
