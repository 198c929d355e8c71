"""How much work a training stage is, and how long that takes at this machine's speed."""

import math
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from lehr.commands.examples import tokenizer_folder
from lehr.commands.machine_speed import Operations, passes, speed_of, updates
from lehr.data.io.files import File, is_remote, list_files
from lehr.data.records import Reader
from lehr.data.sft.chat import own_template
from lehr.data.sft.examples import pairs_chat
from lehr.data.sft.messages import Conversation
from lehr.data.sft.ordinary_prompts import ordinary_prompts
from lehr.data.tokens.tokenizer import Tokenizer
from lehr.disk import digest
from lehr.hardware import SCORING_TOKENS, TRAINING_TOKENS
from lehr.params.methods import METHODS, FineTune, OnPolicy, Pace, method_of
from lehr.params.training import TrainingConfig
from lehr.pipeline.memory_limits import placed
from lehr.pipeline.plan import data_specs, synthetic_specs
from lehr.pipeline.plan.draft import Plan
from lehr.pipeline.spec import Spec
from lehr.pipeline.workload import DEVICES, Workload
from lehr.train.checkpoint.timeline import Timeline

_FORWARD_SHARE = 1 / 3  # Of a training pass. The backward pass has two products for each of the forward one's.
_COUNTING_SECONDS = 1.5  # Of `counted_start`.
_DROPOUT_ACTIVATIONS = 1.3
_LONGEST_REPLY = 64  # Of those that a fine-tune writes for the report.
_WRITING_COST = 2  # Of a token that is written in a large batch, against one that is scored.
_COUNTED_RECORDS = 20_000
_SAMPLED_RECORDS = 300
_TOKENS_A_MESSAGE = 5  # Of a usual chat template.
_SYSTEM_TOKENS = 25  # Most published templates add a system message of their own.
_SYNTHETIC_LENGTH = 60
_UNSEEN_LENGTH = 256  # Of an example in a remote file, which a plan does not fetch.

_samples: dict[str, tuple[float, float, float]] = {}  # A sweep, or a search for a length, reads its examples once.


def training_size(plan: Plan, spec: Spec) -> dict[str, float]:
    """Return a training stage's own `steps` and `tokens`, and its `flops` if the model's size is known.

    A fine-tune's are estimates, since its examples are all counted only when it runs.
    """
    if spec.kind in METHODS:
        examples = _Examples.of(plan, spec)
        steps, tokens, length = examples.steps, round(examples.tokens), round(examples.length)
    else:
        config = TrainingConfig.model_validate(spec.settings)
        steps = config.curve.steps - config.branch  # A cooldown's curve includes the steps that its trunk took.
        tokens, length = steps * config.batch_tokens, config.context
    size: dict[str, float] = {"steps": steps, "tokens": tokens}
    if spec.workload:
        size["flops"] = tokens * spec.workload.model.flops_per_token(length)
    return size


def usual_epochs(plan: Plan, name: str) -> float:
    """Return the epochs of a fine-tune, with `auto` resolved by an estimate of its examples."""
    return _Examples.of(plan, plan.specs[f"models/{name}"]).pace.epochs


def stage_seconds(plan: Plan, spec: Spec, share_left: float = 1) -> float | None:
    """Estimate the time from a training stage's start to its end. Returns None if the model's size is not known."""
    work, runtime = spec.workload, spec.runtime
    if work is None or runtime is None:
        return None
    device = DEVICES[placed(runtime, on_cluster=False).accelerator]
    if spec.kind in METHODS:
        total = _fine_tuning(_Examples.of(plan, spec), work, device)
    else:
        total = _pretraining(TrainingConfig.model_validate(spec.settings), work, device)
    if runtime.activation_checkpointing:
        total *= 1 + _FORWARD_SHARE
    speed = speed_of(runtime)
    counting = _COUNTING_SECONDS if spec.settings.get("counted_start") else 0
    return speed.start_up + counting + speed.seconds(total * share_left) / (runtime.processes() * runtime.nodes)


