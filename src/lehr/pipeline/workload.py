"""What a stage does with a model, and the memory that this takes. `lehr plan` takes its time from the same workload.

The stages hold their weights and moments by the two rules at the top, and so as the plan expects.

The bytes of weights, gradients, optimiser state and activations follow from the model's `Profile`. They were checked
against real tensors and processes on a CPU, and against an H100's allocator.
"""

import math
from dataclasses import dataclass
from typing import Literal

from lehr.hardware import (
    SCORING_TOKENS,
    TRAINING_TOKENS,
    decodes_in_bf16,
    example_tokens,
    has_gpu_without_bf16,
    logit_rows,
)
from lehr.params.base import Settings
from lehr.params.model import Profile
from lehr.params.runtime import Runtime

FP32, HALF = 4, 2
_FOUR_BITS = 1 / 2 + FP32 / 64  # With a scale for each 64 weights.
DEVICES = {"cpu": "cpu", "gpu": "cuda", "mps": "mps"}  # Each accelerator, as torch names it.
_CPU_PROCESS = 400e6  # Python, torch and the allocator's slack.
_LIBRARY = 200e6  # What importing transformers adds, or torch's compiler, which activation checkpointing does.
_GPU_PROCESS = 2e9  # On the host, with CUDA's libraries.
_GPU_CONTEXT = 1e9  # On the GPU, with the libraries' workspaces.
_UNFUSED = 1.15  # transformers fuses neither norms nor gates, so it keeps their intermediate values too.


def weight_precision(lora: bool, precision: str, runtime: Runtime) -> str:
    """Return the precision in which a stage holds a transformers model's weights, given that of its forward pass.

    Weights that train are fp32, as half precision would round their updates away. Frozen ones are held as they are
    multiplied, or autocast would keep a second copy of each. FSDP gathers its own copies, a block at a time.
    """
    return precision if lora and runtime.parallelism != "fsdp" else "fp32"


def moments_precision(asked: str, model: Profile, lora: bool, on_gpus: bool, runtime: Runtime) -> str:
    """Resolve `moments: auto`. Downloads are large, and AdamW's moments in fp32 take twice their size."""
    if asked != "auto":
        return asked
    return "8bit" if model.transformers and not lora and on_gpus and runtime.parallelism != "fsdp" else "fp32"


class Workload(Settings):
    """What decides a stage's memory and the time of its steps, apart from its `runtime`. It is not written by users."""

    task: Literal["train", "score", "load", "export"]
    model: Profile
    length: int = 0
    """Tokens in the longest sequence."""
    sequences: int = 1
    """Sequences a step, over all ranks."""
    examples: bool = False
    """Whether the sequences are examples, which may all be much shorter than `length`."""
    optimizer: Literal["muon", "adamw"] = "adamw"
    moments: Literal["auto", "fp32", "8bit"] = "fp32"
    lora_rank: int | None = None
    could_take_lora: bool = False
    """Whether `method: lora` is open to it, and not yet chosen."""
    frozen: bool = False
    """Whether some parts do not train."""
    four_bit: bool = False
    """Whether the blocks' projections are held in 4 bits."""
    other_bytes: float = 0
    """The weights of the frozen models beside it, such as a teacher."""
    exported_bytes: int = FP32
    """Bytes a weight in an export."""

    @property
    def shardable(self) -> bool:
        """Whether FSDP can take it."""
        return not (self.model.ternary_group or self.four_bit or self.moments == "8bit" or self.model.media)

    @property
    def trained_parameters(self) -> int:
        """The parameters that get a gradient."""
        if self.lora_rank is None:
            return self.model.parameters
        # An adapter has `rank` parameters for each input and each output of its projection.
        return self.lora_rank * sum(each.stored * (each.rows + each.columns) for each in self.model.matrices)


@dataclass(frozen=True)
class Amount:
    """Bytes of one kind of memory."""

    expected: float = 0
    """An estimate of the peak."""
    least: float = 0
    """What the stage surely holds at one time. With less, it cannot run."""


@dataclass(frozen=True)
class Memory:
    """What a stage needs on a node."""

    host: Amount
    """For all the node's processes together."""
    gpu: Amount = Amount()
    """On each GPU."""


