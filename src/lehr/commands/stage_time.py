"""The time of a training stage: the operations of its workload, at this machine's speed."""

import math
from dataclasses import replace
from itertools import islice, pairwise
from typing import NamedTuple

import numpy as np

from lehr.commands.examples import tokenizer_folder
from lehr.commands.machine_speed import Machine, Operations, passes, updates
from lehr.data.io.files import File, is_remote, list_files
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.hardware import SCORING_TOKENS, TRAINING_TOKENS
from lehr.params.methods import METHODS, FineTune, method_of
from lehr.params.training import TrainingConfig
from lehr.pipeline.plan import data_specs
from lehr.pipeline.plan.draft import Plan
from lehr.pipeline.spec import Spec
from lehr.pipeline.workload import Workload
from lehr.train.checkpoint.timeline import Timeline

_FORWARD_SHARE = 1 / 3  # Of a training pass. The backward pass has two products for each of the forward one's.
_COUNTING_SECONDS = 1.5  # Of `counted_start`.
_DROPOUT_ACTIVATIONS = 1.3
_LONGEST_REPLY = 64  # Of those that a fine-tune writes for the report.
_COUNTED_RECORDS = 20_000
_SAMPLED_RECORDS = 300
_TOKENS_A_MESSAGE = 5  # Of a usual chat template.
_SYSTEM_TOKENS = 25  # Most published templates add a system message of their own.
_UNSEEN_LENGTH = 256  # Of an example in a remote file, which a plan does not fetch.


def stage_seconds(plan: Plan, spec: Spec, machine: Machine, share_left: float = 1) -> float | None:
    """Estimate the time from a training stage's start to its end. Returns None if the model's size is not known."""
    work, runtime = spec.workload, spec.runtime
    if work is None or runtime is None:
        return None
    if spec.kind in METHODS:
        total = _fine_tuning(plan, spec, work)
    else:
        total = _pretraining(TrainingConfig.model_validate(spec.settings), work)
    if runtime.activation_checkpointing:
        total *= 1 + _FORWARD_SHARE
    speed = machine.speed(runtime)
    counting = _COUNTING_SECONDS if spec.settings.get("counted_start") else 0
    return speed.start_up + counting + speed.seconds(total * share_left) / (runtime.processes() * runtime.nodes)


def _pretraining(config: TrainingConfig, work: Workload) -> Operations:
    vocab_size, batch = work.model.vocab_size, config.batch_tokens
    first, last = config.branch, config.curve.steps
    short_length, short_until = config.short_context or (config.context, 0)
    sampled_until, columns = 0, float(vocab_size)
    if config.sampled_softmax:
        decay_steps = last - config.curve.stable
        sampled_until = round(last - config.sampled_softmax.full_for * decay_steps)
        columns = sampled_columns(vocab_size, batch, config.sampled_softmax.negatives)

    total = updates(work, last - first, config.optimizer.orthogonal_steps)
    edges = sorted({first, last, *(edge for edge in (short_until, sampled_until) if first < edge < last)})
    for start, stop in pairwise(edges):
        length = short_length if start < short_until else config.context
        logits = columns if start < sampled_until else vocab_size
        total += passes(work, batch, length, logits, math.ceil(batch / TRAINING_TOKENS["cpu"])) * (stop - start)
    if config.dropout or (config.recipe and config.average_weights):  # A recipe averages where it expects repeats.
        total = replace(total, activations=total.activations * _DROPOUT_ACTIVATIONS)
    scores = len(Timeline(config.curve, config.marks, None, first).evals)
    return total + _scoring(work, scores * len(config.mixture) * config.eval_tokens, config.context, vocab_size)


def sampled_columns(vocab_size: int, batch_tokens: int, negatives: int) -> float:
    """Estimate the logits of a token under a sampled softmax, for text that follows Zipf's law."""
    frequencies = 1 / (np.arange(vocab_size) + 5)
    distinct_targets = (1 - np.exp(-batch_tokens * frequencies / frequencies.sum())).sum()
    columns = distinct_targets + 0.7 * negatives  # The other draws are targets anyway.
    return float(columns) if columns <= 0.75 * vocab_size else vocab_size


def _scoring(work: Workload, tokens: float, length: int, logits: float) -> Operations:
    scoring = Workload(task="score", model=work.model)
    return passes(scoring, tokens, length, logits, tokens / SCORING_TOKENS["cpu"]) * _FORWARD_SHARE