def _pretraining(config: TrainingConfig, work: Workload, device: str) -> Operations:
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
        total += passes(work, batch, length, logits, math.ceil(batch / TRAINING_TOKENS[device])) * (stop - start)
    if config.dropout or (config.recipe and config.average_weights):  # A recipe averages where it expects repeats.
        total = replace(total, activations=total.activations * _DROPOUT_ACTIVATIONS)
    scores = len(Timeline(config.curve, config.marks, None, first).evals)
    scored = scores * len(config.mixture) * config.eval_tokens
    return total + _scoring(work, device, scored, config.context, vocab_size)


def sampled_columns(vocab_size: int, batch_tokens: int, negatives: int) -> float:
    """Estimate the logits of a token under a sampled softmax, for text that follows Zipf's law."""
    frequencies = 1 / (np.arange(vocab_size) + 5)
    distinct_targets = (1 - np.exp(-batch_tokens * frequencies / frequencies.sum())).sum()
    columns = distinct_targets + 0.7 * negatives  # The other draws are targets anyway.
    return float(columns) if columns <= 0.75 * vocab_size else vocab_size


def _scoring(work: Workload, device: str, tokens: float, length: int, logits: float) -> Operations:
    scoring = Workload(task="score", model=work.model)
    return passes(scoring, tokens, length, logits, tokens / SCORING_TOKENS[device]) * _FORWARD_SHARE


def _fine_tuning(examples: "_Examples", work: Workload, device: str) -> Operations:
    method, model = method_of(examples.settings), work.model
    length, logits = round(examples.length), examples.labelled * model.vocab_size
    training = passes(work, examples.tokens, length, logits, examples.steps) + updates(work, examples.steps)
    # The held-out examples are scored, and a few of them answered, before and after training.
    scored = 2 * examples.held_out + method.reference_passes * examples.trained
    scoring = _scoring(work, device, scored * method.sequences * length, length, logits)
    replies = 2 * min(examples.settings.replies, examples.held_out)
    # Writing a token reads every weight, at a fifth of the cost of updating it.
    a_token = Operations(calls=(model.layers + 1) * _FORWARD_SHARE, updates=model.active_parameters / 5)
    replay = min(examples.pace.replayed * examples.pace.epochs, len(ordinary_prompts())) * length
    sampled = examples.tokens * examples.labelled if examples.settings.samples_a_prompt else 0
    scoring += _scoring(work, device, _WRITING_COST * (replay + sampled), length, model.vocab_size)
    return training + scoring + a_token * replies * min(_LONGEST_REPLY, 2 * length * examples.labelled)


@dataclass(frozen=True)
class _Examples:
    """An estimate of a fine-tune's examples."""

    settings: FineTune
    pace: Pace
    trained: float
    held_out: float
    length: float
    """The mean of their sequences, in tokens. A preference pair has two."""
    labelled: float
    """The share of the tokens that carry loss."""

    @classmethod
    def of(cls, plan: Plan, spec: Spec) -> "_Examples":
        settings = METHODS[spec.kind].settings.model_validate(spec.settings)
        number, length, labelled = _sample(plan, spec, settings)
        held_out = number * settings.validation if isinstance(settings.validation, float) else 0
        if isinstance(settings, OnPolicy):  # No file tells how long the replies will be.
            reply = min(settings.max_tokens, plan.models[spec.name].max_context) / 2
            length, labelled = length + reply, reply / (length + reply)
        pace = settings.pace(number - held_out, length * labelled)
        folder = tokenizer_folder(plan.lock.project, settings.origin, plan.models[spec.name].tokenizer)
        chats = own_template(Tokenizer(folder)) if folder else plan.models[spec.name].shape is None
        if spec.settings.get("replay") == "auto" and not chats:
            pace = pace._replace(replayed=0)
        return cls(settings, pace, number - held_out, held_out, length, labelled)

    @property
    def steps(self) -> int:
        return self.settings.last_step(math.ceil(self._in_all_epochs / self.pace.batch))

    @property
    def _in_all_epochs(self) -> float:
        return (self.trained + self.pace.replayed) * self.pace.epochs

    @property
    def tokens(self) -> float:
        seen = min(self._in_all_epochs, self.steps * self.pace.batch)
        return seen * method_of(self.settings).sequences * max(1, self.settings.samples_a_prompt) * self.length