def estimate(work: Workload, runtime: Runtime) -> Memory:
    """Estimate the memory of a stage. Its runtime says where it runs: the `accelerator` and `devices` are no `auto`."""
    model, weights = work.model, held_bytes(work.model, FP32, work.four_bit)
    on_gpus, count = runtime.accelerator == "gpu", runtime.processes()
    # The weights' file is mapped while they are loaded. Most published ones are in bf16.
    file = HALF * model.parameters if model.transformers else weights
    if work.four_bit:  # Each matrix's part of the file is let go as soon as it is read.
        file = HALF * model.vocab_size * model.width
    process = _GPU_PROCESS if on_gpus else _CPU_PROCESS
    if model.transformers or runtime.activation_checkpointing:
        process += _LIBRARY
    # What each process surely builds on the host. transformers may leave the weights in their file.
    built = 0 if model.transformers else weights

    if work.task == "load":  # transformers leaves all but the head in its file, unless it has experts to stack.
        stays_in_file = model.transformers and model.active_parameters == model.parameters
        read = FP32 * model.vocab_size * model.width if stays_in_file else 2 * file
        return Memory(Amount(process + read, built))
    if work.task == "export":  # In 4 bits, only a shard is copied at a time. The largest is a table of tokens.
        copy = work.exported_bytes * (model.vocab_size * model.width if work.four_bit else model.parameters)
        return Memory(Amount(process + weights + max(file, copy), weights))

    if work.task == "score":
        floats = model.parameters - work.four_bit * _in_four_bits(model)
        copy = HALF * floats if not on_gpus and decodes_in_bf16(model.width, model.parameters) else 0
        device, state = Amount(weights + copy + _scoring_pass(work, runtime), weights), 0.0
    else:
        device, state = _training(work, runtime), _optimizer_state(work, runtime)
    if _sharded(runtime) and work.task == "train":
        # Each rank keeps the whole model on the host, where the first also joins the shards of a checkpoint.
        host = Amount(count * weights + weights + state, count * built)
    elif on_gpus:  # The model passes through the host at the start, and the optimiser's state at each save.
        host = Amount(max(count * weights + file, state), built)
    elif work.task == "score":
        host = Amount(file)
    else:  # Loading the model, or merging its adapters in fp32, may take more than training it.
        host = Amount(max(0, weights + file - device.expected))
    if on_gpus:
        gpu = Amount(device.expected + _GPU_CONTEXT, device.least)
        return Memory(Amount(host.expected + count * process, host.least), gpu)
    return Memory(Amount(host.expected + count * (process + device.expected), host.least + count * device.least))


def _training(work: Workload, runtime: Runtime) -> Amount:
    """Estimate what one rank holds on its device."""
    model, ranks, sharded = work.model, runtime.processes() * runtime.nodes, _sharded(runtime)
    precision = runtime.precision
    if precision == "auto":  # A GPU's bf16 and fp16 take the same memory, and a CPU's bf16 takes less than fp32.
        needs_fp32 = runtime.accelerator != "gpu" or (model.overflows_fp16 and has_gpu_without_bf16())
        precision = "fp32" if needs_fp32 else "bf16"
    half, lora = precision != "fp32", work.lora_rank is not None
    weights_in_half = model.transformers and weight_precision(lora, precision, runtime) != "fp32"

    gradients, state = FP32 * work.trained_parameters, _optimizer_state(work, runtime)
    weights = held_bytes(model, HALF if weights_in_half else FP32, work.four_bit)
    if lora:
        weights += FP32 * work.trained_parameters
    shards = ranks if sharded else 1

    tokens = _tokens_a_pass(work, runtime)
    stream = (HALF if weights_in_half else FP32) * model.width
    activations = saved_bytes(model, half) + stream
    if runtime.activation_checkpointing:  # Each block's input, and all of the one block that is recomputed.
        activations = (model.layers + 2) * stream + activations / model.layers
    activations *= tokens

    table = model.vocab_size * model.width
    passing = activations + _logits(model, runtime, tokens) + work.other_bytes
    if not lora:  # The head's gradient, and its scaled copy.
        passing += 2 * FP32 * table
    if work.four_bit:  # The matrix that is unpacked, and the loss's copy of the head.
        passing += FP32 * max((each.rows * each.columns for each in model.matrices), default=0) + HALF * table
    if sharded:  # The embeddings and two blocks are whole in half precision, and their gradients in both precisions.
        gathered = 2 * table + 2 * model.non_embedding_parameters / model.layers
        passing += (2 * HALF + FP32) * gathered
    elif half and not weights_in_half:  # Autocast keeps its copy of the weights until the backward pass.
        passing += HALF * model.parameters
    buckets = gradients if ranks > 1 and not sharded and not model.ternary_group else 0  # DDP's own copy.
    peak = (weights + state + gradients) / shards + buckets + max(passing, _update_scratch(work) / shards)

    if work.frozen or (model.transformers and lora):  # How much of it trains is a guess.
        return Amount(peak, weights / shards)
    # The gradients grow while the activations are freed. A compiled model saves fewer, and experts may stop early.
    sure_activations = 0 if work.examples or model.transformers else activations / 4 / model.expert_passes
    return Amount(peak, (weights + state) / shards + max(gradients / shards, sure_activations))


