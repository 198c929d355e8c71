"""Whether a stage's workload fits in memory, and what to change if it does not.

The plan only warns: it may be made on a laptop for a cluster, and its other stages may be worth running. A stage is
refused as it starts, on the machine that runs it, and only if what it surely needs is more than there is.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lehr import hardware
from lehr.errors import LehrError
from lehr.params.runtime import Runtime
from lehr.pipeline.spec import Spec
from lehr.pipeline.workload import Memory, Workload, estimate

TRY_ANYWAY = "LEHR_IGNORE_MEMORY"
"""Set to 1, it lets a stage start that seems too large."""

_NAMED_STAGES = 3


def gigabytes(size: float) -> str:
    """Bytes as people write them: 1.5 GB."""
    return f"{size / 1e9:.1f} GB" if size < 1e10 else f"{size / 1e9:,.0f} GB"


def placed(runtime: Runtime | None, on_cluster: bool) -> Runtime:
    """Return a runtime with the devices that its job gets on a node, here or from Slurm. None is one CPU process."""
    runtime = runtime or Runtime(accelerator="cpu")
    if on_cluster:
        return _on(runtime, runtime.uses_cluster_gpus(), 1 if runtime.devices == "auto" else runtime.devices)
    return _on(runtime, runtime.accelerator == "gpu" or bool(runtime.gpus()), runtime.processes())


def _on(runtime: Runtime, gpus: bool, devices: int) -> Runtime:
    without_gpus = "mps" if runtime.accelerator == "mps" else "cpu"
    return runtime.model_copy(update={"accelerator": "gpu" if gpus else without_gpus, "devices": devices})


def memory_of(spec: Spec, on_cluster: bool) -> Memory | None:
    """Return a stage's memory, if it holds a model whose size is known."""
    return estimate(spec.workload, placed(spec.runtime, on_cluster)) if spec.workload else None


def memory_warnings(specs: Iterable[Spec], on_cluster: bool) -> list[str]:
    """Return a warning for the stages that will not fit, or may not. Those with the same one share it."""
    stages = defaultdict(list)
    for spec in specs:
        if spec.workload is not None:
            for message in _warnings(spec.workload, spec.runtime, on_cluster):
                stages[message].append(spec.id)
    return [f"{_listed(names)}: {message}" for message, names in stages.items()]


def require_memory(stage: str, launch: dict[str, Any], processes: int = 1, gpus: Sequence[str] = ()) -> None:
    """Refuse a stage that surely cannot fit this machine, before the allocator or the kernel ends it.

    `launch` is the content of its launch file, and `gpus` are those that it may get.
    """
    if "workload" not in launch or os.environ.get(TRY_ANYWAY) == "1":
        return
    runtime = _on(Runtime.model_validate(launch["runtime"]), bool(gpus), processes)
    for message, is_certain in _shortages(Workload.model_validate(launch["workload"]), runtime, gpus):
        if is_certain:
            raise LehrError(f"{stage}: {message} To start it anyway, set {TRY_ANYWAY}=1.")


def _warnings(work: Workload, written: Runtime | None, on_cluster: bool) -> Iterator[str]:
    here = placed(written, on_cluster=False)
    meant_for_elsewhere = on_cluster or (here.accelerator == "gpu" and not here.gpus())
    if not meant_for_elsewhere:
        yield from (message for message, _ in _shortages(work, here, here.gpus()))
    if written and written.memory is not None:
        nodes = [placed(written, on_cluster=True)]
        if not on_cluster and written.accelerator == "auto":  # The cluster is unknown, and may well have GPUs.
            nodes.append(_on(written, True, nodes[0].processes()))
        needed = min(estimate(work, runtime).host.expected for runtime in nodes)
        if needed > written.memory:
            yield (
                f"needs about {gigabytes(needed)} of RAM a node, and runtime.memory asks Slurm for "
                f"{gigabytes(written.memory)}. Raise that, or leave it out to ask for enough."
            )


def _shortages(work: Workload, runtime: Runtime, gpus: Sequence[str]) -> Iterator[tuple[str, bool]]:
    """Describe each kind of memory that this machine has too little of, and say whether that is certain."""
    limits = {}  # What a stage can count on, and the most that it might get.
    if sizes := [size for size in map(hardware.gpu_memory, gpus) if size]:
        # CUDA may number GPUs of different kinds otherwise than nvidia-smi does, so only the largest is a sure limit.
        limits["gpu"] = min(sizes), max([*sizes, *filter(None, map(hardware.gpu_memory, hardware.all_gpus()))])
    limits["host"] = hardware.memory(), hardware.memory() + hardware.swap()
    for kind, (available, most) in limits.items():
        needed = getattr(estimate(work, runtime), kind)
        if needed.expected > available:
            is_certain = needed.least > most
            where = "on each GPU, and a GPU here has" if kind == "gpu" else "of RAM, and this machine allows"
            message = (
                f"{'will not fit' if is_certain else 'may not fit'}: it needs about {gigabytes(needed.expected)} "
                f"{where} {gigabytes(available)}. Try {', or '.join(_remedies(work, runtime, kind, available))}."
            )
            yield message, is_certain


def _remedies(work: Workload, runtime: Runtime, kind: str, available: float) -> Iterator[str]:
    """Yield the changes that would each save a good part of the kind of memory that is short."""

    def needed(work: Workload = work, **changes: object) -> float:
        return getattr(estimate(work, runtime.model_copy(update=changes)), kind).expected

    enough = max(available, 0.8 * needed())
    if needed(activation_checkpointing=True) < enough:
        yield "runtime.activation_checkpointing: true"
    if needed(micro_batch=1) < enough:
        yield "runtime.micro_batch: 1"
    if kind == "gpu" and work.shardable:
        counts = [2**power for power in range(1, 11)]
        if suffice := [count for count in counts if needed(parallelism="fsdp", nodes=1, devices=count) <= available]:
            yield f"runtime.parallelism: fsdp on {suffice[0]} GPUs"
    if kind == "host" and needed(devices=1) < enough:
        yield "fewer runtime.devices"
    if work.examples and needed(work.model_copy(update={"length": work.length // 2})) < enough:
        yield "a lower max_length"
    if work.could_take_lora and needed(work.model_copy(update={"lora_rank": 16, "optimizer": "adamw"})) < enough:
        yield "method: lora"
    if work.model.takes_four_bits and not work.four_bit:
        changes = {"four_bit": True, "lora_rank": work.lora_rank or 16, "optimizer": "adamw"}
        in_4_bits = needed(work.model_copy(update=changes), activation_checkpointing=True, parallelism="ddp")
        if in_4_bits < enough:
            where = "" if work.lora_rank else " where it is tuned, with method: lora"
            yield f"quantize: nf4{where} (about {gigabytes(in_4_bits)})"
    yield "a smaller model"
    if work.task == "train" and runtime.accelerator != "gpu":
        yield "a larger machine (with runtime.accelerator: gpu, `lehr plan` shows what GPUs would need)"
    else:
        yield "a larger machine"


def _listed(stages: list[str]) -> str:
    named = ", ".join(stages[:_NAMED_STAGES])
    if len(stages) > _NAMED_STAGES:
        return f"{named} and {len(stages) - _NAMED_STAGES} more"
    return named
