"""Each stage's `Workload`, and from an evaluation's work its threads and GPUs. A model of unknown size has none."""

import math
from typing import Any

from lehr.params.methods import FineTune, method_of
from lehr.params.model import USUAL_LENGTH
from lehr.params.results import Eval
from lehr.params.runtime import Runtime
from lehr.params.training import TrainingConfig
from lehr.pipeline.plan import data_specs
from lehr.pipeline.plan.draft import ModelInfo, Plan
from lehr.pipeline.workload import Workload

# Scoring of fewer FLOPs takes less time than importing torch, which uses one core. So several such jobs run at once.
_BRIEF_FLOPS = 2e11
_FOLLOW_UP_FLOPS = 1e12  # Some 20 s on one core. A job that was asked only to train can be kept for that long.
# These are rough, and unmeasured. They decide only how many GPUs share the work, which changes no score.
_SECONDS_A_GPU = 60  # With less to do, another GPU costs about as much in starting up as it saves.
_GPU_FLOPS = 2e13
_SECONDS_A_GENERATED_TOKEN = 0.01  # Kernel launches bound this, whatever the model's size.
_RECORD_BYTES = 500  # The size of a usual question.
_CHOICES = 4  # The answers that a usual multiple-choice question offers.
_HARNESS_QUESTIONS = 10_000  # In a task such as HellaSwag.
_MEDIA_TOKENS = 2000 * 20  # The captions that are generated for a source of media.

Pins = dict[str, dict[str, Any]]


def of_training(plan: Plan, info: ModelInfo, settings: TrainingConfig | FineTune) -> Workload | None:
    """Return the workload of a run, a cooldown, a phase or a fine-tune."""
    details: dict[str, Any] = {"moments": settings.moments, "lora_rank": settings.lora and settings.lora.rank}
    if isinstance(settings, TrainingConfig):
        details |= {"optimizer": settings.optimizer.name, "frozen": bool(settings.freeze)}
        return of(info, "train", length=settings.context, sequences=settings.sequences, **details)
    method = method_of(settings)
    others = [plan.models[getattr(settings, role)].profile for role in method.other_models]
    details["other_parameters"] = sum(other.parameters for other in others if other)
    # An example's sequences go through the model together.
    length = method.sequences * (settings.max_length or min(info.max_context, USUAL_LENGTH))
    return of(info, "train", length=length, sequences=settings.batch_examples, examples=True, **details)


def of(info: ModelInfo, task: Any, **details: Any) -> Workload | None:
    """Return the workload of a task on a model. `details` are its other fields."""
    return Workload(task=task, model=info.profile, **details) if info.profile else None


def scoring_runtime(
    plan: Plan, runtime: Runtime, info: ModelInfo, texts: list[str], evals: list[tuple[Eval, Pins]], media: int
) -> Runtime:
    """Return a model's runtime, with no more threads and GPUs than its evaluation can use.

    `texts` names the sources whose validation sets are scored, and `media` is the number of media sources.
    """
    if info.flops_per_token is None:
        return runtime
    flops, generated_tokens = _scoring_work(plan, info, texts, evals, media)
    if runtime.threads == "auto" and flops < _BRIEF_FLOPS and not (evals or media):
        runtime = runtime.model_copy(update={"threads": 1})
    seconds = flops / _GPU_FLOPS + generated_tokens * _SECONDS_A_GENERATED_TOKEN
    useful_gpus = max(1, math.ceil(seconds / _SECONDS_A_GPU))
    # Ranks on a CPU stay as they are: their number decides each one's threads, which decide the last bits of a score.
    # So does a job that needs more than one node, as `hosts` names them all.
    has_spare = useful_gpus <= runtime.processes() and useful_gpus < runtime.processes() * runtime.nodes
    if has_spare and (runtime.gpus() or runtime.uses_cluster_gpus()):
        return runtime.model_copy(update={"devices": useful_gpus, "nodes": 1})
    return runtime


def can_follow_training(
    plan: Plan, info: ModelInfo, texts: list[str], evals: list[tuple[Eval, Pins]], media: int
) -> bool:
    """Whether an evaluation is so little work that the job which trains its model may as well do it."""
    flops, generated_tokens = _scoring_work(plan, info, texts, evals, media)
    return info.profile is not None and generated_tokens == 0 and flops < _FOLLOW_UP_FLOPS


def _scoring_work(
    plan: Plan, info: ModelInfo, texts: list[str], evals: list[tuple[Eval, Pins]], media: int
) -> tuple[float, float]:
    """Estimate the FLOPs of all that an evaluation reads, and how many tokens it generates."""
    scored_tokens = _validation_tokens(plan, info, texts)
    generated_tokens = float(media * _MEDIA_TOKENS)
    bytes_a_token = data_specs.bytes_a_token(plan, info.tokenizer)
    for entry, pins in evals:
        read, generated = _eval_tokens(entry, pins, info.context, bytes_a_token)
        scored_tokens += read
        generated_tokens += generated
    # Scoring has only the forward pass, which takes a third of training's FLOPs.
    return scored_tokens * (info.flops_per_token or 0) / 3, generated_tokens


def _validation_tokens(plan: Plan, info: ModelInfo, sources: list[str]) -> float:
    """Estimate how many tokens of some sources' validation sets are scored."""
    bytes_a_token = data_specs.bytes_a_token(plan, info.tokenizer)
    tokens = 0.0
    for name in sources:
        validation = plan.params.sources[name].validation
        if isinstance(validation, str):  # A path.
            size = plan.specs[f"sources/{name}"].files[f"sources.{name}.validation"]["bytes"]
        elif isinstance(validation, float) and validation:  # A share of the source.
            source_tokens = data_specs.estimated_tokens(plan, info.tokenizer, name) or math.inf
            size = validation * source_tokens * bytes_a_token
        else:  # A size in bytes, or nothing.
            size = validation
        tokens += min(size, plan.params.report.validation_bytes) / bytes_a_token
    return tokens


def _eval_tokens(entry: Eval, pins: Pins, context: int, bytes_a_token: float) -> tuple[float, float]:
    """Estimate how many tokens an entry of `evals` reads, and how many it generates."""
    if entry.task == "lm_eval":  # The plan does not fetch its data.
        questions = len(entry.tasks) * (entry.limit or _HARNESS_QUESTIONS)
        return questions * _RECORD_BYTES * _CHOICES / bytes_a_token * (1 + entry.shots), 0
    size = sum(data_specs.uncompressed_bytes(pin) for pin in pins.values())
    if entry.limit and entry.task != "text":  # A record of text may be a whole book.
        size = min(size, entry.limit * _RECORD_BYTES * len(pins))
    read = size / bytes_a_token * (1 + entry.shots)
    if entry.stride:
        read *= max(1, context / entry.stride)
    if entry.task == "choice":
        read *= _CHOICES
    if entry.task == "generate":
        return read, size / _RECORD_BYTES * entry.max_tokens
    return read, 0