def _sample(plan: Plan, spec: Spec, settings: FineTune) -> tuple[float, float, float]:
    """Estimate the number of examples, their length and their labelled share, from a fine-tune's first records."""
    method, info, project = method_of(settings), plan.models[spec.name], plan.lock.project
    key = f"{spec.kind}.{spec.name}.{settings.pairs_key}"
    longest, most_records = settings.max_length or info.max_context, settings.limit or math.inf
    bytes_a_token = data_specs.bytes_a_token(plan, info.tokenizer)
    path = synthetic_specs.readable(plan, settings.pairs)
    if path is None:
        return min(synthetic_specs.expected_pairs(plan, settings.pairs), most_records), _SYNTHETIC_LENGTH, 0.25
    if is_remote(path) or key in plan.lock.absent:
        length = min(_UNSEEN_LENGTH, longest)
        records = data_specs.uncompressed_bytes(spec.files[key]) / bytes_a_token / (method.sequences * length)
        return min(records, most_records), length, 0.5

    folder = tokenizer_folder(project, settings.origin, info.tokenizer)
    encoding = [str(folder), info.tokenizer, settings.chat_template, bytes_a_token, longest]
    name = digest([spec.kind, spec.files.get(key, path), settings.reading_key(), encoding])
    if name in _samples:
        return _samples[name]
    files = list_files(path, project.home)
    # A bad row is for the stage to report.
    first = settings.model_copy(update={"bad_rows": "skip", "limit": min(_SAMPLED_RECORDS, most_records)})
    if folder is None:  # The tokenizer is not built yet.
        reader = method.encoder_class().Reader(first)
        contents, is_download = list(reader.contents(files)), info.shape is None
        as_chat = pairs_chat(settings, contents, model_chats=is_download)
        sides = [side for sample, _ in contents for side in sample.sides]
        guesses = [_guessed_size(side, bytes_a_token, is_download, as_chat) for side in sides]
        sizes = [size for size in guesses if size[0] <= longest]
    else:
        encoder = method.encoder_class()(first, Tokenizer(folder), longest)
        reader = encoder.reader
        sizes = [(len(side.ids), int(side.loss.sum())) for item in encoder.examples(files) for side in item.sides]
    if not sizes:
        return 0, 1, 1
    tokens, labelled_tokens = map(sum, zip(*sizes, strict=True))
    records = min(_count_records(Reader(first.reading(), wanted=reader.wanted), files), most_records)
    examples_a_record = len(sizes) / method.sequences / reader.read
    _samples[name] = records * examples_a_record, tokens / len(sizes), labelled_tokens / tokens
    return _samples[name]


def _count_records(reader: Reader, files: list[File]) -> float:
    """Count the records. Past the first thousands, the rest are taken to be of the same size."""
    count = 0
    for count, record in enumerate(reader.all(files), 1):
        if count == _COUNTED_RECORDS:
            place = [file.stored_name for file in files].index(record.file)
            bytes_read = sum(file.size for file in files[:place]) + files[place].size * reader.share()
            return count * sum(file.size for file in files) / max(bytes_read, 1)
    return count


def _guessed_size(side: Conversation, bytes_a_token: float, is_download: bool, as_chat: bool) -> tuple[float, float]:
    """Guess the tokens of a sequence, and those of its last part, which carries the loss."""
    parts = [len(text.encode()) / bytes_a_token for text in side.texts()]
    is_chat = side.form == "chat" or (side.form == "pair" and as_chat and parts[0] > 0)
    markup = _SYSTEM_TOKENS * is_download + _TOKENS_A_MESSAGE * len(parts) if is_chat else 1
    return sum(parts) + markup, parts[-1] + 1
