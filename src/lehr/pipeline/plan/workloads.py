"""Each stage's `Workload`, and from an evaluation's work its threads and GPUs. A model of unknown size has none."""

import math
from dataclasses import replace
from typing import Any

from lehr.params.methods import FineTune, method_of
from lehr.params.model import USUAL_LENGTH
from lehr.params.results import Eval
from lehr.params.training import TrainingConfig
from lehr.pipeline.plan import data_specs
from lehr.pipeline.plan.draft import ModelInfo, Plan
from lehr.pipeline.spec import Spec
from lehr.pipeline.workload import HALF, Workload, held_bytes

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


def of_training(plan: Plan, info: ModelInfo, settings: TrainingConfig | FineTune) -> Workload | None:
    """Return the workload of a run, a cooldown, a phase or a fine-tune."""
    details: dict[str, Any] = {"moments": settings.moments, "lora_rank": settings.lora and settings.lora.rank}
    if isinstance(settings, TrainingConfig):
        is_phase_on_text = not (settings.model or settings.branch or info.modalities)
        details |= {"optimizer": settings.optimizer.name, "frozen": bool(settings.freeze)}
        details["could_take_lora"] = is_phase_on_text and not settings.lora
        return of(info, "train", length=settings.context, sequences=settings.sequences, **details)
    details["could_take_lora"] = not settings.lora
    method = method_of(settings)
    others = {role: plan.models[getattr(settings, role)] for role in method.other_models}
    details["other_bytes"] = sum(
        held_bytes(other.profile, HALF, other.four_bit or bool(settings.quantize_of(role)))
        for role, other in others.items()
        if other.profile
    )
    # An example's sequences go through the model together.
    length = method.sequences * (settings.max_length or min(info.max_context, USUAL_LENGTH))
    sequences = settings.pace(examples=1e9).batch * max(1, settings.samples_a_prompt)
    return of(info, "train", length=length, sequences=sequences, examples=True, **details)


def of(info: ModelInfo, task: Any, **details: Any) -> Workload | None:
    """Return the workload of a task on a model. `details` are its other fields."""
    return Workload(task=task, model=info.profile, four_bit=info.four_bit, **details) if info.profile else None


def add_evaluation(plan: Plan, spec: Spec, media_sources: int) -> None:
    """Add a stage that scores a model, with no more of its runtime's threads and GPUs than it can use."""
    work, runtime = spec.workload, spec.runtime
    if work is None or runtime is None:
        plan.add(spec)
        return
    tokenizer = plan.models[spec.name].tokenizer
    bytes_read = sum(_validation_bytes(plan, tokenizer, source) for source in spec.settings["sources"])
    generated_tokens = float(media_sources * _MEDIA_TOKENS)
    for name in spec.settings["evals"]:
        pins = [pin for key, pin in spec.files.items() if key.startswith(f"evals.{name}.")]
        read, generated = _eval_size(plan.params.evals[name], pins, work.length)
        bytes_read += read
        generated_tokens += generated
    # Scoring has only the forward pass, which takes a third of training's FLOPs.
    flops = bytes_read / data_specs.bytes_a_token(plan, tokenizer) * work.model.flops_per_token(work.length) / 3

    if runtime.threads == "auto" and flops < _BRIEF_FLOPS and not (spec.settings["evals"] or media_sources):
        runtime = runtime.model_copy(update={"threads": 1})
    seconds = flops / _GPU_FLOPS + generated_tokens * _SECONDS_A_GENERATED_TOKEN
    useful_gpus = max(1, math.ceil(seconds / _SECONDS_A_GPU))
    # Ranks on a CPU stay as they are: their number decides each one's threads, which decide the last bits of a score.
    # So does a job that needs more than one node, as `hosts` names them all.
    has_spare = useful_gpus <= runtime.processes() and useful_gpus < runtime.processes() * runtime.nodes
    if has_spare and (runtime.gpus() or runtime.uses_cluster_gpus()):
        runtime = runtime.model_copy(update={"devices": useful_gpus, "nodes": 1})
    plan.add(replace(spec, runtime=runtime))
    if runtime.processes() * runtime.nodes == 1 and not generated_tokens and flops < _FOLLOW_UP_FLOPS:
        plan.add(replace(plan.specs[f"models/{spec.name}"], follow_up=spec.id))


def _validation_bytes(plan: Plan, tokenizer: str, source: str) -> float:
    """Estimate how much of a source's validation set is scored."""
    size = plan.params.sources[source].validation
    if isinstance(size, str):  # A path.
        size = plan.specs[f"sources/{source}"].files[f"sources.{source}.validation"]["bytes"]
    elif isinstance(size, float) and size:  # A share of the source.
        tokens = data_specs.estimated_tokens(plan, tokenizer, source) or math.inf
        size *= tokens * data_specs.bytes_a_token(plan, tokenizer)
    return min(float(size), plan.params.report.validation_bytes)


def _eval_size(entry: Eval, pins: list[dict[str, Any]], context: int) -> tuple[float, float]:
    """Estimate how many bytes an entry of `evals` reads, and how many tokens it generates."""
    if entry.task == "lm_eval":  # The plan does not fetch its data.
        questions = len(entry.tasks) * (entry.limit or _HARNESS_QUESTIONS)
        return questions * _RECORD_BYTES * _CHOICES * (1 + entry.shots), 0
    size = sum(map(data_specs.uncompressed_bytes, pins))
    if entry.limit and entry.task != "text":  # A record of text may be a whole book.
        size = min(size, entry.limit * _RECORD_BYTES * len(pins))
    read = size * (1 + entry.shots) * max(1, context / (entry.stride or context))
    if entry.task == "generate":
        return read, size / _RECORD_BYTES * entry.max_tokens
    return read * (_CHOICES if entry.task == "choice" else 1), 0