def _fine_tuning(plan: Plan, spec: Spec, work: Workload) -> Operations:
    method, model = METHODS[spec.kind], work.model
    settings = method.settings.model_validate(spec.settings)
    examples = estimate_examples(plan, spec.name, settings)
    held_out = examples.number * settings.validation if isinstance(settings.validation, float) else 0
    trained = examples.number - held_out
    planned_steps = math.ceil(trained * settings.epochs / settings.batch_examples)
    steps = settings.last_step(planned_steps)
    seen = trained * settings.epochs * steps / max(1, planned_steps)

    tokens_each = method.sequences * examples.length
    length, logits = round(examples.length), examples.labelled * model.vocab_size
    training = passes(work, seen * tokens_each, length, logits, steps) + updates(work, steps)
    # The held-out examples are scored, and a few of them answered, before and after training.
    scored = 2 * held_out + method.reference_passes * trained
    written = 2 * min(settings.replies, held_out) * min(_LONGEST_REPLY, 2 * examples.length * examples.labelled)
    # Writing a token reads every weight, at a fifth of the cost of updating it.
    a_token = Operations(calls=(model.layers + 1) * _FORWARD_SHARE, updates=model.active_parameters / 5)
    return training + _scoring(work, scored * tokens_each, length, logits) + a_token * written


class Examples(NamedTuple):
    """An estimate of a fine-tune's examples, those that are held out included."""

    number: float
    length: float
    """The mean of their sequences, in tokens. A preference pair has two."""
    labelled: float
    """The share of the tokens that carry loss."""


def estimate_examples(plan: Plan, name: str, settings: FineTune) -> Examples:
    """Count a fine-tune's first records, and tokenise some if its tokenizer has been built."""
    spec, info = plan.specs[f"models/{name}"], plan.models[name]
    if is_remote(settings.pairs) or f"{spec.kind}.{name}.{settings.pairs_key}" in plan.lock.absent:
        return Examples(spec.estimate.get("tokens", 0) / settings.epochs / _UNSEEN_LENGTH, _UNSEEN_LENGTH, 0.5)
    files = list_files(settings.pairs, plan.lock.project.root)
    lenient = settings.model_copy(update={"bad_rows": "skip"})  # A bad row is for the stage to report.
    method, limit = method_of(settings), settings.max_length or info.max_context

    folder = tokenizer_folder(plan.lock.project, settings.origin, info.tokenizer)
    if folder is None:
        system_tokens = _SYSTEM_TOKENS if info.shape is None else 0
        sizes = _guessed_sizes(lenient, files, data_specs.bytes_a_token(plan, info.tokenizer), system_tokens)
        fitting = [(length, labelled) for length, labelled in sizes if length <= limit]
        sampled = len(sizes)
    else:
        first_records = lenient.model_copy(update={"limit": _SAMPLED_RECORDS})
        encoder = method.encoder_class()(first_records, Tokenizer(folder), limit)
        fitting = [(len(side.ids), int(side.loss.sum())) for item in encoder.examples(files) for side in item.sides]
        sampled = len(fitting) + method.sequences * encoder.reader.dropped["overlong"]
    if not fitting:
        return Examples(0, 1, 1)
    tokens, labelled_tokens = map(sum, zip(*fitting, strict=True))
    records = min(_count_records(lenient, files), settings.limit or math.inf)
    return Examples(records * len(fitting) / sampled, tokens / len(fitting), labelled_tokens / tokens)


def _count_records(settings: FineTune, files: list[File]) -> float:
    """Count the usable records. Past the first thousands, the rest are taken to be of the same size."""
    count = bytes_read = 0.0
    for file in files:
        reader = method_of(settings).encoder_class().Reader(settings)
        for _ in reader.contents([file]):
            count += 1
            if count == _COUNTED_RECORDS:
                bytes_read += file.size * reader.share()
                return count * sum(each.size for each in files) / max(bytes_read, 1)
        bytes_read += file.size
    return count


def _guessed_sizes(
    settings: FineTune, files: list[File], bytes_a_token: float, system_tokens: int
) -> list[tuple[float, float]]:
    """Return the tokens of each of the first sequences, and those of its last part, which carries the loss."""
    sizes = []
    reader = method_of(settings).encoder_class().Reader(settings)
    for record, _ in islice(reader.contents(files), _SAMPLED_RECORDS):
        for side in record.sides:
            parts = [len(text.encode()) / bytes_a_token for text in side.texts()]
            markup = 1 if side.raw else system_tokens + _TOKENS_A_MESSAGE * len(parts)
            sizes.append((sum(parts) + markup, parts[-1] + 1))
    return sizes