def saved_bytes(model: Profile, half: bool) -> float:
    """Estimate the bytes that a token's pass through all the blocks saves for the backward pass."""
    saved = (HALF if half else FP32) * model.activations + FP32 * model.fp32_activations
    return saved * (_UNFUSED if model.transformers else 1)


def _sharded(runtime: Runtime) -> bool:
    return runtime.parallelism == "fsdp" and runtime.processes() * runtime.nodes > 1


def held_bytes(model: Profile, float_bytes: int, four_bit: bool) -> float:
    """Return the bytes of a model's weights, if each float takes so many. `four_bit` is for a transformers model."""
    if model.ternary_group:  # Five weights to a byte, and a byte for each group's scale.
        return model.parameters * (1 / 5 + 1 / model.ternary_group)
    quantised = _in_four_bits(model) if four_bit else 0
    return _FOUR_BITS * quantised + float_bytes * (model.parameters - quantised)


def _in_four_bits(model: Profile) -> int:
    """Count the weights of the blocks' projections. Experts, which not every token goes through, stay floats."""
    in_blocks = sum(each.rows * each.columns * each.stored for each in model.matrices if each.used >= each.stored)
    return min(in_blocks, model.parameters) if model.transformers else 0


def _optimizer_state(work: Workload, runtime: Runtime) -> float:
    model = work.model
    if work.lora_rank is not None:
        return 2 * FP32 * work.trained_parameters
    if model.ternary_group:  # A byte of votes for each weight and each scale.
        return model.parameters * (1 + 1 / model.ternary_group)
    if work.optimizer == "muon":
        a_block_weight = FP32
    elif moments_precision(work.moments, model, False, runtime.accelerator == "gpu", runtime) == "8bit":
        a_block_weight = 2
    else:
        a_block_weight = 2 * FP32
    in_blocks = min(model.non_embedding_parameters, model.parameters)
    return a_block_weight * in_blocks + 2 * FP32 * (model.parameters - in_blocks)


def _update_scratch(work: Workload) -> float:
    """Muon works on a few copies of all the matrices of one shape."""
    if work.optimizer != "muon" or work.model.ternary_group:
        return 0
    return 5 * FP32 * max((each.stored * each.rows * each.columns for each in work.model.matrices), default=0)


def _tokens_a_pass(work: Workload, runtime: Runtime) -> int:
    """Return the smallest pass that training can fall back to."""
    share = math.ceil(work.sequences / (runtime.processes() * runtime.nodes))
    on_cpu = runtime.accelerator == "cpu"
    if runtime.micro_batch == "auto":
        most = TRAINING_TOKENS["cpu"]
        if work.examples:
            most = min(most, example_tokens(work.model.layers, work.model.width))
        sequences = max(1, most // work.length) if on_cpu else 1
    elif on_cpu or _sharded(runtime):  # A CPU is not told when memory runs out, and FSDP cannot redo a pass.
        sequences = runtime.micro_batch
    else:
        sequences = 1
    return min(sequences, share) * work.length


def _logits(model: Profile, runtime: Runtime, tokens: int) -> float:
    """One chunk of logits, with its softmax and its gradient."""
    rows = logit_rows(DEVICES[runtime.accelerator], model.vocab_size)
    return 3 * FP32 * min(rows, tokens) * model.vocab_size


def _scoring_pass(work: Workload, runtime: Runtime) -> float:
    """Nothing is saved, so only one block's activations exist at a time. A GPU can fall back to one sequence."""
    tokens = max(work.length, SCORING_TOKENS["cpu"])
    return saved_bytes(work.model, half=False) / work.model.layers * tokens + _logits(work.model, runtime, tokens)
